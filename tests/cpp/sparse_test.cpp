// What only sparse weights have. The tests for every format cover them too.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "support/errors.hpp"
#include "support/fixtures.hpp"
#include "support/int8_weights.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;

Format sparse() { return Format("sparse_int8"); }

Weight pruned(const Array& values, Range block, double sparsity) {
  return sparsify(values.input(), {block.first, block.second, sparsity});
}

ONE_FORMAT_SUITE(SparseLinear, "sparse_int8");

TEST_P(SparseLinear, EveryShapeOfStripsOverSeveralChunks) {
  expect_all_accurate([&](Problems& problems) {
    const Weight whole = arbitrary_weight(random, format, 100, 2200);
    const Weight view = whole.slice_rows(5, 99).slice_columns(1000, 2101);
    const auto value = [&](auto, auto) { return random.student(); };
    for (const int rows : {1, 2, 3, 7, 12, 23, 45}) {
      problems.emplace_back(gaussian_array(random, rows, 2200), whole,
                            Tolerance{Scope::AnySize, gaussian_bound});
      problems.emplace_back(make_array(rows, view.columns(), value), view);
    }
  });
}

TEST_P(SparseLinear, SoFewZerosThatDenseKernelsTakeOver) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, Format("int8"), 20, 1100).converted(format);
    const auto value = [&](auto, auto) { return random.student(); };
    problems.emplace_back(make_array(130, 1100, value), weight);
    problems.emplace_back(make_array(130, 1000, value), weight.slice_columns(70, 1070));
  });
}

TEST(SparseTransposed, TakesSeveralSlabsOfATallWeight) {
  Random random;
  Int8Values values{66000, 300, std::vector<std::int8_t>(66000 * 300), std::vector(66000, 0.5F)};
  for (int i = 0; i < 3000; ++i) values.codes[random.below(66000 * 300)] = 1 + i % 100;
  const Weight weight = values.packed(sparse());
  const Problem problem(gaussian_array(random, 1, 66000), weight, {},
                        gaussian_array(random, 1, 300),
                        {true, gaussian_adapters(random, weight, 2)});
  EXPECT_TRUE(
      problem.accepts(problem.run(Backend(), Precision::Exact, DType::Float32), Precision::Exact));
}

TEST(Sparsify, DropsTheWeakestBlocksOfAnyShape) {
  Random random;
  const Array values = gaussian_array(random, 37, 203);
  for (const auto& [height, width] :
       std::vector<Range>{{1, 4}, {8, 1}, {16, 1}, {3, 5}, {1, 1}, {50, 2}}) {
    const Array result = dequantized(pruned(values, {height, width}, 0.75));
    const int across = (203 + width - 1) / width;
    std::vector<std::pair<double, bool>> blocks((37 + height - 1) / height * across);
    for (int i = 0; i < 37 * 203; ++i) {
      auto& [energy, is_kept] = blocks[i / 203 / height * across + i % 203 / width];
      energy += std::pow(values.get(i / 203, i % 203), 2);
      is_kept |= result.get(i / 203, i % 203) != 0;
    }
    std::ranges::sort(blocks);
    const auto dropped = std::lround(0.75 * static_cast<double>(blocks.size()));
    for (int i = 0; i < std::ssize(blocks); ++i)
      ASSERT_EQ(blocks[i].second, i >= dropped) << height << " x " << width << ", rank " << i;
  }
}

TEST(Sparsify, TakesAThirdOfTheBytesAtFourFifths) {
  Random random;
  const Array values = gaussian_array(random, 64, 1024);
  for (const Range& block : {Range{1, 4}, {8, 1}, {16, 1}, {4, 4}}) {
    const Weight weight = pruned(values, block, 0.8);
    EXPECT_EQ(weight.format(), sparse());
    EXPECT_LE(weight.tiles().size(), 64 * 1024 / 3);
    EXPECT_LE(weight.blocks_size(), weight.tiles().size());
  }
  EXPECT_EQ(pruned(values, {1, 4}, 0.3).format(), Format("int8"));
  EXPECT_THAT(dequantized(pruned(values, {1, 4}, 1)).values(), testing::Each(0));
}

