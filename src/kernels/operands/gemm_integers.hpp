#pragma once

// The product of two MX operands whose codes are small whole numbers. Each block's sum is exact in
// int32, and is scaled once.

#include "kernels/operands/words.hpp"

namespace packmul::PACKMUL_ISA {

/// Bytes with VNNI. Without it their sums would saturate, so words hold int16.
struct IntegerWords {
  static constexpr int pack = has_vnni ? 4 : 2;

  PACKMUL_INLINE static U32 add_dot(U32 sums, U32 of_lanes,
                                    decltype(shared_word<U32>(nullptr)) of_row) {
#if PACKMUL_HAS_NEON
    return add_dot_shared(sums, of_lanes, of_row);
#else
    return has_vnni ? add_dot_bytes(sums, of_lanes, of_row)
                    : add_dot_shorts(sums, of_lanes, of_row);
#endif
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
  /// What the `byte_bias` added to the other factor's bytes adds to each block's sum, negated.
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
      span.corrections[step] = -byte_bias * sum;
      span.scales[step] = scales(output, step);
    }
  }
}

struct IntegerPanel {
  static constexpr int tiles = float_tile.tiles;
  /// On AVX-512 the sums get half of the registers, which saves a store for each block.
  static constexpr bool holds_sums = vector_bytes == 64;
  static constexpr int most_rows = rounded_tile.rows;

  Words words[span_steps * block_words][tiles];
  float scales[span_steps][tiles * tile_rows];

  PACKMUL_INLINE void read_scales(const SidePart& part, const BlockScales& stored, int first,
                                  int steps) {
    for (int i = 0; i < tiles * tile_rows; ++i) {
      for (int step = 0; step < steps; ++step)
        scales[step][i] = first + i < part.outputs ? stored(first + i, step) : 0;
    }
  }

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
        const U32 start =
            has_vnni && byte_bias != 0 ? broadcast_word(spans[row].corrections + step) : U32{};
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
          const auto word = shared_word<U32>(spans[row].words + step * block_words + i);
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

#if PACKMUL_HAS_SDOT
template <int Pairs>
PACKMUL_I8MM void add_integer_pairs(const IntegerPanel* panels, int tiles, int steps,
                                    const IntegerSpan* spans, int rows_left, float* sums) {
  const RowPairs<Pairs> pairs(spans, sizeof(IntegerSpan), rows_left, steps * step_quads);
  for (const IntegerPanel* panel = panels; panel < panels + tiles; ++panel, sums += tile_rows) {
    for (std::ptrdiff_t step = 0; step < steps; ++step) {
      forget(sums);
      PairDots<Pairs> dots;
      PACKMUL_UNROLL
      for (int i = 0; i < step_quads / 2; ++i) {
        const std::ptrdiff_t eight = step * (step_quads / 2) + i;
        dots.add(pairs[eight], panel->words[2 * eight][0], panel->words[2 * eight + 1][0]);
      }
      const Floats scales = read_line<F32>(panel->scales[step]);
      PACKMUL_UNROLL
      for (int row = 0; row < 2 * Pairs; ++row) {
        if (row + 1 == 2 * Pairs && row == rows_left) break;
        add_product(sums + row * task_outputs, each<to_floats>(dots.of_row(row)) * scales,
                    splat(spans[row].scales[step]));
      }
    }
  }
}

inline void multiply_integer_pairs(const SidePart& part, const void* spans, int rows, float* sums,
                                   bool /*use_amx*/) {
  static_assert(IntegerPanel::tiles == 1);
  IntegerPanel panels[task_tiles];
  fill_lanes<IntegerWords>(part, panels);
  const BlockScales scales(part);
  const int steps = blocks_in(part);
  const int tiles = (part.outputs + tile_rows - 1) / tile_rows;
  for (int tile = 0; tile < tiles; ++tile) {
    IntegerPanel& panel = panels[tile];
    for (int quad = 0; quad < steps * step_quads; quad += 2)
      pair_outputs(panel.words[quad][0], panel.words[quad + 1][0]);
    panel.read_scales(part, scales, tile * tile_rows, steps);
  }
  for_row_groups<IntegerPanel::most_rows / 2>((rows + 1) / 2, [&]<int Pairs>(int pair) {
    add_integer_pairs<Pairs>(panels, tiles, steps,
                             static_cast<const IntegerSpan*>(spans) + 2 * pair, rows - 2 * pair,
                             sums + 2 * pair * task_outputs);
  });
}
#endif

inline void multiply_integers(const SidePart& part, const void* spans, int rows, float* sums,
                              bool /*use_amx*/) {
  constexpr int width = IntegerPanel::tiles * tile_rows;
  IntegerPanel panels[task_outputs / width];
  fill_lanes<IntegerWords>(part, panels);
  const BlockScales scales(part);
  const int steps = blocks_in(part);
  for (int first = 0; first < part.outputs; first += width) {
    IntegerPanel& panel = panels[first / width];
    for (int word = 0; has_vnni && byte_bias != 0 && word < steps * block_words; ++word) {
      for (Words& line : panel.words[word]) line = line ^ 0x80808080U;
    }
    panel.read_scales(part, scales, first, steps);
    for_row_groups<IntegerPanel::most_rows>(rows, [&]<int Rows>(int row) {
      panel.add_products<Rows>(steps, static_cast<const IntegerSpan*>(spans) + row,
                               sums + row * task_outputs + first);
    });
  }
}

}  // namespace packmul::PACKMUL_ISA
