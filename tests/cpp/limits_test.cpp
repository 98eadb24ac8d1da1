#include <gtest/gtest.h>

#include <packmul/packmul.hpp>
#include <random>
#include <vector>

namespace packmul::test {
namespace {

TEST(Limits, EveryPatternReadsEveryByte) {
  for (const std::size_t size : {0, 3, 1024, 5000, 300'001}) {
    std::mt19937 engine(size);
    std::vector<std::uint8_t> bytes(size);
    std::uint32_t expected = 0;
    for (std::size_t i = 0; i < size; ++i) {
      bytes[i] = static_cast<std::uint8_t>(engine());
      expected ^= std::uint32_t{bytes[i]} << (i % 4 * 8);
    }
    for (const Backend backend : backends()) {
      for (int pattern = 0; pattern < read_patterns; ++pattern) {
        EXPECT_EQ(read_memory(bytes, pattern, Threads(3), backend), expected)
            << size << " bytes, pattern " << pattern << ", " << backend.name();
      }
    }
  }
}

TEST(Limits, AnUnknownPatternIsRefused) {
  EXPECT_THROW(read_memory({}, -1), Error);
  EXPECT_THROW(read_memory({}, read_patterns), Error);
}

}  // namespace
}  // namespace packmul::test
