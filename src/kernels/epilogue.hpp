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
PACKMUL_INLINE void finish_vector(F32 sums, float gain, F32 bias, std::uint8_t* place,
                                  LaneEnergies& energies) {
  F32 whole = multiply_add(sums, splat(gain), bias);
  write_elements<Type>(place, whole);
  // Noise may have taken an output out of this type's range.
  if constexpr (Type == DType::Float16) whole = read_elements<Type>(place);
  energies.whole = multiply_add(whole, whole, energies.whole);
  energies.product = multiply_add(sums * gain, sums * gain, energies.product);
}

template <DType Type>
PACKMUL_INLINE void finish_run(const float* sums, float gain, const float* bias, const Outputs& to,
                               LaneEnergies& energies) {
  constexpr int size = element_bytes<Type>;
  auto* elements = static_cast<std::uint8_t*>(to.data);
  const auto store = [&](F32 own, F32 added, std::uint8_t* place) PACKMUL_INLINE_LAMBDA {
    finish_vector<Type>(own, gain, added, place, energies);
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

/// `Runs` is 1 or `task_tiles` if so many runs fill the task and their outputs are neighbours in y,
/// which is usual and needs no loops. Otherwise it is 0.
template <DType Type, int Runs>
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
  const auto finish_row = [&](int row) PACKMUL_INLINE_LAMBDA {
    std::uint8_t* const start = start_of(row);
    const std::uint8_t* const ahead = start_of(smaller(row + rows_ahead, block.rows - 1));
    const float* const sums = block.sums + row * task_outputs;
    const float* const bias = block.bias + row * block.bias_stride;
    const float gain = block.gains[row] * block.scale;
    LaneEnergies energies;
    if constexpr (Runs > 0) {
      constexpr int length = task_outputs / Runs;
      PACKMUL_UNROLL
      for (int i = 0; i < task_outputs; i += lanes) {
        const std::int64_t place = (block.runs[i / length].column + i % length) * size;
        if (i % length * size % line_bytes == 0) __builtin_prefetch(ahead + place, 1);
        finish_vector<Type>(read<F32>(sums + i), gain, read<F32>(bias + i), start + place,
                            energies);
      }
    } else {
      for (int i = 0; i < block.run_count; ++i) {
        const auto [first, count, column] = block.runs[i];
        for (int byte = 0; y.column_stride == 1 && byte < count * size; byte += line_bytes)
          __builtin_prefetch(ahead + column * size + byte, 1);
        finish_run<Type>(sums + first, gain, bias + first,
                         {start + column * y.column_stride * size, count, Type, y.column_stride},
                         energies);
      }
    }
    return energies;
  };
  for (int row = 0; row < block.rows; row += 2) {
    const bool is_pair = row + 1 < block.rows;
    const LaneEnergies first = finish_row(row);
    const LaneEnergies second = is_pair ? finish_row(row + 1) : first;
    if (block.energies == nullptr) continue;
    const FourF32 sums = sum_each(first.whole, first.product, second.whole, second.product);
    block.energies[row] = {sums[0], sums[1]};
    if (is_pair) block.energies[row + 1] = {sums[2], sums[3]};
  }
}

inline void finish_block(const BlockToFinish& block) {
  int outputs = 0;
  for (int i = 0; i < block.run_count; ++i) outputs += block.runs[i].count;
  const int runs = outputs == task_outputs && block.y->column_stride == 1 ? block.run_count : 0;
  with_type(block.y->type, [&]<DType Type>() {
    if (runs == 1) return finish_block_as<Type, 1>(block);
    if (runs == task_tiles) return finish_block_as<Type, task_tiles>(block);
    finish_block_as<Type, 0>(block);
  });
}

}  // namespace packmul::PACKMUL_ISA
