#pragma once

// Decoders of the families whose values are whole levels times scales. Making one loads its step.
// `codes(row, eight)` then gives a quarter of a row, and `scale(row, group)` what they stand for.

#include "tiles/steps/scales.hpp"
#include "tiles/steps/tables.hpp"

namespace packmul::steps {

template <Layout L, int Rows, class Machine>
class CodeStep {
 public:
  PACKMUL_DEVICE explicit CodeStep(const Place& at) : scales_(at) {
    constexpr RecordGeometry place = geometry<L>;
    const std::uint8_t* lines = record_at<L>(scales_.records(at), at.step) + place.steps_at +
                                step_in_record<L>(at.step) * place.step_bytes;
    PACKMUL_UNROLLED
    for (int i = 0; i < L.code_bits; ++i) load<Machine>(lines_[i], lines + i * line_bytes, at.lane);
  }

  [[nodiscard]] PACKMUL_DEVICE Eight codes(int row, int eight) const {
    if constexpr (L.has_table) {
      return Machine::template look_up<nibble_table(L)>(lines_[eight][row]);
    } else {
      const auto word_of = [&](int line) { return lines_[line][row]; };
      return {{join_pieces<L.code_bits, step_quads>(2 * eight, word_of) * L.level_step,
               join_pieces<L.code_bits, step_quads>(2 * eight + 1, word_of) * L.level_step}};
    }
  }

  [[nodiscard]] PACKMUL_DEVICE GroupScale scale(int row, int group) const {
    return scales_.of(row, group);
  }

 private:
  Scales<L, Rows, Machine> scales_;
  Lanes<4, Rows> lines_[L.code_bits];
};

/// formats/base_three.hpp has the arithmetic.
template <Layout L, int Rows, class Machine>
class BaseThreeStep {
 public:
  PACKMUL_DEVICE explicit BaseThreeStep(const Place& at) : scales_(at) {
    const std::uint8_t* lines = record_at<L>(at.tile, at.step) + half_line_bytes;
    PACKMUL_UNROLLED
    for (int i = 0; i < step_quads; ++i) {
      const unsigned code = step_in_record<L>(at.step) * step_columns + 4 * i;
      const Digit digit = later_digit<2>(code, later_digit<1>(code, later_digit<0>(code, {})));
      load<Machine>(lines_[i], lines + digit.byte * tile_rows, at.lane);
      powers_[i] = powers_of_three >> (8 * digit.place) & 0xFFU;
    }
  }

  [[nodiscard]] PACKMUL_DEVICE Eight codes(int row, int eight) const {
    return {{quad(row, 2 * eight), quad(row, 2 * eight + 1)}};
  }

  [[nodiscard]] PACKMUL_DEVICE GroupScale scale(int row, int group) const {
    return scales_.of(row, group);
  }

 private:
  static constexpr std::uint64_t powers_of_three = 0x511B090301;  // a byte each
  static constexpr std::uint32_t low_bytes = 0x00FF00FF;

  struct Digit {
    unsigned byte;
    unsigned place;
  };

  template <int Run>
  PACKMUL_DEVICE static Digit later_digit(unsigned code, Digit earlier) {
    constexpr DigitRun run = digit_runs[Run];
    const unsigned within = code - run.first_code;
    constexpr unsigned codes = run.bytes * run.digits;
    if (within >= codes) return earlier;
    return {run.first_byte + within % run.bytes, within / run.bytes};
  }

  [[nodiscard]] PACKMUL_DEVICE std::uint32_t quad(int row, int index) const {
    const std::uint32_t word = lines_[index][row];
    const std::uint32_t even = ((word & low_bytes) * powers_[index] & low_bytes) * 3;
    const std::uint32_t odd = ((word >> 8 & low_bytes) * powers_[index] & low_bytes) * 3;
    return (even >> 8 & low_bytes) | (odd & ~low_bytes);
  }

