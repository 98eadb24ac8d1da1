#pragma once

// From rows of float32 to scales and codes.

#include "kernels/loops.hpp"
#include "kernels/operands/interface.hpp"
#include "kernels/simd/transpose.hpp"
#include "quantize/code_rounding.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE I32 read_amaxes(const float* values) { return read<I32>(values) & 0x7FFFFFFF; }

template <int Run>
PACKMUL_INLINE I32 larger_of_halves(I32 a, I32 b) {
  return larger(as<I32>(interleave<Run, 0>(as<F32>(a), as<F32>(b))),
                as<I32>(interleave<Run, 1>(as<F32>(a), as<F32>(b))));
}

template <int Run>
PACKMUL_INLINE void measure_runs_of(const float* values, std::int64_t count, std::int32_t* amaxes) {
  using Four [[gnu::vector_size(16)]] = std::int32_t;
  for (std::int64_t first = 0; first < count; first += 4 * Run, amaxes += 4) {
    I32 runs[4];
    PACKMUL_UNROLL
    for (int i = 0; i < 4; ++i) {
      runs[i] = read_amaxes(values + first + i * Run);
      PACKMUL_UNROLL
      for (int at = lanes; at < Run; at += lanes)
        runs[i] = larger(runs[i], read_amaxes(values + first + i * Run + at));
    }
    const I32 all = larger_of_halves<2>(larger_of_halves<1>(runs[0], runs[1]),
                                        larger_of_halves<1>(runs[2], runs[3]));
    Four four = __builtin_shufflevector(all, all, 0, 1, 2, 3);
#if PACKMUL_VECTOR_BYTES >= 32
    four = larger(four, __builtin_shufflevector(all, all, 4, 5, 6, 7));
#endif
#if PACKMUL_VECTOR_BYTES == 64
    four = larger(four, larger(__builtin_shufflevector(all, all, 8, 9, 10, 11),
                               __builtin_shufflevector(all, all, 12, 13, 14, 15)));
#endif
    write(amaxes, four);
  }
}

inline void measure_runs(const float* values, std::int64_t count, int run, std::int32_t* amaxes) {
  if (run == tile_rows) return measure_runs_of<tile_rows>(values, count, amaxes);
  measure_runs_of<step_columns>(values, count, amaxes);
}

inline void raise_amaxes(const float* values, std::int64_t count, std::int32_t limit,
                         std::int32_t* amaxes) {
  for (std::int64_t i = 0; i < count; i += lanes) {
    const I32 bits = read_amaxes(values + i);
    write(amaxes + i, larger(read<I32>(amaxes + i), bits > limit ? I32{} : bits));
  }
}

PACKMUL_INLINE CodeRounding<F32, I32, U32> rounding_of(const Operand& operand) {
  return {code_facts[static_cast<int>(operand.code_type)], operand.scale_type};
}

inline void choose_scales(const Operand& operand, ScaleRule rule, const std::int32_t* amaxes,
                          std::int64_t count, void* scales, float* factors) {
  const int size = operand.scale_type == BlockScale::Float32 ? 4 : 1;
  const auto rounding = rounding_of(operand);
  for (std::int64_t i = 0; i < count; i += lanes) {
    const auto chosen = rounding.choose(read<I32>(amaxes + i), rule, operand.tensor_scale);
    write(factors + i, chosen.factors);
    std::uint8_t last[vector_bytes];
    std::uint8_t* place = static_cast<std::uint8_t*>(scales) + i * size;
    std::uint8_t* to = i + lanes <= count ? place : last;
    if (size == 1) {
      write_bytes(to, chosen.scales);
    } else {
      write(to, chosen.scales);
    }
    if (to == last) __builtin_memcpy(place, last, (count - i) * size);
  }
}

/// A byte for each value of whole lines, from line `first` on.
template <bool Divides, bool Stochastic>
void encode_lines(const Operand& operand, const RowToEncode row, std::int64_t first,
                  std::int64_t lines, std::uint8_t* bytes) {
  const auto rounding = rounding_of(operand);
  const auto encode_line = [&](std::int64_t line, const auto& factors) PACKMUL_INLINE_LAMBDA {
    PACKMUL_UNROLL
    for (int part = 0; part < line_parts; ++part) {
      const std::int64_t column = line * tile_rows + part * lanes;
      const F32 values = read<F32>(row.values + column);
      const F32 factor = part_of(factors, part);
      const F32 scaled = Divides ? values / factor : values * factor;
      write_bytes(bytes + (column - first * tile_rows),
                  Stochastic ? rounding.stochastic(
                                   scaled, read<U32>(row.column_keys + column) + row.row_key)
                             : rounding.nearest(scaled));
    }
  };
  const std::int64_t end = first + lines;
  if (row.lines_a_factor == 0) {
    for (std::int64_t line = first; line < end; ++line)
      encode_line(line, read_line<F32>(row.factors + line * tile_rows));
    return;
  }
  const float* factor = row.factors + first / row.lines_a_factor;
  std::int64_t left = row.lines_a_factor - first % row.lines_a_factor;
  for (std::int64_t line = first; line < end; ++line) {
    encode_line(line, splat(*factor));
    if (--left > 0) continue;
    left = row.lines_a_factor;
    ++factor;
  }
}

inline void encode(const Operand& operand, const RowToEncode& row) {
  const bool divides = operand.scale_type == BlockScale::Float32;
  const auto encoder = row.column_keys == nullptr
                           ? (divides ? encode_lines<true, false> : encode_lines<false, false>)
                           : (divides ? encode_lines<true, true> : encode_lines<false, true>);
  constexpr int room = 1024;
  alignas(line_bytes) std::uint8_t bytes[room];
  const bool has_nibbles = operand.code_type == CodeType::E2M1;
  for (std::int64_t first = 0; first < row.columns; first += room) {
    const auto count = static_cast<int>(smaller<std::int64_t>(room, row.columns - first));
    const int lines = (count + tile_rows - 1) / tile_rows;
    const bool is_direct = !has_nibbles && count % tile_rows == 0;
    encoder(operand, row, first / tile_rows, lines, is_direct ? row.codes + first : bytes);
    if (is_direct) continue;
    if (!has_nibbles) {
      __builtin_memcpy(row.codes + first, bytes, count);
      continue;
    }
    if (count % step_columns != 0) __builtin_memset(bytes + count, 0, -count & (step_columns - 1));
    for (int i = 0; i < count; i += 2 * lanes) {
      const U32 pairs = read_shorts(bytes + i);
      write_bytes(bytes + i / 2, pairs | pairs >> 4);
    }
    __builtin_memcpy(row.codes + first / 2, bytes, (count + 1) / 2);
  }
}

}  // namespace packmul::PACKMUL_ISA
