#pragma once

// The two factors of a product on tensor cores. The instructions want four lanes to hold different
// columns of the same rows, and do not mind which. So each of the four decodes a step of its own,
// and the activations are laid out to match.

#include "cuda/view.hpp"

namespace packmul::cuda {

inline constexpr int run_steps = 4;
inline constexpr int band_rows = 8;

/// A band of activations over a run. A lane has step `lane % 4` of row `lane / 4`. The scratch has
/// all bands of a run, and then the next run.
union Piece {
  FourWords eights[4][warp_lanes];        // for a lane to load
  std::uint32_t pairs[4][4][warp_lanes];  // the same words, as a warpgroup's product reads them
};

enum class Order : std::uint8_t { Eights, Pairs };

struct BfloatCall : Call {
  int runs;
  int bands;

  BfloatCall(const Call& call);

  [[nodiscard]] PACKMUL_DEVICE Piece& piece(int band, int run) const {
    return static_cast<Piece*>(scratch)[static_cast<std::int64_t>(run) * bands + band];
  }

  [[nodiscard]] PACKMUL_DEVICE unsigned first_step_of(int run) const {
    return (weight.first_step / run_steps + run) * run_steps;
  }
};

inline int runs_of(const View& weight) {
  return static_cast<int>(weight.last_step / run_steps - weight.first_step / run_steps + 1);
}

/// Fills the start of the scratch with pieces.
void lay_out(const BfloatCall& call, Order order, Stream stream);

/// Eight values from `column` on, of each of the step's rows, in pairs of bfloat16.
template <Layout L, int Rows>
PACKMUL_DEVICE void decode_pairs(const steps::Step<L, Rows, RoundingMachine>& step, int eight,
                                 const View& weight, int column, FourWords (&rows)[Rows]) {
  PACKMUL_UNROLLED
  for (int row = 0; row < Rows; ++row) {
    float values[8];
    step.decode(row, eight, values);
    PACKMUL_UNROLLED
    for (int i = 0; i < 4; ++i) rows[row][i] = pair_bfloats(values[2 * i], values[2 * i + 1]);
  }
  if (!must_mask<L>(weight, column)) return;
  PACKMUL_UNROLLED
  for (int i = 0; i < 4 * Rows; ++i) {
    const int even = column + i % 4 * 2;
    rows[i / 4][i % 4] &=
        (weight.holds(even) ? 0xFFFFU : 0) | (weight.holds(even + 1) ? ~0xFFFFU : 0);
  }
}

}  // namespace packmul::cuda