TEST(Sparsify, SpreadsTiesOverTheRows) {
  const Array result =
      dequantized(pruned(make_array(8, 64, [](auto, auto) { return 1.0F; }), {1, 4}, 0.75));
  const std::vector<float> values = result.values();
  for (int row = 0; row < 8; ++row)
    EXPECT_EQ(std::count(values.begin() + row * 64, values.begin() + (row + 1) * 64, 0.0F), 48);
}

TEST(SparseBytes, HoldTheValuesOfAnyView) {
  Random random;
  for (const auto& [rows, columns] :
       std::vector<Range>{{0, 9}, {9, 0}, {1, 1}, {16, 77}, {100, 1100}}) {
    for (int trial = 0; trial < (rows == 16 ? 20 : 1); ++trial) {
      const Weight whole = arbitrary_weight(random, sparse(), rows, columns);
      for (const Weight& it :
           {whole, whole.slice_rows(rows / 3, rows).slice_columns(columns / 3, columns)}) {
        const Weight read = Weight::from_blocks(blocks_of(it), sparse(), it.rows(), it.columns());
        ASSERT_TRUE(dequantized(read) == dequantized(it));
        ASSERT_EQ(blocks_of(read), blocks_of(it));
      }
    }
  }
}

TEST(SparseBytes, AreAsTheManualSays) {
  // Version 1, 3 x 5 in blocks of 2 x 3; the scales 1, 2 and 0.5; two bitmaps; two blocks.
  Bytes bytes(20 + 12);
  const std::array<std::uint32_t, 5> header{1, 3, 5, 2, 3};
  const std::array scales{1.0F, 2.0F, 0.5F};
  std::memcpy(bytes.data(), header.data(), 20);
  std::memcpy(bytes.data() + 20, scales.data(), 12);
  bytes.insert(bytes.end(), {0b10, 0b01, 1, 2, 0, 3, 0xFF, 0, 4, 6, 0x80, 0, 0, 0});
  EXPECT_THAT(dequantized(Weight::from_blocks(bytes, sparse(), 3, 5)).values(),
              testing::ElementsAre(0, 0, 0, 1, 2, 0, 0, 0, 6, -2, 2, 3, -64, 0, 0));

  const auto error = [&](std::size_t at, std::uint8_t byte) {
    Bytes damaged = bytes;
    damaged[at] = byte;
    return ERROR_OF(Weight::from_blocks(damaged, sparse(), 3, 5));
  };
  EXPECT_THAT(error(0, 2), HasSubstr("version 2"));
  EXPECT_THAT(error(4, 4), HasSubstr("of 4 x 5, not 3 x 5"));
  EXPECT_THAT(error(12, 0), HasSubstr("blocks cannot be 0 x 3"));
  EXPECT_THAT(error(32, 0b100), HasSubstr("row 0 has a block beyond its 5 columns"));
  EXPECT_THAT(error(33, 0b11), HasSubstr("lists 3 blocks"));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    const Bytes cut(bytes.begin(), bytes.begin() + static_cast<std::ptrdiff_t>(size));
    EXPECT_THROW(Weight::from_blocks(cut, sparse(), 3, 5), Error);
  }
}

/// The sanitizers judge what gets through.
TEST(SparseTiles, DamagedOnesAreRefusedOrStayInBounds) {
  Random random;
  const Weight weight = arbitrary_weight(random, sparse(), 90, 40);
  const Array x = make_array(5, 40, [&](auto, auto column) { return column == 3 ? 99.0F : 1.0F; });
  int refused = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const auto tiles = std::make_shared<Bytes>(weight.tiles().begin(), weight.tiles().end());
    tiles->at(random.below(std::ssize(*tiles))) = random.bytes(1)[0];
    try {
      const Weight it = Weight::from_tiles({tiles, tiles->data()}, tiles->size(), sparse(), 90, 40);
      for (const Precision precision : precisions)
        linear(x.input(), it, Array(5, 90).output(), {.precision = precision});
      dequantized(it);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr("damaged"));
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace packmul::test
