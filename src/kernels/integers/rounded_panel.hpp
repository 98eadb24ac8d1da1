#pragma once

// For many rows with VNNI: a span of weights rounded again, to 8 bits with one scale an output, so
// that the integer sums run unbroken through the span.

#include "kernels/decode/codes.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE const Int8Span* int8_span(const Task& task, std::int64_t span) {
  return static_cast<const Int8Span*>(task.activations) + span * task.rows;
}

/// The others often enter a panel exactly: mxfp4, and those that hold ternary models.
template <Layout L>
inline constexpr bool has_jitter = L.scale != Scale::PowerOfTwo&& L.group <= step_columns;

class RoundedPanel {
 public:
  /// False if rounding would lose too much, as it does on heavy-tailed weights.
  template <Layout L>
  bool fill(const Task& task, std::int64_t span) {
    // Weights beside a view would set the scales, and hide the error of those within it.
    if (span == 0 && task.columns_before > 0) return false;
    if (span == span_count(task.steps) - 1 && task.columns_after > 0) return false;
    return fill_tiles(task, span, [&](int tile) PACKMUL_INLINE_LAMBDA {
      if constexpr (L.group == span_columns) {
        copy_tile<L>(span_at<L>(task, tile, span), tile);
        return Loss{};
      } else {
        return round_tile<L>(span_at<L>(task, tile, span), tile);
      }
    });
  }

  /// The same from the exact values, in any format and view, or from what rounding leaves of them.
  template <Layout L>
  bool fill_decoded(const Task& task, std::int64_t span, bool of_the_rest) {
    Floats values[span_columns];
    return fill_tiles(task, span, [&](int tile) PACKMUL_INLINE_LAMBDA {
      for_each_column<L>(span_at<L>(task, tile, span), steps_,
                         [&](int step, int column, const Floats& weights) PACKMUL_INLINE_LAMBDA {
                           values[step * step_columns + column] = weights;
                         });
      for (int i = 0; span == 0 && i < task.columns_before; ++i) values[i] = {};
      for (int i = 1; span == span_count(task.steps) - 1 && i <= task.columns_after; ++i)
        values[steps_ * step_columns - i] = {};
      return round_values(values, tile, of_the_rest);
    });
  }

  /// Once for each `fill`.
  void multiply(const Task& task, std::int64_t span) {
    const Int8Span* x = int8_span(task, span);
    if (task.panel_noise != nullptr) task.panel_noise[span] = noise_ / 12;
#if PACKMUL_HAS_AMX
    if (task.use_amx) return multiply_on_amx(task.rows, x, task.sums);
#elif PACKMUL_HAS_SDOT
    if (task.use_i8mm) return multiply_in_pairs(task, x);
#endif
    const bool is_last = task.outputs != nullptr && span + 1 == span_count(task.steps);
    for_row_groups<rounded_tile.rows>(task.rows, [&]<int Rows>(int row) {
      for (int i = row; is_last && i < row + Rows; ++i) {
        prefetch<task_tiles * line_bytes, Cache::Second>(task.outputs,
                                                         i * task.output_stride * sizeof(float));
      }
      for (int tile = 0; tile < tiles_; tile += rounded_tile.tiles) {
        add_products<Rows>(tile, x + row, sums_at(task, row, tile));
      }
    });
  }

 private:
  /// With the guard's 1.5% for activations, this stays within 2% where nothing cancels.
  static constexpr float most_error = 0.0115F;

  struct Loss {
    Floats squares;  // of the levels
    Floats rounded;  // the share of the weights that may have changed
  };

