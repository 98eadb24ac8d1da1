#pragma once

// The integer GEMV for formats whose one scale serves several steps: sums run through a block.

#include "kernels/decode/base_three.hpp"
#include "kernels/integers/gemv.hpp"

namespace packmul::PACKMUL_ISA {

template <Layout L>
inline constexpr bool has_wide_groups = L.group > step_columns;

/// The dot products of some rows with quads of one tile, in int32 or else in int16.
template <int Rows, bool InInts>
class WideDots {
 public:
  PACKMUL_INLINE WideDots() {
    PACKMUL_UNROLL
    for (Words& dot : dots_) dot = {};
  }

  /// `turn` is a constant that differs between neighbouring calls.
  PACKMUL_INLINE void add(Words codes, const std::int8_t* four, int turn) {
    pin_line(codes);
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row, four += sizeof(Int8Span)) {
      Words& dot = dots_[row * chains + turn % chains];
      if constexpr (InInts) {
        dot = each<add_dot_four>(dot, codes, four);
      } else {
        dot = each<add_shorts>(dot, each<dot_byte_pairs>(codes, broadcast_word(four)));
      }
      pin_line(dot);
    }
  }

  [[nodiscard]] PACKMUL_INLINE Words total(int row) const {
    if constexpr (!InInts) return each<dot_shorts>(dots_[row], splat(0x10001U));
    Words sum = dots_[row * chains];
    PACKMUL_UNROLL
    for (int i = 1; i < chains; ++i) sum = sum + dots_[row * chains + i];
    return sum;
  }

 private:
  /// Enough independent sums to hide the latency of VNNI.
  static constexpr int chains = has_vnni ? (4 / line_parts + Rows - 1) / Rows : 1;
  Words dots_[Rows * chains];
};

template <Layout L, int Rows, class Codes>
[[gnu::noinline]] void add_wide_span(Codes codes, const OpenSpan<L>* spans, int steps,
                                     const Int8Span* x, float* sums) {
  constexpr int run_steps = rounding_for<L>().group / step_columns;
  for (int first = 0; first < steps; first += run_steps) {
#pragma GCC unroll 1
    for (int turn = 0; turn < Codes::tiles; ++turn) {
      const int tile = stream_in_turn(turn);
      const std::uint8_t* span = spans[tile].bytes;
      const auto* x_codes = reinterpret_cast<const std::int8_t*>(x);
      WideDots<Rows, has_vnni || rounding_for<L>().limit_pairs> dots;
      if constexpr (L.family == Family::BaseThree) {
        prefetch<span_bytes<L>>(span, span_bytes<L>);
        for_each_base_three_quad(
            span, [&](std::ptrdiff_t quad, int digit, const Words& digits)
                      PACKMUL_INLINE_LAMBDA { dots.add(digits, x_codes + 4 * quad, digit); });
      } else {
        const int end = L.block < L.group ? steps : first + run_steps;
#pragma GCC unroll 1
        for (int step = first; step < end; ++step) {
          const auto lines = codes.begin(span, step);
          PACKMUL_UNROLL
          for (int quad = 0; quad < step_quads; ++quad) {
            dots.add(lines.quad(quad), x_codes + step * step_columns + 4 * quad, quad);
          }
        }
      }
      const Floats scale = read_scale<L>(span, first);
      PACKMUL_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Words dot = dots.total(row) * std::uint32_t{L.level_step} +
                          broadcast_word(x[row].sums + first / run_steps);
        add_product(sums + row * task_outputs + tile * tile_rows, each<to_floats>(dot),
                    scale * x[row].scale);
      }
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
