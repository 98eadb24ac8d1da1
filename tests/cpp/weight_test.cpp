// Tiles, views and decoding.

#include <cmath>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

FORMAT_SUITE(Weights);

bool has_fixed_size(Format format) { return !format.is_sparse(); }

class FixedSizes : public FormatTest {};
INSTANTIATE_TEST_SUITE_P(, FixedSizes, testing::ValuesIn(formats_that(has_fixed_size)),
                         testing::PrintToStringParamName());

Weight slice(const Weight& weight, int row, int rows, int column, int columns) {
  return weight.slice_rows(row, row + rows).slice_columns(column, column + columns);
}

// They share mappings, and together fill more than one.
TEST(WeightMemory, OneOutlivesItsNeighbours) {
  const Format format("f32");
  std::vector<std::optional<Weight>> weights(60);
  const auto blocks = [](std::size_t i) { return Bytes((i % 7 * 256 + 49) * 2048, i); };
  for (std::size_t i = 0; i < weights.size(); ++i) {
    weights[i] = Weight::from_blocks(blocks(i), format, std::ssize(blocks(i)) / 2048, 512);
    if (i % 3 == 2) weights[i - 1].reset();
  }
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (const std::optional<Weight>& it = weights[i]) {
      EXPECT_TRUE(blocks_of(*it) == blocks(i)) << i;
    }
    weights[i].reset();
  }
}

TEST_P(FixedSizes, AnyPublicBytesComeBackUnchanged) {
  for (const int rows : {0, 1, 15, 16, 17, 35}) {
    for (const int wanted : {0, 1, 33, 256, 1300}) {
      const std::int64_t columns = fitting(format, wanted);
      const Bytes blocks = random_blocks(random, format, rows, columns);
      const Weight weight = Weight::from_blocks(blocks, format, rows, columns);
      EXPECT_EQ(std::tuple(weight.format(), weight.rows(), weight.columns()),
                std::tuple(format, rows, columns));
      EXPECT_EQ(blocks_of(weight), blocks) << rows << " x " << columns;
    }
  }
}

TEST_P(FixedSizes, TilesAreAtMostFourPercentLargerThanPublicBytes) {
  const Weight weight = arbitrary_weight(random, format, 32, 1024);
  EXPECT_GE(weight.tiles().size(), weight.blocks_size());
  EXPECT_LE(weight.tiles().size() * 100, weight.blocks_size() * 104);
}

TEST_P(Weights, ACopyOfTheTilesIsTheSameWeight) {
  const Weight weight = arbitrary_weight(random, format, 21, 512);
  const auto copy = std::make_shared<Bytes>(weight.tiles().begin(), weight.tiles().end());
  const Weight adopted = Weight::from_tiles({copy, copy->data()}, copy->size(), format, 21, 512);
  EXPECT_EQ(adopted.tiles().data(), copy->data());
  EXPECT_EQ(blocks_of(adopted), blocks_of(weight));
}

TEST_P(Weights, ViewsShareTilesAndKeepThemAlive) {
  std::optional<Weight> whole = arbitrary_weight(random, format, 40, 512);
  const std::uint8_t* tiles = whole->tiles().data();
  const float corner = dequantized(*whole).get(3 + 14, 7 + 250);
  const Weight view = slice(slice(*whole, 3, 30, 7, 400), 14, 5, 250, 9);
  whole.reset();
  EXPECT_EQ(view.tiles().data(), tiles);
  EXPECT_EQ(std::pair(view.first_row(), view.first_column()),
            (std::pair<std::int64_t, std::int64_t>(17, 257)));
  EXPECT_EQ(dequantized(view).get(0, 0), corner);
}

