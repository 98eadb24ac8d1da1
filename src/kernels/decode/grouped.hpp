#pragma once

// Finds and decodes the scales of grouped formats, which lie in the tile's head. Their groups and
// type are known only at run time, so that one kernel serves all options.

#include "kernels/loops.hpp"
#include "tiles/integer_layout.hpp"

namespace packmul::PACKMUL_ISA {

template <Layout L>
inline constexpr bool is_grouped = L.scale == Scale::Grouped;
template <Layout L>
inline constexpr bool has_small_floats = L.element >= Element::E4M3;

/// Stands in for the pointer to a span.
struct GroupedSpan {
  const std::uint8_t* steps;
  const std::uint8_t* entries;
  const GroupedHead* head;
  unsigned column;

  PACKMUL_INLINE operator const std::uint8_t*() const { return steps; }
};

/// What a decoded 1 is worth. Small floats are decoded as if they were float16, with its bias.
template <Layout L>
inline constexpr float level_unit = has_small_floats<L>
                                        ? static_cast<float>(1 << (15 - small_float_of(L).bias))
                                        : 1.0F / L.scale_divisor;

/// The lowest byte gives zero, since subnormals are slow on some processors, and the highest NaN.
PACKMUL_INLINE F32 e8m0_value(U32 bytes) { return as<F32>(bytes << 23 | as<U32>(bytes == 255U)); }

/// Walks the groups of a span.
template <Layout L>
class GroupReader {
 public:
  PACKMUL_INLINE GroupReader(const GroupedSpan& span, unsigned column_in_span)
      : head_(*span.head), left_(head_.group - (span.column + column_in_span) % head_.group) {
    entry_ = span.entries +
             (span.column + column_in_span) / head_.group * std::ptrdiff_t{head_.entry_bytes};
  }

  /// True if that led into another group.
  PACKMUL_INLINE bool advance(unsigned columns) {
    left_ -= columns;
    if (left_ > 0) return false;
    left_ = head_.group;
    entry_ += head_.entry_bytes;
    return true;
  }

  [[nodiscard]] PACKMUL_INLINE Floats scale() const {
    Floats scales;
    if (head_.scale_type == ScaleType::Float16) {
      scales = read_half_line(entry_);
    } else if (head_.scale_type == ScaleType::Float32) {
      scales = read_line<F32>(entry_);
    } else if (head_.scale_type == ScaleType::BFloat16) {
      PACKMUL_UNROLL
      for (int i = 0; i < line_parts; ++i)
        scales.part[i] = as<F32>(read_shorts(entry_ + 2 * i * lanes) << 16);
    } else {
      scales = each<e8m0_value>(read_quarter_line(entry_));
      if constexpr (L.element == Element::Integers) return scales * mxint8_unit;
    }
    return level_unit<L> == 1 ? scales : scales * level_unit<L>;
  }

  [[nodiscard]] PACKMUL_INLINE Words zero_point(std::uint32_t otherwise) const {
    if (L.has_table || head_.zero_points_at == 0) return filled(splat(otherwise));
    return read_quarter_line(entry_ + head_.zero_points_at);
  }

 private:
  const GroupedHead& head_;
  unsigned left_;
  const std::uint8_t* entry_;
};

/// One column of 8-bit floats, over `level_unit`.
template <Layout L>
PACKMUL_INLINE Floats read_small_floats(const std::uint8_t* column) {
  const auto to_halves = [](auto codes) PACKMUL_INLINE_LAMBDA {
    // A copy of the sign lands in the exponent's top bit, which E4M3 lacks.
    return L.element == Element::E5M2 ? codes << 8 : (codes << 7) & 0xBFFF;
  };
  Floats line;
#if PACKMUL_HAS_NEON
  widen_eight_halves(to_halves(read_eight_bytes_as_shorts(column)), line.part);
  widen_eight_halves(to_halves(read_eight_bytes_as_shorts(column + 8)), line.part + 2);
#else
  PACKMUL_UNROLL
  for (int i = 0; i < line_parts; ++i)
    line.part[i] = widen_halves(to_halves(read_bytes_as_shorts(column + i * lanes)));
#endif
  return line;
}

}  // namespace packmul::PACKMUL_ISA
