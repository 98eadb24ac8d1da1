#include <gmock/gmock.h>

#include <algorithm>

#include "cuda/operands.hpp"
#include "support.hpp"
#include "support/operands.hpp"

namespace packmul::test {
namespace {

/// Replaces the CPU's codes and scales with the GPU's.
void quantize_again(Stored& stored, const Array& values, const cuda::QuantizeOptions& options) {
  std::ranges::fill(stored.codes, 0xA5);
  std::ranges::fill(stored.scales, 0xA5);
  const Operand& operand = stored.operand;
  std::vector<float> amaxes;
  if (operand.scale_type == BlockScale::Float32) {
    amaxes.resize(stored.scales.size() / 4);
    cuda::raise_amaxes(values.input(), operand.block_rows, operand.block_columns, false,
                       amaxes.data(), {});
  }
  cuda::quantize_operand(values.input(), {operand, amaxes.data()}, options, {});
}

TEST(CudaOperands, HaveTheCpusBits) {
  Random random;
  std::size_t turn = 0;
  for (const Kind& kind : std::span(kinds).first(kinds.size() - 1)) {
    for (const auto& [rows, columns] : {std::pair{131, 45}, {3, 136}, {37, 1}, {1, 1}, {1, 70}}) {
      for (const bool down : {false, true}) {
        ++turn;
        Array values = gaussian_array(random, rows, columns, all_types.at(turn % 3),
                                      input_orders.at(turn % 7 % 4));
        if (turn % 4 == 0) values.set(rows - 1, columns / 2, turn % 8 == 0 ? NAN : -INFINITY);
        const OperandOptions options =
            turn % 3 == 1 ? OperandOptions{ScaleRule::Ceil, ~turn, 5} : OperandOptions{};
        const Stored expected(values, kind, down, options);
        Stored found(values, kind, down, {});
        quantize_again(found, values,
                       {options.scale_rule, options.seed, nullptr, options.first_row});
        EXPECT_TRUE(found.codes == expected.codes && found.scales == expected.scales) << turn;
      }
    }
  }
}

TEST(CudaOperands, ReadTheirSeedAndTensorScaleOnTheDevice) {
  Random random;
  const Array values = gaussian_array(random, 20, 40);
  const std::uint64_t seed = 0x123456789A;
  const Stored expected(values, kinds[6], false, {.seed = seed});
  Stored found(values, kinds[6], false, {});
  const float scale = std::exchange(found.operand.tensor_scale, 1);
  quantize_again(found, values, {.seed_on_device = &seed, .tensor_scale = &scale});
  Array decoded(20, 40);
  cuda::dequantize(found.operand, &scale, decoded.output(), {});
  EXPECT_TRUE(are_same(decoded, expected.decoded(Backend())));
}

TEST(CudaOperands, AnyBytesDecodeAsOnTheCpu) {
  Random random;
  std::size_t turn = 0;
  for (const Kind& kind : kinds) {
    for (const bool down : {false, true}) {
      Stored stored(gaussian_array(random, 70, down ? 72 : 133), kind, down, {});
      for (auto* bytes : {&stored.codes, &stored.scales})
        std::ranges::generate(*bytes, [&] { return static_cast<std::uint8_t>(random.below(256)); });
      Array found(70, stored.operand.columns, all_types.at(turn % 3), output_orders.at(turn % 5));
      Array expected = found;
      cuda::dequantize(stored.operand, nullptr, found.output(), {});
      dequantize(stored.operand, expected.output());
      EXPECT_TRUE(are_same(found, expected)) << turn;
      ++turn;
    }
  }
}

TEST(CudaOperands, TheFinitePeakLeavesOutInfAndNan) {
  Random random;
  Array values = gaussian_array(random, 140, 70);
  values.set(3, 4, INFINITY);
  values.set(139, 0, NAN);
  float amax = 0;
  cuda::raise_amaxes(values.input(), 140, 70, true, &amax, {});
  EXPECT_EQ(amax, finite_peak(values.input()));
}

TEST(CudaOperands, OtherBlocksAreRefused) {
  Random random;
  const Array values = gaussian_array(random, 20, 40);
  Stored stored(values, kinds.back(), false, {});
  EXPECT_THAT([&] { quantize_again(stored, values, {}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("blocks of 3 x 5")));
}

}  // namespace
}  // namespace packmul::test
