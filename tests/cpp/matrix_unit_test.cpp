#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

#ifdef __x86_64__
ONE_FORMAT_SUITE(MatrixUnit, "q8_0");

// ggml configures a thread's tiles once, and would die on its next product if they were released.
TEST_P(MatrixUnit, KeepsAnotherLibrarysConfiguration) {
  if (backend.name() != "amx") GTEST_SKIP() << "only this back end has tiles";
  alignas(64) std::array<std::uint8_t, 64> theirs{1};
  theirs[16] = 32;  // the first tile's bytes in a row
  theirs[48] = 8;   // and its rows
  __asm__ volatile("ldtilecfg %0" : : "m"(theirs));

  const Problem problem(gaussian_array(random, 40, 256), gaussian_weight(random, format, 64, 256));
  const Array y =
      problem.run(backend, Precision::Fast, DType::Float32, Order::Contiguous, Threads(1));
  alignas(64) std::array<std::uint8_t, 64> found{};
  __asm__ volatile("sttilecfg %0; tilerelease" : "=m"(found));
  EXPECT_EQ(found, theirs);
  EXPECT_TRUE(problem.accepts(y, Precision::Fast));
}
#endif

}  // namespace
}  // namespace packmul::test