  RecordScales<L, Rows, Machine> scales_;
  Lanes<4, Rows> lines_[step_quads];
  std::uint32_t powers_[step_quads];
};

/// tiles/geometry.hpp describes the record.
template <Layout L, int Rows, class Machine>
class CodebookStep {
 public:
  PACKMUL_DEVICE explicit CodebookStep(const Place& at)
      : table_(at.table), step_(step_in_record<L>(at.step)) {
    constexpr RecordGeometry place = geometry<L>;
    const std::uint8_t* record = record_at<L>(at.tile, at.step);
    const std::uint8_t* lines = record + place.steps_at + step_ * place.step_bytes;
    load<Machine>(scales_, record, at.lane);
    PACKMUL_UNROLLED
    for (int i = 0; i < quads; ++i) {
      load<Machine>(low_[i], lines + i * line_bytes, at.lane);
      if constexpr (high_bits > 0)
        high_[i].open(record + place.high_indices_at, at.lane, step_ * quads + i);
    }
    if constexpr (has_flag_lines(L)) load<Machine>(flags_, lines + quads * line_bytes, at.lane);
    if constexpr (flags == Flags::EachEight)
      load<Machine>(flags_, record + place.flags_at, at.lane);
    if constexpr (stored_subs > 0)
      subs_.open(record + place.subs_at, at.lane, step_ * stored_subs / 4);
  }

  [[nodiscard]] PACKMUL_DEVICE Eight codes(int row, int eight) const {
    std::uint32_t nibbles = entry(row, eight * quads);
    if constexpr (quads == 2) nibbles |= entry(row, 2 * eight + 1) << 4;
    return Machine::template look_up<nibble_table(L)>(nibbles | flags_of(row, eight)
                                                                    << flag_bit(L));
  }

  [[nodiscard]] PACKMUL_DEVICE GroupScale scale(int row, int group) const {
    constexpr float unit = 1.0F / L.scale_divisor;
    const std::uint32_t sub = sub_of(row, group) & ((1U << L.sub_bits) - 1);
    return {Machine::half(scales_[row]) * unit * Machine::level(2 * sub + 1, 0, 0), table_zero};
  }

 private:
  static constexpr Flags flags = L.codebook.flags;
  static constexpr int quads = index_quads(L);
  static constexpr int high_bits = L.codebook.index_bits - 8;
  static constexpr int hidden_subs = flags == Flags::SevenOfEight ? 1 : 0;
  static constexpr int stored_subs = groups_in_step<L> - hidden_subs;
  static constexpr std::uint32_t each_nibble = 0x11111111;

  [[nodiscard]] PACKMUL_DEVICE std::uint32_t entry(int row, int which) const {
    std::uint32_t index = Machine::byte_of(low_[which / 4][row], which % 4);
    if constexpr (high_bits > 0) index |= Machine::byte_of(high_[which / 4][row], which % 4) << 8;
    return table_[index];
  }

  [[nodiscard]] PACKMUL_DEVICE std::uint32_t hidden_sub(int row) const {
    std::uint32_t folded = flags_[row] ^ flags_[row] >> 16;
    folded ^= folded >> 8;
    return (folded ^ folded >> 4) & 15;
  }

  [[nodiscard]] PACKMUL_DEVICE std::uint32_t sub_of(int row, int group) const {
    if constexpr (stored_subs > 0) {
      if (group >= hidden_subs)
        return Machine::byte_of(subs_[row], step_ * stored_subs % 4 + group - hidden_subs);
    }
    return hidden_sub(row);
  }

  /// In the lowest bit of each nibble.
  [[nodiscard]] PACKMUL_DEVICE std::uint32_t flags_of(int row, int eight) const {
    if constexpr (flags == Flags::EachGroup) {
      return (sub_of(row, 0) >> 3) * each_nibble;
    } else if constexpr (flags == Flags::EachEight) {
      return (flags_[row] >> step_ >> (8 * eight) & 1) * each_nibble;
    } else {
      return (flags_[row] ^ (hidden_subs > 0 ? hidden_sub(row) : 0)) >> eight & each_nibble;
    }
  }

  const std::uint32_t* table_;
  unsigned step_;
  Lanes<2, Rows> scales_;
  Lanes<4, Rows> low_[quads];
  Lanes<4, Rows> flags_{};
  std::conditional_t<(high_bits > 0), ChosenQuad<Machine, Rows, high_bits, 8 * quads>, Absent>
      high_[quads];
  std::conditional_t<(stored_subs > 0), ChosenQuad<Machine, Rows, 4, geometry<L>.sub_quads>, Absent>
      subs_;
};

template <Layout L, int Rows, class Machine>
using LevelStep = std::conditional_t<
    L.family == Family::Codebook, CodebookStep<L, Rows, Machine>,
    std::conditional_t<L.family == Family::BaseThree, BaseThreeStep<L, Rows, Machine>,
                       CodeStep<L, Rows, Machine>>>;

}  // namespace packmul::steps
