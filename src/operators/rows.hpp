#pragma once

// Between the caller's numbers and the float32 that operators take.

#include <algorithm>
#include <array>

#include "kernels/interface.hpp"
#include "packmul/attention.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/scratch.hpp"

namespace packmul {

/// The vector itself if it is dense float32, and else a copy in the scratch.
inline const float* as_floats(const BackendKernels& kernels, const ConstVector& vector,
                              Scratch& scratch) {
  if (vector.type == DType::Float32 && vector.stride == 1)
    return static_cast<const float*>(vector.data);
  auto* copy = scratch.take<float>(vector.size);
  kernels.widen(vector, copy);
  return copy;
}

/// One head of a row, padded with zeros to whole steps.
class HeadValues {
 public:
  explicit HeadValues(int size) : size_(size) {
    std::fill(values_.begin() + size, values_.begin() + round_up(size, step_columns), 0.0F);
  }

  const float* read(const BackendKernels& kernels, const ConstMatrix& matrix, std::int64_t row,
                    std::int64_t head) {
    kernels.widen(part_of_row(matrix, row, head * size_, size_), data());
    return data();
  }

  float* data() { return values_.data(); }

 private:
  alignas(line_bytes) std::array<float, max_head_size + tile_rows> values_;
  int size_;
};

/// `values` must have room for a line after them.
inline void write_head(const BackendKernels& kernels, const float* values, float gain, int size,
                       const Matrix& to, std::int64_t row, std::int64_t head) {
  static constexpr std::array<float, max_head_size + tile_rows> no_bias{};
  kernels.finish(values, gain, no_bias.data(),
                 {address_of(to, row, head * size), size, to.type, to.column_stride});
}

}  // namespace packmul
