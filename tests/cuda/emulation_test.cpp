// The emulator must notice what a GPU would get wrong.

#include <gmock/gmock.h>

#include "support.hpp"

namespace packmul::cuda {
namespace {

/// Each thread of two blocks passes its number to the thread at the other end.
template <bool HasBarrier, bool Waits = true, int Misalignment = 0>
struct Reverse {
  static constexpr int most_threads = 64;
  using Arguments = std::uint8_t*;
  using Shared = std::array<int, most_threads>;

  static void run(Arguments out, Shared& shared) {
    if (Waits) wait_for_previous();
    shared[thread_index()] = thread_index();
    if (HasBarrier) sync_block();
    store(out + 4 * (block_index() * most_threads + thread_index()) + Misalignment,
          shared[most_threads - 1 - thread_index()]);
  }
};

template <class Kernel>
std::vector<int> results() {
  std::vector<int> out(129);
  launch<Kernel>({2, 64, {}}, reinterpret_cast<std::uint8_t*>(out.data()));
  return {out[0], out[63], out[64], out[127]};
}

TEST(CudaEmulation, AMissingBarrierShowsInEitherDirection) {
  EXPECT_THAT(results<Reverse<true>>(), testing::ElementsAre(63, 0, 63, 0));
  EXPECT_THAT(results<Reverse<false>>(), testing::UnorderedElementsAre(63, -1, -1, 0));
}

TEST(CudaEmulation, EarlyAndMisalignedAccessesThrow) {
  EXPECT_THROW((results<Reverse<true, false>>()), DeviceError);
  EXPECT_THROW((results<Reverse<true, true, 2>>()), DeviceError);
}

}  // namespace
}  // namespace packmul::cuda
