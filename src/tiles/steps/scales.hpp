#pragma once

// The scales of a step, from its record or from the tile's head.

#include <bit>

#include "formats/byte_scales.hpp"
#include "tiles/int8_geometry.hpp"
#include "tiles/steps/parts.hpp"

namespace packmul::steps {

template <Layout L>
inline constexpr int zero_of = L.has_table ? table_zero : L.code_zero;

/// The float32 operations are ggml's, in its order.
template <Layout L, int Rows, class Machine>
class RecordScales {
 public:
  PACKMUL_DEVICE static const std::uint8_t* records(const Place& at) { return at.tile; }

  PACKMUL_DEVICE explicit RecordScales(const Place& at)
      : first_(step_in_record<L>(at.step) * groups_in_step<L>) {
    constexpr RecordGeometry place = geometry<L>;
    const std::uint8_t* record = record_at<L>(at.tile, at.step);
    if constexpr (L.scale == Scale::Half) {
      load<Machine>(scales_, record, at.lane);
    } else {
      PACKMUL_UNROLLED
      for (int i = 0; i < groups_in_step<L>; ++i)
        load<Machine>(bytes_[i], record + (first_ + i) * tile_rows, at.lane);
    }
    if constexpr (L.offset != Offset::None)
      load<Machine>(offsets_, record + half_line_bytes, at.lane);
    if constexpr (L.sub_bits > 0) subs_.open(record + place.subs_at, at.lane, first_ / 4);
    if constexpr (has_sub_offsets) sub_offsets_.open(record + place.subs_at, at.lane, first_ / 4);
  }

  [[nodiscard]] PACKMUL_DEVICE GroupScale of(int row, int group) const {
    GroupScale found{0, zero_of<L>};
    if constexpr (L.scale == Scale::Half) found.scale = Machine::half(scales_[row]);
    if constexpr (L.scale == Scale::PowerOfTwo) found.scale = half_power_of_two(bytes_[group][row]);
    if constexpr (L.scale == Scale::Float8) found.scale = float8_scale(bytes_[group][row]) * 0.5F;
    if constexpr (L.offset != Offset::None) found.offset = Machine::half(offsets_[row]);
    if constexpr (L.sub_bits > 0)
      found.scale *= Machine::level(subs_[row], first_ % 4 + group, L.sub_zero);
    if constexpr (has_sub_offsets)
      found.offset *= -Machine::level(sub_offsets_[row], first_ % 4 + group, 0);
    return found;
  }

 private:
  static constexpr bool has_sub_offsets = L.offset == Offset::Subtracted;
  static constexpr int plane_quads = L.block / L.group / 4;
  template <int Plane>
  using Subs = ChosenQuad<Machine, Rows, geometry<L>.sub_bits, geometry<L>.sub_quads,
                          Plane * plane_quads, plane_quads>;

  unsigned first_;  // of the step's groups in the record
  Lanes<2, Rows> scales_{};
  Lanes<2, Rows> offsets_{};
  Lanes<1, Rows> bytes_[groups_in_step<L>]{};
  std::conditional_t<(L.sub_bits > 0), Subs<0>, Absent> subs_;
  std::conditional_t<has_sub_offsets, Subs<1>, Absent> sub_offsets_;
};

template <Layout L, int Rows, class Machine>
class RowScales {
 public:
  PACKMUL_DEVICE static const std::uint8_t* records(const Place& at) {
    return at.tile + sizeof(TileHead);
  }

  PACKMUL_DEVICE explicit RowScales(const Place& at) { load<Machine>(scales_, at.tile, at.lane); }

  [[nodiscard]] PACKMUL_DEVICE GroupScale of(int row, int /*group*/) const {
    return {std::bit_cast<float>(scales_[row]), L.code_zero};
  }

 private:
  Lanes<4, Rows> scales_;
};

template <Layout L, int Rows, class Machine>
class GroupedScales {
 public:
  PACKMUL_DEVICE static const std::uint8_t* records(const Place& at) {
    return at.tile + at.head.bytes;
  }

  PACKMUL_DEVICE explicit GroupedScales(const Place& at)
      : type_(at.head.scale_type), has_zero_points_(are_integers && at.head.zero_points_at > 0) {
    PACKMUL_UNROLLED
    for (int i = 0; i < groups_in_step<L>; ++i) {
      const unsigned group = (at.step * step_columns + i * least_group) / at.head.group;
      const std::uint8_t* entry = at.tile + group * static_cast<std::size_t>(at.head.entry_bytes);
      if (type_ == ScaleType::Float32) {
        load<Machine>(scales_[i], entry, at.lane);
      } else if (type_ == ScaleType::E8M0) {
        load_narrow<1>(scales_[i], entry, at.lane);
      } else {
        load_narrow<2>(scales_[i], entry, at.lane);
      }
      if (has_zero_points_) load<Machine>(zero_points_[i], entry + at.head.zero_points_at, at.lane);
    }
  }

  [[nodiscard]] PACKMUL_DEVICE GroupScale of(int row, int group) const {
    constexpr float unit = 1.0F / L.scale_divisor;
    const int zero = has_zero_points_ ? static_cast<int>(zero_points_[group][row]) : zero_of<L>;
    const float scale = scale_of(scales_[group], row);
    return {L.scale_divisor == 1 ? scale : scale * unit, zero};
  }

 private:
  static constexpr bool are_integers = L.element == Element::Integers && !L.has_table;

  /// Narrow scales stay as they lie, so that nothing waits for the load.
  template <int Size>
  PACKMUL_DEVICE static void load_narrow(Lanes<4, Rows>& words, const std::uint8_t* entry,
                                         unsigned lane) {
    Lanes<Size, Rows> narrow;
    load<Machine>(narrow, entry, lane);
    PACKMUL_UNROLLED
    for (int i = 0; i * 4 < Size * Rows; ++i) words.units[i] = narrow.units[i];
  }

  [[nodiscard]] PACKMUL_DEVICE float scale_of(const Lanes<4, Rows>& words, int row) const {
    const std::uint32_t two_bytes = words[row / 2] >> (row % 2 * 16);
    if (L.code_bits >= 6 && type_ == ScaleType::E8M0) {
      const std::uint32_t byte = words[row / 4] >> (row % 4 * 8) & 0xFFU;
      // The lowest byte is a subnormal, and the highest NaN.
      const auto scale = std::bit_cast<float>(byte << 23 | (byte % 255 == 0 ? 1U << 22 : 0));
      return are_integers ? scale * mxint8_unit : scale;
    }
    if (type_ == ScaleType::Float16) return Machine::half(two_bytes & 0xFFFFU);
    return std::bit_cast<float>(type_ == ScaleType::Float32 ? words[row] : two_bytes << 16);
  }

  ScaleType type_;
  bool has_zero_points_;
  Lanes<4, Rows> scales_[groups_in_step<L>]{};
  Lanes<1, Rows> zero_points_[groups_in_step<L>]{};
};

template <Layout L, int Rows, class Machine>
using Scales =
    std::conditional_t<L.scale == Scale::Grouped, GroupedScales<L, Rows, Machine>,
                       std::conditional_t<L.scale == Scale::Row, RowScales<L, Rows, Machine>,
                                          RecordScales<L, Rows, Machine>>>;

}  // namespace packmul::steps
