#pragma once

// The two ends of a product with uint8: codes into activations, and sums into outputs.

#include "kernels/int8/interface.hpp"
#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE std::uint32_t span_total(const std::uint8_t* codes) {
  std::uint16_t sum = 0;
  for (int i = 0; i < span_columns; ++i) sum += codes[i];
  return -byte_bias * (sum - 128 * span_columns);
}

inline void make_bytes(const std::uint8_t* codes, void* to) {
  auto& span = *static_cast<Int8Span*>(to);
  for (int i = 0; i < span_columns; i += vector_bytes)
    write(span.codes + i, read<U32>(codes + i) ^ 0x80808080U);
  span.sums[0] = span.total = span_total(codes);
  span.scale = 1;
}

inline void make_shorts(const std::uint8_t* __restrict codes, void* __restrict to) {
  auto& span = *static_cast<ShortSpan*>(to);
  for (int quad = 0; quad < span_columns; quad += 4) {
    PACKMUL_UNROLL
    for (int i = 0; i < 4; ++i)
      span.codes[quad + i] = static_cast<std::int16_t>(codes[quad + i % 2 * 2 + i / 2] - 128);
  }
  int pairs = 0;
  for (int i = 0; i < span_columns; i += 2) pairs += (codes[i] - 128) * (codes[i + 1] - 128);
  span.total = span_total(codes) - pairs;
}

inline void make_floats(const std::uint8_t* codes, void* to) {
  for (int i = 0; i < span_columns; i += lanes)
    write(static_cast<float*>(to) + i, to_floats(read_bytes(codes + i) - 128));
}

inline void scale_tile(float* sums, int rows, const float* scales) {
  const Floats factors = read_line<F32>(scales);
  for (int row = 0; row < rows; ++row, sums += task_outputs)
    write_line(sums, read_line<F32>(sums) * factors);
}

inline void flush(float* sums, int rows, std::uint32_t* totals) {
  for (int i = 0; i < rows * task_outputs; i += lanes) {
    write(totals + i,
          read<U32>(totals + i) + as<U32>(__builtin_convertvector(read<F32>(sums + i), I32)));
    write(sums + i, F32{});
  }
}

inline void apply_terms(const std::uint32_t* totals, int rows, const OutputTerms& terms,
                        float* sums) {
  for (int first = 0; first < rows * task_outputs; first += task_outputs) {
    for (int i = 0; i < task_outputs; i += lanes) {
      const F32 sum = to_floats(read<U32>(totals + first + i) + read<U32>(terms.corrections + i));
      write(sums + first + i, (sum + read<F32>(terms.offsets + i)) * read<F32>(terms.factors + i));
    }
  }
}

inline void requantize(const float* __restrict sums, int zero_point, int lowest,
                       std::uint8_t* __restrict codes) {
  constexpr float rounder = 0x1.8p23F;
  const auto least = static_cast<float>(lowest - zero_point);
  const auto most = static_cast<float>(255 - zero_point);
  for (int i = 0; i < task_outputs; ++i) {
    const float level = smaller(larger(sums[i], least), most);
    codes[i] = static_cast<std::uint8_t>(as<int>(level + rounder) + zero_point);
  }
}

}  // namespace packmul::PACKMUL_ISA
