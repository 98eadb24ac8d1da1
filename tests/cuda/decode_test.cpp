#include <gmock/gmock.h>

#include "support.hpp"

namespace packmul::test {
namespace {

FORMAT_SUITE(CudaDecode);

Array decoded(const Weight& weight, DType type, Order order = Order::Contiguous) {
  Array values(weight.rows(), weight.columns(), type, order);
  cuda::decode(*OnDevice(weight), nullptr, nullptr, values.output(), {});
  return values;
}

TEST_P(CudaDecode, AnyBytesGiveTheCpusValues) {
  const std::int64_t columns = fitting(format, 1100);
  const Weight weight =
      format.is_sparse()
          ? arbitrary_weight(random, format, 19, columns)
          : Weight::from_blocks(random_blocks(random, format, 19, columns), format, 19, columns);
  for (const cuda::Card& card : {turing, hopper}) {
    cuda::emulation::use(card);
    EXPECT_TRUE(are_same(decoded(weight, DType::Float32), dequantized(weight)))
        << card.architecture;
  }
}

TEST_P(CudaDecode, ViewsInEachTypeAndOrder) {
  const Weight whole = arbitrary_weight(random, format, 37, fitting(format, 1300)).scaled(-0.37F);
  int turn = 0;
  for (const auto& [begin, end] : {Range{0, 264}, {5, 6}, {1019, 1061}, {1288, 1300}, {31, 290}}) {
    const Weight view = whole.slice_rows(begin % 17, 20 + end % 17).slice_columns(begin, end);
    const DType type = all_types.at(turn % 3);
    EXPECT_TRUE(are_same(decoded(view, type, output_orders.at(turn++)), dequantized(view, type)))
        << begin << " to " << end;
  }
}

TEST_P(CudaDecode, RowsByIndexUnderDivisors) {
  const Weight view = arbitrary_weight(random, format, 40, fitting(format, 300))
                          .slice_rows(3, 38)
                          .slice_columns(8, 299);
  std::vector<std::int64_t> indices{0, 34, 34};
  while (indices.size() < 18) indices.push_back(random.below(view.rows()));
  std::vector<float> divisors(view.columns());
  for (float& divisor : divisors) divisor = 0.1F + random.uniform();
  const Array all = dequantized(view);
  const auto value = [&](auto row, auto at) { return all.get(indices[row], at) / divisors[at]; };

  Array rows(std::ssize(indices), view.columns(), DType::BFloat16);
  cuda::decode(*OnDevice(view), indices.data(), divisors.data(), rows.output(), {});
  EXPECT_TRUE(are_same(rows, make_array(rows.rows(), rows.columns(), value, rows.type())));
}

TEST(CudaDecodeErrors, AnIndexOutOfRangeFails) {
  Random random;
  for (const char* name : {"q8_0", "sparse_int8"}) {
    const OnDevice weight(gaussian_weight(random, Format(name), 5, 32));
    for (const std::int64_t index : {-1L, 5L, 1L << 32}) {
      Array row(1, 32);
      EXPECT_THAT([&] { cuda::decode(*weight, &index, nullptr, row.output(), {}); },
                  testing::ThrowsMessage<cuda::DeviceError>(testing::HasSubstr("out of range")));
    }
  }
}

TEST(CudaDecodeErrors, AWeightThatItsTilesCannotHoldIsRefused) {
  Random random;
  const OnDevice good(gaussian_weight(random, Format("q4_0"), 5, 64));
  const auto expect_refused = [&](auto change, const char* cause) {
    cuda::DeviceWeight weight = *good;
    change(weight);
    Array values(5, 64);
    EXPECT_THAT([&] { cuda::decode(weight, nullptr, nullptr, values.output(), {}); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(cause)));
  };
  expect_refused([](auto& it) { it.size -= 16; }, "bytes, not");
  expect_refused([](auto& it) { it.tiles += 4; }, "aligned");
  expect_refused([](auto& it) { it.first_row = 1; }, "does not lie within");
  expect_refused([](auto& it) { it.first_column = -1; }, "does not lie within");
  expect_refused([](auto& it) { it.rows = 4; }, "does not fill");
}

}  // namespace
}  // namespace packmul::test
