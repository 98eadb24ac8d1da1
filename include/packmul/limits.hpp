#pragma once

#include <cstdint>
#include <span>

#include "packmul/backend.hpp"
#include "packmul/executor.hpp"

namespace packmul {

/// What the machine can do at best. A rate is 0 where the back end has no such instruction.
struct Limits {
  double read_gb_s = 0;
  double int8_gop_s = 0;
  double bf16_gop_s = 0;
  double f32_gop_s = 0;
};

/// Takes about two seconds and 1 GiB of memory.
Limits measure_limits(const Executor& executor = Threads(), Backend backend = Backend());

enum class Peak : std::uint8_t { Int8, BFloat16, Float32 };

/// Only multiplies, for some milliseconds, and returns the operations that it did. Like bandwidth,
/// the peak drifts on a shared machine.
double spin(Peak peak, const Executor& executor = Threads(), Backend backend = Backend());

/// Processors differ in which order of loads and prefetches reads memory fastest.
inline constexpr int read_patterns = 5;

/// Only reads `bytes`, in one of the patterns, and returns the XOR of their 32-bit words. Bandwidth
/// drifts on a shared machine, so a benchmark times this in turns with a product.
std::uint32_t read_memory(std::span<const std::uint8_t> bytes, int pattern,
                          const Executor& executor = Threads(), Backend backend = Backend());

}  // namespace packmul
