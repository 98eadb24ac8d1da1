#include <algorithm>
#include <chrono>
#include <cstring>

#include "kernels/interface.hpp"
#include "packmul/backend.hpp"
#include "runtime/parallel.hpp"
#include "runtime/system.hpp"

namespace packmul {
namespace {

constexpr int trials = 5;
constexpr std::int64_t worth_a_thread = 1'000'000;

/// The best rate of a few trials, in billions a second. `piece(i)` returns the amount that it did,
/// which is the same for each.
template <class Piece>
double best_rate(const Executor& executor, std::int64_t pieces, Piece piece) {
  using Clock = std::chrono::steady_clock;
  double best = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::atomic<double> amount{0};
    const auto start = Clock::now();
    parallel_for(executor, pieces, worth_a_thread, [&](std::int64_t i) { amount = piece(i); });
    const std::chrono::duration<double, std::nano> time = Clock::now() - start;
    best = std::max(best, amount * static_cast<double>(pieces) / time.count());
  }
  return best;
}

double read_rate(const Executor& executor, const BackendKernels& kernels) {
  constexpr std::size_t piece_bytes = std::size_t{1} << 20;
  constexpr std::int64_t pieces = 1024;
  const auto memory = allocate_zeroed(pieces * piece_bytes);
  // Pages that were never written all map to one, which would sit in the cache.
  parallel_for(executor, pieces, worth_a_thread, [&](std::int64_t i) {
    std::memset(memory.get() + i * piece_bytes, 1, piece_bytes);
  });
  const auto rate = [&](bool prefetching) {
    return best_rate(executor, pieces, [&](std::int64_t i) {
      kernels.read_memory(memory.get() + i * piece_bytes, piece_bytes, prefetching);
      return double{piece_bytes};
    });
  };
  return std::max(rate(false), rate(true));
}

double peak_rate(const Executor& executor, PeakProbe probe) {
  if (probe == nullptr) return 0;
  return best_rate(executor, std::int64_t{128} * executor.threads(),
                   [&](std::int64_t) { return probe(50'000); });
}

}  // namespace

Limits measure_limits(const Executor& executor, Backend backend) {
  const BackendKernels& kernels = backend.kernels();
  return {.read_gb_s = read_rate(executor, kernels),
          .int8_gop_s = peak_rate(executor, kernels.spin_int8),
          .bf16_gop_s = peak_rate(executor, kernels.spin_bfloats),
          .f32_gop_s = peak_rate(executor, kernels.spin_floats)};
}

}  // namespace packmul
