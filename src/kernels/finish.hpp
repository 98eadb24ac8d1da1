#pragma once

// The epilogue: from sums to the caller's outputs, and to their energy, which the check needs.

#include "kernels/energies.hpp"

namespace packmul::PACKMUL_ISA {

/// A task stores a few lines of each row of y. No hardware foresees those, so it asks this early.
inline constexpr int rows_ahead = 6;

struct LaneEnergies {
  F32 whole{};
  F32 product{};
};

template <DType Type>
PACKMUL_INLINE void finish_run(const float* sums, float gain, const float* bias, const Outputs& to,
                               LaneEnergies& energies) {
  constexpr int size = element_bytes<Type>;
  auto* elements = static_cast<std::uint8_t*>(to.data);
  const auto store = [&](F32 own, F32 added, std::uint8_t* place) PACKMUL_INLINE_LAMBDA {
    F32 whole = multiply_add(own, splat(gain), added);
    write_elements<Type>(place, whole);
    // Noise may have taken an output out of this type's range.
    if constexpr (Type == DType::Float16) whole = read_elements<Type>(place);
    energies.whole = multiply_add(whole, whole, energies.whole);
    energies.product = multiply_add(own * gain, own * gain, energies.product);
  };
  int done = 0;
  for (; to.stride == 1 && done + lanes <= to.count; done += lanes)
    store(read<F32>(sums + done), read<F32>(bias + done), elements + done * size);
  for (; done < to.count; done += lanes) {
    const auto is_wanted = as<I32>(lane_indices()) < to.count - done;
    std::uint8_t narrowed[lanes * size];
    store(is_wanted ? read<F32>(sums + done) : F32{}, is_wanted ? read<F32>(bias + done) : F32{},
          narrowed);
    for (int i = 0; i < smaller(lanes, to.count - done); ++i)
      __builtin_memcpy(elements + (done + i) * to.stride * size, narrowed + i * size, size);
  }
}

inline void finish(const float* sums, float gain, const float* bias, const Outputs& to) {
  LaneEnergies unread;
  with_type(to.type, [&]<DType Type>() { finish_run<Type>(sums, gain, bias, to, unread); });
}

template <DType Type>
void finish_block_as(const BlockToFinish& given) {
  // Copies, which the stores cannot be taken to change.
  const BlockToFinish block = given;
  const Matrix y = *block.y;
  constexpr int size = element_bytes<Type>;
  const auto start_of = [&](int row) PACKMUL_INLINE_LAMBDA {
    const std::int64_t index = block.first_row + row;
    return static_cast<std::uint8_t*>(y.data) +
           (block.row_list == nullptr ? index : block.row_list[index]) * y.row_stride * size;
  };
  for (int row = 0; row < block.rows; ++row) {
    std::uint8_t* const start = start_of(row);
    const std::uint8_t* const ahead = start_of(smaller(row + rows_ahead, block.rows - 1));
    const float gain = block.gains[row] * block.scale;
    const float* const bias = block.bias + row * block.bias_stride;
    LaneEnergies energies;
    for (int i = 0; i < block.run_count; ++i) {
      const auto [first, count, column] = block.runs[i];
      for (int byte = 0; y.column_stride == 1 && byte < count * size; byte += line_bytes)
        __builtin_prefetch(ahead + column * size + byte, 1);
      finish_run<Type>(block.sums + row * task_outputs + first, gain, bias + first,
                       {start + column * y.column_stride * size, count, Type, y.column_stride},
                       energies);
    }
    if (block.energies == nullptr) continue;
    const FourF32 sums =
        sum_each(energies.whole, energies.product, energies.whole, energies.product);
    block.energies[row] = {sums[0], sums[1]};
  }
}

inline void finish_block(const BlockToFinish& block) {
  with_type(block.y->type, [&]<DType Type>() { finish_block_as<Type>(block); });
}

}  // namespace packmul::PACKMUL_ISA
