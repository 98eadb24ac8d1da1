#pragma once

#include <cstdint>
#include <vector>

#include "linear/call.hpp"

namespace packmul {

enum class Arithmetic : std::uint8_t { Int8, BFloat16, Float32 };

/// Some rows of x and y: those listed, or without a list the first `count`.
struct RowSet {
  std::int64_t count = 0;
  const std::int64_t* list = nullptr;

  std::int64_t operator[](std::int64_t i) const { return list == nullptr ? i : list[i]; }
};

/// Computes the given rows of y. Returns those that the outlier guard refused to round to 8 bits,
/// whose outputs are still to be computed.
std::vector<std::int64_t> run_pass(const Call& call, Arithmetic arithmetic, RowSet rows);

}  // namespace packmul
