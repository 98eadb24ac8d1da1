// What only grouped formats have: options, codes and short last groups. The Python tests compare
// their numbers with other libraries'.

#include <gmock/gmock.h>

#include <cmath>

#include "support/errors.hpp"
#include "support/fixtures.hpp"
#include "support/grouped_weights.hpp"

namespace packmul::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

bool is_grouped(Format format) { return format.is_grouped(); }

class Grouped : public FormatTest {};
INSTANTIATE_TEST_SUITE_P(, Grouped, testing::ValuesIn(formats_that(is_grouped)),
                         testing::PrintToStringParamName());

TEST_P(Grouped, CodesComeBackUnchanged) {
  for (const int columns : {0, 1, 47, 300}) {
    const GroupedValues values = arbitrary_groups(random, format, 19, columns);
    const GroupedValues back(values.packed());
    EXPECT_EQ(std::tie(back.codes, back.scales, back.zero_points),
              std::tie(values.codes, values.scales, values.zero_points));
  }
}

TEST_P(Grouped, AViewFromAGroupsStartHasBytesOfItsOwn) {
  const int first = format.group_values() == whole_row ? 45 : format.group_values();
  const Weight view = arbitrary_weight(random, format, 20, 1024)
                          .slice_rows(3, 19)
                          .slice_columns(first, first + 301);
  EXPECT_TRUE(dequantized(Weight::from_blocks(blocks_of(view), format, 16, 301)) ==
              dequantized(view));
  if (format.group_values() == whole_row) return;
  EXPECT_THAT(ERROR_OF(view.slice_columns(1, 301).blocks_size()), HasSubstr("cut through"));
}

TEST(GroupedNames, ListOnlyTheOptionsThatDiffer) {
  for (const auto& [given, name] : {std::pair{"INT4_g128_f16", "int4"},
                                    {"int4_g64_BF16", "int4_g64_bf16"},
                                    {"int3_row", "int3_row"},
                                    {"int8_f16", "int8_g128"},
                                    {"fp8_e4m3_row_f32", "fp8"},
                                    {"fp8_e5m2_block", "fp8_e5m2_block"},
                                    {"mxfp6_e2m3", "mxfp6"}}) {
    EXPECT_EQ(Format(given).name(), name);
    EXPECT_EQ(Format(given), Format(name));
  }
  EXPECT_NE(Format("int4_g64"), Format("int4"));
  EXPECT_EQ(Format("int8_g64").base_name(), "int8");
}

TEST(GroupedNames, WithBadOptionsAreRefused) {
  for (const auto& [name, cause] : {std::pair{"int4_g24", "a multiple of 16, not 24"},
                                    {"int4_g0", "not 0"},
                                    {"int4_g-16", "not -16"},
                                    {"int4_g4294967296", "not 4294967296"},
                                    {"int4_block", "Only fp8"},
                                    {"q4_0_g64", "fixed groups"},
                                    {"mxfp8_f32", "fixed groups"},
                                    {"int4_g64_row", "unknown format"},
                                    {"int4_", "unknown format"}}) {
    EXPECT_THAT(ERROR_OF(Format(name)), HasSubstr(cause));
  }
}

TEST(GroupedBytes, AreAsDocumented) {
  GroupedValues values(Format("int3_g16"), 1, 19);
  values.codes = {1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 0, 0, 0, 0, 0, 7, 7, 0, 5};
  values.scales = {1, -2};
  values.zero_points = {4, 1};
  EXPECT_THAT(blocks_of(values.packed()),
              ElementsAre(0, 0x3C, 4, 0xD1, 0x58, 0x1F, 0, 0, 0xE0, 0, 0xC0, 1, 0x47, 1));
  const Array decoded = dequantized(values.packed());
  EXPECT_EQ(std::pair(decoded.get(0, 0), decoded.get(0, 18)), std::pair(-3.0F, -8.0F));
}

TEST(GroupedCodes, ThatTheFormatCannotHoldAreRefused) {
  GroupedValues values(Format("int4"), 2, 130);
  values.codes[133] = 16;
  EXPECT_THAT(ERROR_OF(values.packed()), HasSubstr("the code 16 at row 1, column 3 does not fit"));
  values.scales[1] = 0.1F;
  EXPECT_THAT(ERROR_OF(values.packed()), HasSubstr("the scale 0.1 of row 0, group 1 exactly"));
  values.zero_points.pop_back();
  EXPECT_THAT(ERROR_OF(values.packed()), HasSubstr("and 4 zero points, not 260, 2 x 2 and 3"));
  values.format = Format("q4_0");
  values.columns = 128;
  EXPECT_THAT(ERROR_OF(values.packed()), HasSubstr("q4_0 is no grouped format"));
}

TEST(GroupedCodes, AreNotFiniteOnlyUnderSuchAScale) {
  for (const char* name : {"fp8", "mxfp8_e5m2"}) {
    GroupedValues values(Format(name), 1, 32);
    values.codes[5] = 0xFF;
    values.scales = {1};
    EXPECT_THAT(ERROR_OF(values.packed()), HasSubstr("NaN or Inf at row 0, column 5"));
    values.scales = {NAN};
    for (const Backend backend : backends()) {
      float y = 0;
      const Array x = make_array(1, 32, [](auto, auto) { return 1.0F; });
      linear(x.input(), values.packed(), {&y, 1, 1}, {.backend = backend});
      EXPECT_TRUE(std::isnan(y)) << name;
    }
  }
}

TEST(SharedScales, FollowTheLargestValueOfTheirRows) {
  const auto value = [](auto row, auto column) { return 448.0F * (row + 1000 * column); };
  const Array values = make_array(130, 129, value);
  const auto scales = [&](const char* name) {
    return GroupedValues(Weight::quantize(values.input(), Format(name))).scales;
  };
  EXPECT_THAT(scales("fp8_tensor"), testing::Each(128129));
  const std::vector<float> blocks = scales("fp8_block");
  EXPECT_THAT((std::array{blocks[0], blocks[1], blocks[254], blocks[256], blocks[259]}),
              ElementsAre(127127, 128127, 127127, 127129, 128129));
}

}  // namespace
}  // namespace packmul::test
