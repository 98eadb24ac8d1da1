#pragma once

// The product of two MX operands whose codes are small whole numbers. Each block's sum is exact in
// int32, and is scaled once.

#include "kernels/operands/words.hpp"

namespace packmul::PACKMUL_ISA {

/// Bytes with VNNI. Without it their sums would saturate, so words hold int16.
struct IntegerWords {
  static constexpr int pack = has_vnni ? 4 : 2;

  PACKMUL_INLINE static U32 add_dot(U32 sums, U32 of_lanes, U32 of_row) {
    return has_vnni ? add_dot_bytes(sums, of_lanes, of_row)
                    : add_dot_shorts(sums, of_lanes, of_row);
  }

  PACKMUL_INLINE static F32 along(const F32 (&values)[pack]) {
    if constexpr (has_vnni) {
      return as<F32>(narrow_to_bytes(round_to_int(values[0]), round_to_int(values[1]),
                                     round_to_int(values[pack - 2]),
                                     round_to_int(values[pack - 1])));
    }
    const HalfU16 halves[]{__builtin_convertvector(round_to_int(values[0]), HalfU16),
                           __builtin_convertvector(round_to_int(values[1]), HalfU16)};
    return read<F32>(halves);
  }

  PACKMUL_INLINE static F32 across(const F32 (&values)[pack]) {
    constexpr int bits = 32 / pack;
    U32 word = round_to_int(values[pack - 1]) << (32 - bits);
    PACKMUL_UNROLL
    for (int i = 0; i < pack - 1; ++i)
      word |= (round_to_int(values[i]) & ((1U << bits) - 1)) << (i * bits);
    return as<F32>(word);
  }
};

inline constexpr int block_words = step_columns / IntegerWords::pack;

struct IntegerSpan {
  float words[span_steps * block_words];
  /// What the 128 added to the other factor's bytes adds to each block's sum, negated.
  std::int32_t corrections[span_steps];
  float scales[span_steps];
};

/// Reads the E8M0 bytes of a part. The lowest gives zero, since subnormals can be slow.
class BlockScales {
 public:
  PACKMUL_INLINE explicit BlockScales(const SidePart& part) {
    const Operand& operand = part.side->operand;
    const bool down = part.side->depth_in_rows;
    output_stride_ = down ? 1 : (operand.columns + step_columns - 1) / step_columns;
    step_stride_ = down ? operand.columns : 1;
    bytes_ = static_cast<const std::uint8_t*>(operand.scales) + part.first_output * output_stride_ +
             part.first_depth / step_columns * step_stride_;
  }

  PACKMUL_INLINE float operator()(int output, int step) const {
    const std::uint32_t byte = bytes_[output * output_stride_ + step * step_stride_];
    return as<float>(byte << 23 | (byte + 1) >> 8);
  }

 private:
  const std::uint8_t* bytes_;
  std::int64_t output_stride_;
  std::int64_t step_stride_;
};

PACKMUL_INLINE int blocks_in(const SidePart& part) {
  return (part.depth + step_columns - 1) / step_columns;
}

inline void prepare_integers(const SidePart& part, void* to) {
  auto* spans = static_cast<IntegerSpan*>(to);
  fill_rows<IntegerWords>(part, static_cast<float*>(to), sizeof(IntegerSpan) / sizeof(float));
  const BlockScales scales(part);
  for (int output = 0; output < part.outputs; ++output) {
    IntegerSpan& span = spans[output];
    const auto* codes = reinterpret_cast<const std::int8_t*>(span.words);
    for (int step = 0; step < blocks_in(part); ++step) {
      std::int16_t sum = 0;
      for (int i = 0; has_vnni && i < step_columns; ++i)
        sum = static_cast<std::int16_t>(sum + codes[step * step_columns + i]);
      span.corrections[step] = -128 * sum;
      span.scales[step] = scales(output, step);
    }
  }
}

struct IntegerPanel {
  static constexpr int tiles = float_tile.tiles;
  /// With 32 registers the sums get half of them, which saves a store for each block.
  static constexpr bool holds_sums = vector_bytes == 64;
  static constexpr int most_rows = holds_sums ? float_tile.rows / 2 : float_tile.rows;