  template <class FillTile>
  PACKMUL_INLINE bool fill_tiles(const Task& task, std::int64_t span, FillTile fill_tile) {
    steps_ = steps_in_span(task.steps, span);
    tiles_ = task.tile_count;
    place_ = static_cast<std::uint32_t>(task.first_column + span * span_columns);
    Floats noise{};
    Floats most_noise{};
    Floats energy{};
    Floats shares{};
    for (int tile = 0; tile < tiles_; ++tile) {
      const auto [squares, rounded] = fill_tile(tile);
      const Floats unit = scales_[tile] * scales_[tile];
      noise = each<multiply_add>(unit, rounded, noise);
      most_noise = most_noise + each<where_any>(rounded, unit);
      energy = each<multiply_add>(unit, squares, energy);
      shares = each<multiply_add>(each<noise_share>(scales_[tile], squares), rounded, shares);
    }
    for (int tile = tiles_; tile % rounded_tile.tiles != 0; ++tile) {
      scales_[tile] = {};
      for (auto& quad : quads_) quad[tile] = {};
    }
    // Judge the outputs both together and each for itself, so that large ones hide no small ones.
    const float allowed = most_error * most_error * 12 / static_cast<float>(steps_ * step_columns);
    // A row may meet just those weights that have changed.
    noise_ = sum_of_lanes(most_noise);
    return sum_of_lanes(noise) <= allowed * sum_of_lanes(energy) &&
           sum_of_lanes(shares) <= allowed * static_cast<float>(tiles_ * tile_rows);
  }

  PACKMUL_INLINE static F32 where_any(F32 share, F32 values) { return share > 0 ? values : F32{}; }

  PACKMUL_INLINE static F32 noise_share(F32 scale, F32 squares) {
    return scale == 0 ? F32{} : 1 / larger(squares, splat(1.0F));
  }

  /// 16 bits for each output, which differ between spans and between `turn`s below 4.
  [[nodiscard]] PACKMUL_INLINE Words random_line(int tile, int turn) const {
    const std::uint32_t first = place_ + turn * task_outputs + tile * tile_rows;
    Words bits;
    PACKMUL_UNROLL
    for (std::uint32_t part = 0; part < line_parts; ++part)
      bits.part[part] = random_bits(lane_indices() + (first + part * lanes)) >> 16;
    return bits;
  }

  /// The level of each output's amax. It is 0 to 8 below 127, which takes the errors of all levels
  /// from 16 on through a whole period.
  [[nodiscard]] PACKMUL_INLINE Floats jittered_tops(int tile) const {
    return each<to_floats>(random_line(tile, 0)) * -0x1p-13F + 127.0F;
  }

  PACKMUL_INLINE static F32 to_fixed_point(F32 amax, F32 top) {
    return amax == 0 ? F32{} : top * 256 / amax;
  }

  /// 1 where a group's levels, whose `slope` is a power of two, fall between the panel's.
  PACKMUL_INLINE static F32 falls_between(F32 slope) {
    return slope > 0 && slope < 255 ? splat(1.0F) : F32{};
  }

  /// Also 1 for an amax of zero, which has no step.
  PACKMUL_INLINE static F32 beyond_a_byte(F32 units) {
    return units > 0 && units <= 127 ? F32{} : splat(1.0F);
  }

  PACKMUL_INLINE static F32 choose(F32 flag, F32 if_set, F32 otherwise) {
    return flag > 0 ? if_set : otherwise;
  }

  /// Compares bits, so that a NaN wins.
  PACKMUL_INLINE static F32 raise_amax(F32 amax, F32 value) {
    return as<F32>(larger(as<I32>(amax), as<I32>(magnitude(value))));
  }

  /// The high bytes of `code * slope + start`, in 16 bits.
  PACKMUL_INLINE static U32 map_codes(U32 codes, U32 slope, U32 start) {
    const U16 even = (as<U16>(codes) & 0xFF) * as<U16>(slope) + as<U16>(start);
    const U16 odd = (as<U16>(codes) >> 8) * as<U16>(slope) + as<U16>(start);
    return high_bytes(as<U32>(even), as<U32>(odd));
  }

  /// 1 in each byte whose 2-bit code is not `Code`.
  template <std::uint32_t Code>
  PACKMUL_INLINE static U32 differ_from(U32 codes) {
    const U32 bits = codes ^ (Code * each_byte);
    return (bits | bits >> 1) & each_byte;
  }

