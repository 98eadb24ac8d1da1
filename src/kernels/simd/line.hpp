#pragma once

// A line in registers: one lane for each row of a tile, however many vectors that takes.

#include "kernels/simd/types.hpp"
#if PACKMUL_HAS_NEON
#include "kernels/simd/neon.hpp"
#elif defined(__AVX512F__) && PACKMUL_VECTOR_BYTES == 64
#include "kernels/simd/avx512.hpp"
#elif defined(__AVX2__) && PACKMUL_VECTOR_BYTES == 32
#include "kernels/simd/avx2.hpp"
#else
#include "kernels/simd/portable.hpp"
#endif
#if !PACKMUL_HAS_NEON
#include "kernels/simd/basics.hpp"
#endif
#include "tiles/geometry.hpp"

namespace packmul::PACKMUL_ISA {

inline constexpr int line_parts = line_bytes / vector_bytes;

template <class T>
PACKMUL_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
PACKMUL_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

PACKMUL_INLINE F32 magnitude(F32 values) { return as<F32>(as<U32>(values) & 0x7FFFFFFFU); }
PACKMUL_INLINE F32 to_floats(U32 ints) { return __builtin_convertvector(as<I32>(ints), F32); }
PACKMUL_INLINE U32 add_shorts(U32 a, U32 b) { return as<U32>(as<U16>(a) + as<U16>(b)); }
PACKMUL_INLINE U32 subtract_shorts(U32 a, U32 b) { return as<U32>(as<U16>(a) - as<U16>(b)); }

template <class Vector>
struct Line {
  Vector part[line_parts];

  Line() = default;
  // Vector by vector: GCC copies a whole struct through memory, in pieces of 16 bytes or less.
  PACKMUL_INLINE Line(const Line& other) { *this = other; }
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment)
  PACKMUL_INLINE Line& operator=(const Line& other) {
    PACKMUL_UNROLL
    for (int i = 0; i < line_parts; ++i) part[i] = other.part[i];
    return *this;
  }
};

using Floats = Line<F32>;
using Words = Line<U32>;

template <class Vector>
PACKMUL_INLINE Vector part_of(const Line<Vector>& line, int index) {
  return line.part[index];
}

template <class Other>
PACKMUL_INLINE Other part_of(const Other& same_for_all, int /*index*/) {
  return same_for_all;
}

/// Applies an operation on vectors to lines. Arguments that are no lines go to every part.
template <auto Operation, class... Arguments>
PACKMUL_INLINE auto each(const Arguments&... arguments) {
  Line<decltype(Operation(part_of(arguments, 0)...))> result;
  PACKMUL_UNROLL
  for (int i = 0; i < line_parts; ++i) result.part[i] = Operation(part_of(arguments, i)...);
  return result;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PACKMUL_LINE_OPERATOR(op)                                                     \
  template <class Vector, class Other>                                                \
  PACKMUL_INLINE Line<Vector> operator op(const Line<Vector>& a, const Other& b) {    \
    Line<Vector> result;                                                              \
    PACKMUL_UNROLL                                                                    \
    for (int i = 0; i < line_parts; ++i) result.part[i] = a.part[i] op part_of(b, i); \
    return result;                                                                    \
  }
// NOLINTEND(bugprone-macro-parentheses)
PACKMUL_LINE_OPERATOR(+)
PACKMUL_LINE_OPERATOR(-)
PACKMUL_LINE_OPERATOR(*)
PACKMUL_LINE_OPERATOR(/)
PACKMUL_LINE_OPERATOR(&)
PACKMUL_LINE_OPERATOR(|)
PACKMUL_LINE_OPERATOR(^)
PACKMUL_LINE_OPERATOR(<<)
PACKMUL_LINE_OPERATOR(>>)
#undef PACKMUL_LINE_OPERATOR

PACKMUL_INLINE F32 splat(float value) { return value - F32{}; }
PACKMUL_INLINE U32 splat(std::uint32_t value) { return value - U32{}; }

template <class Vector>
PACKMUL_INLINE Line<Vector> filled(Vector vector) {
  Line<Vector> line;
  PACKMUL_UNROLL
  for (Vector& part : line.part) part = vector;
  return line;
}

template <class Vector>
PACKMUL_INLINE Line<Vector> read_line(const void* from) {
  Line<Vector> line;
  PACKMUL_UNROLL
  for (int i = 0; i < line_parts; ++i) {
    line.part[i] = read<Vector>(static_cast<const std::uint8_t*>(from) + i * vector_bytes);
  }
  return line;
}

template <class Vector>
PACKMUL_INLINE void write_line(void* to, const Line<Vector>& line) {
  PACKMUL_UNROLL
  for (int i = 0; i < line_parts; ++i) {
    write(static_cast<std::uint8_t*>(to) + i * vector_bytes, line.part[i]);
  }
}

PACKMUL_INLINE F32 read_halves(const std::uint8_t* from) {
  return widen_halves(read<HalfU16>(from));
}

PACKMUL_INLINE Floats read_half_line(const std::uint8_t* from) {
  Floats line;
#if PACKMUL_HAS_NEON
  widen_eight_halves(read<U16>(from), line.part);
  widen_eight_halves(read<U16>(from + vector_bytes), line.part + 2);
#else
  PACKMUL_UNROLL
  for (int i = 0; i < line_parts; ++i) line.part[i] = read_halves(from + 2 * i * lanes);
#endif
  return line;
}

PACKMUL_INLINE Words read_quarter_line(const std::uint8_t* from) {
  Words line;
  PACKMUL_UNROLL
  for (int i = 0; i < line_parts; ++i) line.part[i] = read_bytes(from + i * lanes);
  return line;
}

/// From bytes that are 128 above their values to the first factor of a dot product.
PACKMUL_INLINE Words to_dot_bytes(const Words& bytes) {
  return byte_bias == 0 ? bytes ^ 0x80808080U : bytes;
}

template <class Vector>
PACKMUL_INLINE void pin_line(Line<Vector>& line) {
  PACKMUL_UNROLL
  for (Vector& part : line.part) pin(part);
}

PACKMUL_INLINE void add_line(float* sums, const Floats& line) {
  write_line(sums, read_line<F32>(sums) + line);
}

/// `sums += a * b`, for a line of sums in memory.
template <class Factor>
PACKMUL_INLINE void add_product(float* sums, const Floats& a, const Factor& b) {
  write_line(sums, each<multiply_add>(a, b, read_line<F32>(sums)));
}

/// Combines all lanes, half with half.
template <class Combine>
PACKMUL_INLINE float fold(const Floats& line, Combine combine) {
  using Four [[gnu::vector_size(16)]] = float;
  struct Fours {
    Four part[4];
  };
  const auto fours = read<Fours>(line.part);
  const Four last =
      combine(combine(fours.part[0], fours.part[2]), combine(fours.part[1], fours.part[3]));
  const Four halves = combine(last, __builtin_shufflevector(last, last, 2, 3, 2, 3));
  return combine(halves[0], halves[1]);
}

PACKMUL_INLINE float largest_lane(const Floats& line) {
  return fold(line, [](auto a, auto b) { return larger(a, b); });
}

PACKMUL_INLINE float sum_of_lanes(const Floats& line) {
  return fold(line, [](auto a, auto b) { return a + b; });
}

}  // namespace packmul::PACKMUL_ISA
