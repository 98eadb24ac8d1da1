#include <gmock/gmock.h>

#include <cctype>

#include "support/errors.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

FORMAT_SUITE(EachFormat);

TEST_P(EachFormat, IsFoundByItsNameInAnyCase) {
  std::string upper(format.name());
  for (char& letter : upper) letter = static_cast<char>(std::toupper(letter));
  EXPECT_EQ(Format(format.name()), format);
  EXPECT_EQ(Format(upper), format);
  EXPECT_THAT(formats(), testing::Contains(Format(format.base_name())));
}

TEST_P(EachFormat, IsListedForAnUnknownName) {
  EXPECT_THAT(ERROR_OF(Format("something else")), HasSubstr(std::string(format.base_name())));
}

TEST(Formats, HaveGgmlsSizes) {
  const std::vector<std::tuple<const char*, int, double>> published{
      {"q4_0", 32, 4.5},       {"q4_1", 32, 5},        {"q5_0", 32, 5.5},
      {"q5_1", 32, 6},         {"q8_0", 32, 8.5},      {"q2_k", 256, 2.625},
      {"q3_k", 256, 3.4375},   {"q4_k", 256, 4.5},     {"q5_k", 256, 5.5},
      {"q6_k", 256, 6.5625},   {"iq4_nl", 32, 4.5},    {"iq4_xs", 256, 4.25},
      {"f16", 1, 16},          {"bf16", 1, 16},        {"f32", 1, 32},
      {"iq1_s", 256, 1.5625},  {"iq1_m", 256, 1.75},   {"iq2_xxs", 256, 2.0625},
      {"iq2_xs", 256, 2.3125}, {"iq2_s", 256, 2.5625}, {"iq3_xxs", 256, 3.0625},
      {"iq3_s", 256, 3.4375},  {"tq1_0", 256, 1.6875}, {"tq2_0", 256, 2.0625},
      {"q1_0", 128, 1.125},    {"q2_0", 64, 2.25},     {"mxfp4", 32, 4.25},
      {"nvfp4", 64, 4.5}};
  for (const auto& [name, block_values, bits] : published) {
    EXPECT_EQ(Format(name).block_values(), block_values) << name;
    EXPECT_EQ(Format(name).bits(), bits) << name;
  }
}

TEST(Formats, AnUnknownNameSuggestsOnlyNearOnes) {
  EXPECT_THAT(ERROR_OF(Format("Q4K")), StartsWith("unknown format 'Q4K'. Did you mean q4_k? The"));
  EXPECT_THAT(ERROR_OF(Format("q4_k_m")), HasSubstr("Did you mean q4_k? Only `packmul convert`"));
  EXPECT_THAT(ERROR_OF(Format("something else")), Not(HasSubstr("Did you mean")));
  EXPECT_THAT(ERROR_OF(Format("zz")), Not(HasSubstr("Did you mean")));
  EXPECT_THAT(ERROR_OF(Format("")), StartsWith("unknown format ''."));
}

TEST(Formats, AnUnknownNameIsSafeToPrint) {
  EXPECT_THAT(ERROR_OF(Format("a\n\xff")), StartsWith(R"(unknown format 'a\x0a\xff'.)"));
  EXPECT_THAT(ERROR_OF(Format(std::string(100000, 'x'))),
              StartsWith("unknown format '" + std::string(40, 'x') + "...'."));
}

}  // namespace
}  // namespace packmul::test