  PACKMUL_INLINE static Floats value_of(int code, const Affine& group) {
    return each<multiply_add>(group.scale, splat(static_cast<float>(code)), group.offset);
  }

  /// A format with one scale a span needs no rounding.
  template <Layout L>
  [[gnu::noinline]] void copy_tile(const std::uint8_t* span, int tile) {
    scales_[tile] = read_scale<L>(span, 0);
    for (int step = 0; step < steps_; ++step) {
      prefetch_step<L, false>(span, step);
      PACKMUL_UNROLL
      for (int quad = 0; quad < step_quads; ++quad) {
        quads_[step * step_quads + quad][tile] = to_dot_bytes(
            read_codes<L>(step_at<L>(span, step), quad) + (128 - zero_code<L>)*each_byte);
      }
    }
  }

  template <Layout L>
  [[gnu::noinline]] Loss round_tile(Span<L> span, int tile) {
    // A power of two between the scales keeps all groups exact that are within 8 times the largest.
    constexpr bool may_be_exact = L.scale == Scale::PowerOfTwo;
    // Wide groups have levels up to 2, and in a ternary model one scale: an even top keeps them
    // exact.
    constexpr float fixed_top = may_be_exact ? 8 * zero_code<L> : 126;
    Floats top = has_jitter<L> ? jittered_tops(tile) : filled(splat(fixed_top));
    const int steps = steps_;
    Affine groups[span_groups<L>];
    read_affines<L>(span, steps, groups);
    Floats amax{};
    for (int group = 0; group < steps * step_groups<L>; ++group) {
      amax = each<raise_amax>(amax, value_of(0, groups[group]));
      amax = each<raise_amax>(amax, value_of(highest_code<L>, groups[group]));
    }
    Floats rounded = filled(splat(1.0F));
    if constexpr (L.scale == Scale::Float8) {
      // Small E4M3 scales are multiples of the least one, and so are their groups' values.
      const Floats units = amax * (0x1p9F * L.scale_divisor);
      rounded = each<beyond_a_byte>(units);
      top = each<choose>(rounded, top, units);
    }
    scales_[tile] = amax / top;
    const Floats factor = each<to_fixed_point>(amax, top);

    // The line is exact at the middle code, so a weight of zero stays zero.
    constexpr std::uint32_t middle = (zero_code<L> != 0) ? zero_code<L> : (highest_code<L> + 1) / 2;
    // Of four levels, zero is so common that it must not count as rounded.
    constexpr bool counts_zeros = L.code_bits == 2 && L.offset == Offset::None && !is_grouped<L>;
    Words squares{};
    Words nonzero{};  // counts in each byte
    Floats inexact{};
    // A row could add up any bias of ties. With jitter they are few, and each output rounds them
    // its own way. Without it, one half of each quad rounds them down, at random.
    Floats rounder = filled(splat(128.5F * 256));
    if constexpr (has_jitter<L>)
      rounder = rounder - each<to_floats>(random_line(tile, 1)) * 0x1p-16F;
    Words ties{};
    for (int step = 0; step < steps; ++step) {
      prefetch_step<L, false>(span, step);
      if (!has_jitter<L> && step % 2 == 0) {
        const Words bits = random_line(tile, step / 2);
        ties = bits | (bits ^ 0xFFFFU) << 16;
      }
      PACKMUL_UNROLL
      for (int part = 0; part < step_groups<L>; ++part) {
        const Affine& group = groups[step * step_groups<L> + part];
        const Words slope = each<round_to_int>(group.scale * factor);
        if constexpr (may_be_exact) inexact = inexact + each<falls_between>(group.scale * factor);
        const Words start =
            each<round_to_int>(value_of(middle, group) * factor + rounder) - slope * middle;
        const Words slopes = each<pick_bytes>(slope, 0x01000100U);
        const Words starts = each<pick_bytes>(start, 0x01000100U);
        Words group_squares{};
        PACKMUL_UNROLL
        for (int quad = part * group_quads<L>; quad < (part + 1) * group_quads<L>; ++quad) {
          const Words own = read_codes<L>(step_at<L>(span, step), quad);
          if constexpr (counts_zeros) nonzero = nonzero + each<differ_from<middle>>(own);
          const Words codes =
              each<map_codes>(own, slopes, each<subtract_shorts>(starts, ties & 0x10001U));
          ties = ties >> 1;
          quads_[step * step_quads + quad][tile] = to_dot_bytes(codes);
          const Words levels = each<byte_magnitudes>(codes ^ 0x80808080U);
          group_squares = each<add_dot_bytes>(group_squares, levels, levels);
        }
        squares = squares + group_squares;
      }
    }
    if constexpr (counts_zeros) {
      const Words count = each<add_dot_bytes>(Words{}, nonzero, filled(splat(each_byte)));
      return {each<to_floats>(squares),
              each<to_floats>(count) * (1.0F / static_cast<float>(steps * step_columns))};
    }
    return {each<to_floats>(squares),
            may_be_exact ? inexact * (1.0F / static_cast<float>(steps)) : rounded};
  }