  Words words[span_steps * block_words][tiles];
  float scales[span_steps][tiles * tile_rows];

  template <int Rows>
  [[gnu::noinline]] void add_products(int steps, const IntegerSpan* spans, float* sums) const {
    constexpr int share = (Rows * sizeof(IntegerSpan) / span_steps + line_bytes - 1) & -line_bytes;
    const auto sums_of = [&](int i) PACKMUL_INLINE_LAMBDA {
      return sums + i / tiles * task_outputs + i % tiles * tile_rows;
    };
    Floats held[Rows * tiles]{};
    PACKMUL_UNROLL
    for (int i = 0; i < Rows * tiles; ++i) prefetch<line_bytes>(sums_of(i), 0);
    for (std::ptrdiff_t step = 0; step < steps; ++step) {
      prefetch<share>(spans + Rows, step * share);
      forget(sums);
      Words dots[Rows][tiles];
      PACKMUL_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const U32 start = has_vnni ? broadcast_word(spans[row].corrections + step) : U32{};
        PACKMUL_UNROLL
        for (Words& dot : dots[row]) dot = filled(start);
      }
      PACKMUL_UNROLL
      for (int i = 0; i < block_words; ++i) {
        Words weights[tiles];
        PACKMUL_UNROLL
        for (int tile = 0; tile < tiles; ++tile)
          weights[tile] = words[step * block_words + i][tile];
        PACKMUL_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const U32 word = broadcast_word(spans[row].words + step * block_words + i);
          PACKMUL_UNROLL
          for (int tile = 0; tile < tiles; ++tile) {
            dots[row][tile] = each<IntegerWords::add_dot>(dots[row][tile], weights[tile], word);
            pin_line(dots[row][tile]);
          }
        }
      }
      PACKMUL_UNROLL
      for (int i = 0; i < Rows * tiles; ++i) {
        const Floats dot = each<to_floats>(dots[i / tiles][i % tiles]) *
                           read_line<F32>(scales[step] + i % tiles * tile_rows);
        const auto scale = as<F32>(broadcast_word(spans[i / tiles].scales + step));
        if constexpr (holds_sums) {
          held[i] = each<multiply_add>(dot, scale, held[i]);
        } else {
          add_product(sums_of(i), dot, scale);
        }
      }
    }
    PACKMUL_UNROLL
    for (int i = 0; i < (holds_sums ? Rows * tiles : 0); ++i) add_line(sums_of(i), held[i]);
  }
};

inline void multiply_integers(const SidePart& part, const void* spans, int rows, float* sums,
                              bool /*use_amx*/) {
  constexpr int width = IntegerPanel::tiles * tile_rows;
  IntegerPanel panels[task_outputs / width];
  fill_lanes<IntegerWords>(part, panels);
  const BlockScales scales(part);
  const int steps = blocks_in(part);
  for (int first = 0; first < part.outputs; first += width) {
    IntegerPanel& panel = panels[first / width];
    for (int word = 0; has_vnni && word < steps * block_words; ++word) {
      for (Words& line : panel.words[word]) line = line ^ 0x80808080U;
    }
    for (int i = 0; i < width; ++i) {
      for (int step = 0; step < steps; ++step)
        panel.scales[step][i] = first + i < part.outputs ? scales(first + i, step) : 0;
    }
    for_row_groups<IntegerPanel::most_rows>(rows, [&]<int Rows>(int row) {
      panel.add_products<Rows>(steps, static_cast<const IntegerSpan*>(spans) + row,
                               sums + row * task_outputs + first);
    });
  }
}

}  // namespace packmul::PACKMUL_ISA
