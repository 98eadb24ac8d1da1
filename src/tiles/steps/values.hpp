#pragma once

// The reference decoder of every dense layout. Making a `Step` loads it, and
// `decode(row, eight, values)` then gives a quarter of a row in float32.

#include "tiles/steps/codes.hpp"

namespace packmul::steps {

template <Layout L, int Rows, class Machine>
class LevelValues {
 public:
  PACKMUL_DEVICE explicit LevelValues(const Place& at)
      : step_(at), table_(reinterpret_cast<const std::uint8_t*>(at.table)) {}

  PACKMUL_DEVICE void decode(int row, int eight, float* values) const {
    const Eight codes = step_.codes(row, eight);
    const GroupScale group = step_.scale(row, eight * groups_in_step<L> / 4);
    if constexpr (has_float_table<L>) {
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i) {
        // The offset of an entry, which saves a multiplication for each.
        const std::uint32_t at = Machine::byte_of(codes.quads[i / 4] * sizeof(float), i % 4);
        const std::uint32_t level = *reinterpret_cast<const std::uint32_t*>(table_ + at);
        values[i] = std::bit_cast<float>(level) * group.scale;
      }
    } else if constexpr (has_small_codes && requires { &Machine::small_values; }) {
      Machine::small_values(codes, group, values);
    } else {
      Machine::levels(codes, group.zero, values);
      // With an offset the product is exact, so it does not matter whether it is fused.
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i) {
        values[i] = L.offset == Offset::None
                        ? values[i] * group.scale
                        : Machine::multiply_add(values[i], group.scale, group.offset);
      }
    }
  }

 private:
  /// Codes below 128, with scales that leave float32 bits and range to spare.
  static constexpr bool has_small_codes = L.scale == Scale::Half && L.code_bits < 8 && !L.has_table;

  LevelStep<L, Rows, Machine> step_;
  const std::uint8_t* table_;
};

/// A row's bytes of the step lie 16 apart, so a word here holds one byte of each row.
template <Layout L, int Rows, class Machine>
class SmallFloatValues {
 public:
  PACKMUL_DEVICE explicit SmallFloatValues(const Place& at) : scales_(at) {
    const std::uint8_t* columns = record_at<L>(scales_.records(at), at.step);
    PACKMUL_UNROLLED
    for (int i = 0; i < 4 * L.code_bits; ++i)
      load<Machine>(bytes_[i], columns + i * tile_rows, at.lane);
  }

  PACKMUL_DEVICE void decode(int row, int eight, float* values) const {
    const float scale = scales_.of(row, eight * groups_in_step<L> / 4).scale;
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t codes = join_pieces<L.code_bits, step_quads>(
          2 * eight + i / 4, [&](int line) { return bytes_[4 * line + i % 4].units[0]; });
      values[i] = Machine::template small_float<small_float_of(L)>(codes, row) * scale;
    }
  }

 private:
  GroupedScales<L, Rows, Machine> scales_;
  Lanes<1, Rows> bytes_[4 * L.code_bits];
};

/// tiles/float_rows.hpp describes the lines. They are too many to hold, so it loads as it goes.
template <Layout L, int Rows, class Machine>
class FloatValues {
 public:
  PACKMUL_DEVICE explicit FloatValues(const Place& at)
      : lines_(record_at<L>(at.tile, at.step)), lane_(at.lane) {}

  PACKMUL_DEVICE void decode(int row, int eight, float* values) const {
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const int column = 8 * eight + i;
      Lanes<L.family == Family::Float16 ? 2 : 4, Rows> numbers;
      if constexpr (L.family == Family::Float32) {
        load<Machine>(numbers, lines_ + column * line_bytes, lane_);
        values[i] = std::bit_cast<float>(numbers[row]);
      } else if constexpr (L.family == Family::Float16) {
        load<Machine>(numbers, lines_ + column * half_line_bytes, lane_);
        values[i] = Machine::half(numbers[row]);
      } else {
        load<Machine>(numbers, lines_ + column / 2 * line_bytes, lane_);
        values[i] = std::bit_cast<float>(i % 2 == 0 ? numbers[row] << 16 : numbers[row] & ~0xFFFFU);
      }
    }
  }

 private:
  const std::uint8_t* lines_;
  unsigned lane_;
};

template <Layout L, int Rows, class Machine>
using Step =
    std::conditional_t<holds_floats(L), FloatValues<L, Rows, Machine>,
                       std::conditional_t<holds_small_floats(L), SmallFloatValues<L, Rows, Machine>,
                                          LevelValues<L, Rows, Machine>>>;

}  // namespace packmul::steps