TEST_P(Weights, ViewsDecodeToTheirPartOfTheWhole) {
  const Weight weight = arbitrary_weight(random, format, 36, 1536);
  const Array whole = dequantized(weight);
  for (int trial = 0; trial < 12; ++trial) {
    const std::int64_t top = random.below(weight.rows());
    const std::int64_t left = random.below(trial % 2 == 0 ? 300 : weight.columns());
    const std::int64_t rows = 1 + random.below(weight.rows() - top);
    const std::int64_t columns = 1 + random.below(weight.columns() - left);
    const Weight view = weight.slice_rows(top, top + rows).slice_columns(left, left + columns);
    const auto part = [&](auto row, auto column) { return whole.get(top + row, left + column); };
    EXPECT_TRUE(dequantized(view) == make_array(rows, columns, part))
        << rows << " x " << columns << " from " << top << ", " << left;
  }
}

TEST_P(FixedSizes, ViewsOfWholeBlocksGiveTheirPublicBytes) {
  if (format.is_grouped()) return;  // grouped_test.cpp has theirs
  const Bytes blocks = random.bytes(public_size(format, 36, 1024));
  const auto left = static_cast<int>(fitting(format, 45));
  const auto columns = static_cast<int>(fitting(format, 301));
  const Weight view = slice(Weight::from_blocks(blocks, format, 36, 1024), 13, 20, left, columns);
  Bytes expected;
  for (int row = 13; row < 33; ++row) {
    const std::uint8_t* bytes = &blocks[public_size(format, row, 1024)];
    expected.insert(expected.end(), bytes, bytes + format.row_bytes(0));
    expected.insert(expected.end(), bytes + format.row_bytes(left),
                    bytes + format.row_bytes(left + columns));
  }
  EXPECT_EQ(blocks_of(view), expected);
}

TEST_P(Weights, DecodeToAnyTypeAndStrides) {
  const Weight weight = arbitrary_weight(random, format, 18, fitting(format, 70));
  const Array values = dequantized(weight);
  const auto value = [&](auto row, auto column) { return values.get(row, column); };
  for (const DType type : all_types) {
    for (const Order order : output_orders) {
      EXPECT_TRUE(dequantized(weight, type, order) ==
                  make_array(weight.rows(), weight.columns(), value, type, order))
          << name_of(type) << ", " << name_of(order);
    }
  }
}

TEST_P(Weights, DecodeChosenRowsOfAView) {
  const Weight view = slice(arbitrary_weight(random, format, 40, 512), 5, 33, 9, 300);
  const Array values = dequantized(view);
  const std::vector<std::int64_t> indices{32, 0, 11, 11, 10, 27};
  Array chosen(std::ssize(indices), view.columns());
  view.dequantize_rows(indices, chosen.output());
  const auto value = [&](auto row, auto column) { return values.get(indices[row], column); };
  EXPECT_TRUE(chosen == make_array(chosen.rows(), chosen.columns(), value));
  EXPECT_NO_THROW(view.dequantize_rows({}, Array(0, view.columns()).output()));
}

TEST_P(Weights, AScaleChangesTheValuesAndNotTheBlocks) {
  const Weight weight = arbitrary_weight(random, format, 18, 512);
  const Weight scaled = weight.scaled(3).scaled(-0.5F);
  const Array values = dequantized(weight);
  const auto value = [&](auto row, auto column) { return -1.5F * values.get(row + 1, column + 9); };
  EXPECT_TRUE(dequantized(slice(scaled, 1, 17, 9, 300)) == make_array(17, 300, value));
  EXPECT_EQ(blocks_of(scaled), blocks_of(weight));
  EXPECT_THROW(static_cast<void>(weight.scaled(NAN)), Error);
}

TEST(LargeWeights, ComeBackUnchanged) {
  // Above 2 MiB, tiles are mapped and not taken from the heap.
  const Format format("q8_0");
  const Bytes blocks = Random().bytes(public_size(format, 1030, 2048));
  EXPECT_TRUE(blocks_of(Weight::from_blocks(blocks, format, 1030, 2048)) == blocks);
}

}  // namespace
}  // namespace packmul::test
