// Sizes and ranges that do not fit.

#include <gmock/gmock.h>

#include "support/errors.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

class Errors : public testing::Test {
 protected:
  const Format format{"q4_0"};
  const Weight weight = Weight::from_blocks(Bytes(108), format, 3, 64);
};

TEST_F(Errors, RowLengthListsTheFormatsThatFit) {
  const Format q4_k("q4_k");
  EXPECT_THAT(ERROR_OF(Weight::quantize(Array(2, 576).input(), q4_k)),
              AllOf(StartsWith("quantize: q4_k stores rows in blocks of 256 values, but the weight "
                               "is 2 x 576. These formats fit that row length: q4_0, "),
                    HasSubstr("iq4_nl"), Not(HasSubstr("q6_k"))));
  EXPECT_THAT(ERROR_OF(Weight::from_blocks({}, format, 2, 33)),
              StartsWith("from_blocks: q4_0 stores rows in blocks of 32 values"));
}

TEST_F(Errors, Dimensions) {
  EXPECT_EQ(ERROR_OF(Weight::from_blocks({}, format, -1, 32)),
            "from_blocks: a weight has 0 to 1073741824 rows and columns, not -1 x 32.");
  EXPECT_EQ(ERROR_OF(Weight::from_tiles(nullptr, 0, format, 0, 2 * max_dimension)),
            "from_tiles: a weight has 0 to 1073741824 rows and columns, not 0 x 2147483648.");
  EXPECT_EQ(ERROR_OF(Weight::quantize({nullptr, 1, -32}, format)),
            "quantize: a weight has 0 to 1073741824 rows and columns, not 1 x -32.");
}

TEST_F(Errors, ByteCounts) {
  Bytes too_many(109);
  EXPECT_EQ(ERROR_OF(Weight::from_blocks(Bytes(107), format, 3, 64)),
            "from_blocks: a 3 x 64 weight in q4_0 takes 108 bytes, not 107.");
  EXPECT_EQ(ERROR_OF(weight.to_blocks(too_many)),
            "to_blocks: a 3 x 64 weight in q4_0 takes 108 bytes, not 109.");
  EXPECT_EQ(ERROR_OF(Weight::from_tiles(nullptr, 5, format, 3, 64)),
            "from_tiles: a 3 x 64 weight in q4_0 takes " + std::to_string(weight.tiles().size()) +
                " bytes, not 5.");
}

TEST_F(Errors, TheLargestShapeIsCheckedBeforeAnyAllocation) {
  EXPECT_THAT(ERROR_OF(Weight::from_blocks({}, Format("f16"), max_dimension, max_dimension)),
              HasSubstr("takes 2305843009213693952 bytes, not 0."));
}

TEST_F(Errors, Slices) {
  EXPECT_EQ(ERROR_OF(weight.slice_rows(-1, 2)),
            "slice: rows -1 to 2 are not within the weight's 3.");
  EXPECT_EQ(ERROR_OF(weight.slice_rows(2, 1)), "slice: rows 2 to 1 are not within the weight's 3.");
  EXPECT_EQ(ERROR_OF(weight.slice_columns(0, 32).slice_columns(0, 33)),
            "slice: columns 0 to 33 are not within the weight's 32.");
}

TEST_F(Errors, ViewsThatCutBlocksHaveNoPublicBytes) {
  EXPECT_EQ(ERROR_OF(weight.slice_columns(1, 33).blocks_size()),
            "to_blocks: columns 1 to 33 cut through q4_0's blocks of 32 values.");
  EXPECT_EQ(ERROR_OF(weight.slice_columns(32, 40).to_blocks({})),
            "to_blocks: columns 32 to 40 cut through q4_0's blocks of 32 values.");
}

TEST_F(Errors, Decoding) {
  EXPECT_EQ(ERROR_OF(weight.dequantize(Array(64, 3).output())),
            "dequantize: the output must be 3 x 64, not 64 x 3.");
  for (const std::int64_t index : {-1, 3}) {
    EXPECT_EQ(
        ERROR_OF(weight.dequantize_rows({&index, 1}, Array(1, 64).output())),
        "embedding: index " + std::to_string(index) + " is out of range for a weight of 3 rows.");
  }
}

TEST_F(Errors, LinearSizes) {
  const Array x(5, 64);
  Array y(5, 3);
  EXPECT_EQ(ERROR_OF(linear(Array(5, 63).input(), weight, y.output())),
            "linear: the input is 5 x 63, but a 3 x 64 weight takes rows of 64 values.");
  EXPECT_EQ(ERROR_OF(linear(Array(4, 64).input(), weight, y.output())),
            "linear: the output must be 4 x 3, not 5 x 3.");
  EXPECT_EQ(ERROR_OF(linear(x.input(), weight, Array(5, 7).output())),
            "linear: the output must be 5 x 3, not 5 x 7.");
  EXPECT_EQ(ERROR_OF(linear(x.input(), weight, y.output(), {.bias = Array(1, 7).first_row()})),
            "linear: the bias has 7 values, but the weight has 3 rows.");
  EXPECT_TRUE(y == Array(5, 3));
}

TEST_F(Errors, TransposedSizes) {
  const Array x(5, 3);
  Array y(5, 64);
  EXPECT_EQ(ERROR_OF(transposed_linear(Array(5, 64).input(), weight, y.output())),
            "transposed_linear: the input is 5 x 64, but a 3 x 64 weight takes rows of 3 values.");
  EXPECT_EQ(ERROR_OF(transposed_linear(x.input(), weight, Array(5, 3).output())),
            "transposed_linear: the output must be 5 x 64, not 5 x 3.");
  EXPECT_EQ(
      ERROR_OF(transposed_linear(x.input(), weight, y.output(), {.bias = Array(1, 3).first_row()})),
      "transposed_linear: the bias has 3 values, but the weight has 64 columns.");
}

TEST_F(Errors, LowRankSizes) {
  const auto error_with = [&](const Array& down, const Array& up) {
    const Array gains(1, 2);
    const LinearOptions options{.low_rank = LowRank{down.input(), up.input(), gains.first_row()}};
    return ERROR_OF(linear(Array(5, 64).input(), weight, Array(5, 3).output(), options));
  };
  EXPECT_EQ(error_with(Array(2, 63), Array(3, 2)),
            "linear: with 2 gains and a 3 x 64 weight, down must be 2 x 64 and up 3 x 2, "
            "not 2 x 63 and 3 x 2.");
  EXPECT_THAT(error_with(Array(1, 64), Array(3, 2)), HasSubstr("not 1 x 64 and 3 x 2."));
  EXPECT_THAT(error_with(Array(2, 64), Array(4, 2)), HasSubstr("not 2 x 64 and 4 x 2."));
  EXPECT_THAT(error_with(Array(2, 64), Array(3, 1)), HasSubstr("not 2 x 64 and 3 x 1."));
}

TEST_F(Errors, ThreadCounts) {
  EXPECT_EQ(ERROR_OF(Threads(0)), "the number of threads must be at least 1, not 0.");
}

}  // namespace
}  // namespace packmul::test
