#pragma once

#include <cstdint>
#include <vector>

#include "kernels/interface.hpp"
#include "packmul/linear.hpp"

namespace packmul {

/// The checked arguments of `linear`, and the whole tiles and records that cover the weight's view.
struct Call {
  Call(const ConstMatrix& x, const Weight& weight, const Matrix& y, const LinearOptions& options,
       const Executor& executor);

  const ConstMatrix& x;
  const Matrix& y;
  const LinearOptions& options;
  const Executor& executor;
  const BackendKernels& kernels;
  const FormatKernels& format_kernels;

  float scale;
  const std::uint8_t* tiles;
  std::size_t tile_stride;
  int rows_before;
  std::int64_t tile_count;
  int columns_before;
  int columns_after;
  std::int64_t steps;
};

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
