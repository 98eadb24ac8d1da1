#include "packmul/limits.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "kernels/interface.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

constexpr int peak_trials = 45;
constexpr std::int64_t worth_a_thread = 1'000'000;

constexpr std::array<ReadPattern, read_patterns> patterns{
    {{false, 0}, {false, 2048}, {true, 0}, {true, 512}, {true, 2048}}};

/// The best rate of a few trials, in billions a second. `trial()` returns the amount that it did.
template <class Trial>
double best_rate(int count, Trial trial) {
  using Clock = std::chrono::steady_clock;
  double best = 0;
  for (int i = 0; i < count; ++i) {
    const auto start = Clock::now();
    const double amount = trial(i);
    const std::chrono::duration<double, std::nano> time = Clock::now() - start;
    best = std::max(best, amount / time.count());
  }
  return best;
}

double read_rate(const Executor& executor, Backend backend) {
  constexpr std::size_t piece_bytes = std::size_t{1} << 20;
  constexpr std::int64_t pieces = 1024;
  constexpr std::size_t size = pieces * piece_bytes;
  const auto memory = allocate_zeroed(size);
  // Pages that were never written all map to one, which would sit in the cache.
  parallel_for(executor, pieces, worth_a_thread, [&](std::int64_t i) {
    std::memset(memory.get() + i * piece_bytes, 1, piece_bytes);
  });
  return best_rate(3 * read_patterns, [&](int trial) {
    read_memory({memory.get(), size}, trial % read_patterns, executor, backend);
    return double{size};
  });
}

double peak_rate(Peak peak, const Executor& executor, Backend backend) {
  return best_rate(peak_trials, [&](int /*trial*/) { return spin(peak, executor, backend); });
}

}  // namespace

double spin(Peak peak, const Executor& executor, Backend backend) {
  const BackendKernels& kernels = backend.kernels();
  const std::array probes{kernels.spin_int8, kernels.spin_bfloats, kernels.spin_floats};
  const PeakProbe probe = probes.at(static_cast<std::size_t>(peak));
  if (probe == nullptr) return 0;
  const std::int64_t pieces = std::int64_t{128} * executor.threads();
  std::atomic<double> each{0};
  parallel_for(executor, pieces, worth_a_thread, [&](std::int64_t) { each = probe(10'000); });
  return each * static_cast<double>(pieces);
}

std::uint32_t read_memory(std::span<const std::uint8_t> bytes, int pattern,
                          const Executor& executor, Backend backend) {
  if (pattern < 0 || pattern >= read_patterns) {
    fail("read_memory: the patterns are 0 to ", read_patterns - 1, ", not ", pattern, ".");
  }
  const std::int64_t pieces = std::int64_t{8} * executor.threads();
  const std::size_t piece_bytes = bytes.size() / pieces / read_unit * read_unit;
  std::atomic<std::uint32_t> seen{0};
  parallel_for(executor, pieces, static_cast<std::int64_t>(piece_bytes / 8), [&](std::int64_t i) {
    seen ^= backend.kernels().read_memory(bytes.data() + i * piece_bytes, piece_bytes,
                                          patterns[pattern]);
  });
  const auto left = bytes.subspan(pieces * piece_bytes);
  const std::size_t whole = left.size() / read_unit * read_unit;
  std::uint32_t rest = backend.kernels().read_memory(left.data(), whole, patterns[pattern]);
  for (std::size_t i = whole; i < left.size(); ++i) rest ^= std::uint32_t{left[i]} << (i % 4 * 8);
  return seen ^ rest;
}

Limits measure_limits(const Executor& executor, Backend backend) {
  return {.read_gb_s = read_rate(executor, backend),
          .int8_gop_s = peak_rate(Peak::Int8, executor, backend),
          .bf16_gop_s = peak_rate(Peak::BFloat16, executor, backend),
          .f32_gop_s = peak_rate(Peak::Float32, executor, backend)};
}

}  // namespace packmul