  PACKMUL_INLINE static F32 to_levels_factor(F32 amax, F32 top) {
    return amax > 0x1p-120F ? top / amax : F32{};
  }

  [[gnu::noinline]] Loss round_values(Floats* values, int tile, bool of_the_rest) {
    // Adding this leaves a whole number, 128 above the level, in the lowest byte.
    constexpr float rounder = 0x1.8p23F + 128;
    constexpr std::uint32_t other_bytes = __builtin_bit_cast(std::uint32_t, 0x1.8p23F) * each_byte;
    const int columns = steps_ * step_columns;
    Floats amaxes[2] = {};
    for (int i = 0; i < columns; i += 2) {
      amaxes[0] = each<raise_amax>(amaxes[0], values[i]);
      amaxes[1] = each<raise_amax>(amaxes[1], values[i + 1]);
    }
    const Floats amax = each<raise_amax>(amaxes[0], amaxes[1]);
    const Floats top = jittered_tops(tile);
    Floats factor = each<to_levels_factor>(amax, top);
    scales_[tile] = amax / top;
    if (of_the_rest) {
      for (int i = 0; i < columns; ++i) {
        const Floats level = each<multiply_add>(values[i], factor, splat(rounder)) - rounder;
        values[i] = values[i] * factor - level;
      }
      factor = filled(splat(254.0F));
      scales_[tile] = scales_[tile] * (1.0F / 254);
    }
    Words squares{};
    for (int quad = 0; quad < columns / 4; ++quad) {
      Words codes = filled(splat(0U - other_bytes));
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats sum = each<multiply_add>(values[4 * quad + i], factor, splat(rounder));
        codes = codes + (each<as<U32, F32>>(sum) << (8 * i));
      }
      quads_[quad][tile] = to_dot_bytes(codes);
      const Words levels = each<byte_magnitudes>(codes ^ 0x80808080U);
      squares = each<add_dot_bytes>(squares, levels, levels);
    }
    return {each<to_floats>(squares), filled(splat(1.0F))};
  }

  template <int Rows>
  [[gnu::noinline]] void add_products(int first_tile, const Int8Span* x, float* sums) const {
    constexpr int tiles = rounded_tile.tiles;
    Words dots[Rows][tiles];
    PACKMUL_UNROLL
    for (int i = 0; i < Rows * tiles; ++i)
      dots[i / tiles][i % tiles] = filled(splat(x[i / tiles].total));

    const int quads = steps_ * step_quads;
    for (int pair = 0; pair < quads; pair += 2) {
      // Over a whole span these cover the next rows, and this group's sums.
      prefetch<line_bytes>(x + Rows, pair / 2 * std::size_t{line_bytes});
      prefetch<line_bytes>(sums, pair / 2 * std::size_t{line_bytes});
      PACKMUL_UNROLL
      for (int i = 0; i < 2; ++i) {
        Words weights[tiles];
        PACKMUL_UNROLL
        for (int tile = 0; tile < tiles; ++tile)
          weights[tile] = quads_[pair + i][first_tile + tile];
        PACKMUL_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const auto four = shared_word<U32>(x[row].codes + 4 * (pair + i));
          PACKMUL_UNROLL
          for (int tile = 0; tile < tiles; ++tile) {
            dots[row][tile] = each<add_dot_shared>(dots[row][tile], weights[tile], four);
            pin_line(dots[row][tile]);
          }
        }
      }
    }

    PACKMUL_UNROLL
    for (int i = 0; i < Rows * tiles; ++i) {
      const int row = i / tiles;
      const int tile = i % tiles;
      add_product(sums + row * task_outputs + tile * tile_rows, each<to_floats>(dots[row][tile]),
                  scales_[first_tile + tile] * x[row].scale);
    }
  }

