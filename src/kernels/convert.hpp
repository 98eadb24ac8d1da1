#pragma once

// Between the caller's numbers, of any type and stride, and float32.

#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

template <DType Type>
inline constexpr int element_bytes = Type == DType::Float32 ? 4 : 2;

template <DType Type>
PACKMUL_INLINE F32 read_elements(const std::uint8_t* from) {
  if constexpr (Type == DType::Float32) return read<F32>(from);
  if constexpr (Type == DType::Float16) return read_halves(from);
  if constexpr (Type == DType::BFloat16) {
    return as<F32>(__builtin_convertvector(read<HalfU16>(from), U32) << 16);
  }
}

/// The high halves of these are the nearest bfloat16, for all but NaN.
PACKMUL_INLINE U32 round_to_high_halves(U32 bits) { return bits + 0x7FFFU + (bits >> 16 & 1U); }

template <DType Type>
PACKMUL_INLINE void write_elements(std::uint8_t* to, F32 values) {
  if constexpr (Type == DType::Float32) write(to, values);
  if constexpr (Type == DType::Float16) write_halves(to, values);
  if constexpr (Type == DType::BFloat16) {
    const auto bits = as<U32>(values);
    const auto is_nan = as<I32>(magnitude(values)) > 0x7F800000;
    const U32 rounded = is_nan ? bits | 0x400000U : round_to_high_halves(bits);
    write(to, __builtin_convertvector(rounded >> 16, HalfU16));
  }
}

template <class Body>
PACKMUL_INLINE void with_type(DType type, Body body) {
  switch (type) {
    case DType::Float32:
      return body.template operator()<DType::Float32>();
    case DType::BFloat16:
      return body.template operator()<DType::BFloat16>();
    case DType::Float16:
      return body.template operator()<DType::Float16>();
  }
}

inline void widen(const ConstVector& from, float* to) {
  with_type(from.type, [from, to]<DType Type>() {
    constexpr int size = element_bytes<Type>;
    const auto* elements = static_cast<const std::uint8_t*>(from.data);
    std::int64_t done = 0;
    for (; from.stride == 1 && done + lanes <= from.size; done += lanes) {
      write(to + done, read_elements<Type>(elements + done * size));
    }
    for (; done < from.size; done += lanes) {
      const auto count = static_cast<int>(smaller<std::int64_t>(lanes, from.size - done));
      std::uint8_t gathered[lanes * size] = {};
      for (int i = 0; i < count; ++i) {
        __builtin_memcpy(gathered + i * size, elements + (done + i) * from.stride * size, size);
      }
      const F32 values = read_elements<Type>(gathered);
      for (int i = 0; i < count; ++i) to[done + i] = values[i];
    }
  });
}

inline void multiply_each(float* values, const float* factors, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += tile_rows)
    write_line(values + i, read_line<F32>(values + i) * read_line<F32>(factors + i));
}

/// Copies a row into spans of float32 or bfloat16. One near either end of float32's range is scaled
/// by a power of two, so that its partial sums neither overflow nor vanish.
template <DType Type>
float prepare_floats(const RowToPrepare& row) {
  Floats amaxes{};
  for (std::int64_t column = 0; column < row.steps * step_columns; column += step_columns) {
    const Floats first = each<magnitude>(read_line<F32>(row.values + column));
    const Floats last = each<magnitude>(read_line<F32>(row.values + column + tile_rows));
    amaxes = each<larger<F32>>(each<larger<F32>>(first, last), amaxes);
  }
  const float amax = largest_lane(amaxes);
  float factor = 1;
  if (amax > 0x1p80F) factor = 0x1p-48F;
  if (amax < 0x1p-80F) factor = 0x1p48F;

  constexpr int size = element_bytes<Type>;
  for (std::int64_t span = 0; span < span_count(row.steps); ++span) {
    const float* from = row.values + span * span_columns;
    auto* to =
        static_cast<std::uint8_t*>(row.first_span) + span * row.span_stride * span_columns * size;
    const int columns = steps_in_span(row.steps, span) * step_columns;
    for (int i = 0; i < columns; i += vector_bytes / size) {
      const F32 values = read<F32>(from + i) * factor;
      if constexpr (Type == DType::Float32) write(to + i * size, values);
#if PACKMUL_HAS_BF16
      if constexpr (Type == DType::BFloat16)
        write(to + i * size, narrow_to_bfloats(values, read<F32>(from + i + lanes) * factor));
#endif
    }
  }
  return 1 / factor;
}

}  // namespace packmul::PACKMUL_ISA