#if PACKMUL_HAS_AMX
  /// In a short span, the activations' padding of zeros cancels the stale half of the last operand.
  [[gnu::noinline]] void multiply_on_amx(int rows, const Int8Span* x, float* sums) const {
    const auto add = [&](int row, int tile, const Words& dots) PACKMUL_INLINE_LAMBDA {
      // Each of the four tiles fetches a part of the row that the next block takes.
      prefetch<2 * line_bytes>(x + row, 32 * sizeof(Int8Span) + tile * std::size_t{line_bytes});
      add_product(sums + row * task_outputs + tile * tile_rows,
                  each<to_floats>(dots + broadcast_word(&x[row].total)),
                  scales_[tile] * x[row].scale);
    };
    MatrixUnit().multiply<false>({x, sizeof(Int8Span)}, rows, {quads_, sizeof quads_[0]}, tiles_,
                                 (steps_ + 1) / 2, add);
  }
#elif PACKMUL_HAS_SDOT
  void multiply_in_pairs(const Task& task, const Int8Span* x) {
    for (int quad = 0; quad < steps_ * step_quads; quad += 2) {
      for (int tile = 0; tile < tiles_; ++tile)
        pair_outputs(quads_[quad][tile], quads_[quad + 1][tile]);
    }
    for_row_groups<rounded_tile.rows / 2>((task.rows + 1) / 2, [&]<int Pairs>(int pair) {
      add_pair_products<Pairs>(x + 2 * pair, task.rows - 2 * pair, sums_at(task, 2 * pair, 0));
    });
  }

  template <int Pairs>
  PACKMUL_I8MM void add_pair_products(const Int8Span* x, int rows_left, float* sums) const {
    const int quads = steps_ * step_quads;
    const RowPairs<Pairs> pairs(x, sizeof(Int8Span), rows_left, quads);
    for (int tile = 0; tile < tiles_; ++tile, sums += tile_rows) {
      constexpr int share = 2 * Pairs * sizeof(Int8Span) / task_tiles;
      prefetch<share>(x + 2 * Pairs, tile * std::size_t{share});
      PACKMUL_UNROLL
      for (int row = 0; row < 2 * Pairs; ++row) prefetch<line_bytes>(sums + row * task_outputs, 0);
      PairDots<Pairs> dots;
#pragma GCC unroll 2
      for (std::ptrdiff_t eight = 0; eight < quads / 2; ++eight)
        dots.add(pairs[eight], quads_[2 * eight][tile], quads_[2 * eight + 1][tile]);
      PACKMUL_UNROLL
      for (int row = 0; row < 2 * Pairs; ++row) {
        if (row + 1 == 2 * Pairs && row == rows_left) break;
        add_product(sums + row * task_outputs, each<to_floats>(dots.of_row(row)),
                    scales_[tile] * x[row].scale);
      }
    }
  }
#endif

  Words quads_[span_steps * step_quads][task_tiles];
  Floats scales_[task_tiles];
  float noise_;          // the squares of the steps that the outputs were rounded to
  std::uint32_t place_;  // the span's first column
  int steps_;
  int tiles_;
};

}  // namespace packmul::PACKMUL_ISA
