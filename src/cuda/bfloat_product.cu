// Up to 32 rows at a time on tensor cores: weights are decoded to bfloat16 in registers, and sums
// are float32.
//
// A block takes two tiles, and its warps share their runs of four steps. A lane has one step of
// four rows. The instruction wants four lanes to hold different columns of the same rows, and does
// not mind which, so a small kernel first lays the activations out to match.

#include "cuda/view.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

constexpr int run_steps = 4;
constexpr int band_rows = 8;
constexpr int layer_bands = 4;

/// A band of activations over a run, by eight and lane. A lane has step `lane % 4` of row
/// `lane / 4`. The scratch has all bands of a run, and then the next run.
struct Piece {
  FourWords eights[4][warp_lanes];
};

struct Plan : Call {
  int runs;
  int bands;

  [[nodiscard]] PACKMUL_DEVICE Piece& piece(int band, int run) const {
    return static_cast<Piece*>(scratch)[static_cast<std::int64_t>(run) * bands + band];
  }

  [[nodiscard]] PACKMUL_DEVICE unsigned first_step_of(int run) const {
    return (weight.first_step / run_steps + run) * run_steps;
  }
};

int runs_of(const View& weight) {
  return weight.last_step / run_steps - weight.first_step / run_steps + 1;
}

struct LayOut {
  static constexpr int most_threads = 4 * warp_lanes;
  static constexpr int least_blocks = 1;

  using Arguments = Plan;
  struct Shared {};

  PACKMUL_DEVICE static void run(const Plan& plan, Shared& /*unused*/) {
    const int row = thread_index() / 16;
    const int eight = thread_index() % 16;
    wait_for_previous();
    EightFloats x{};
    if (const int source = layer_index() * band_rows + row; source < plan.x.rows)
      x = plan.inputs(source, plan.weight.column_of(plan.first_step_of(block_index())) + 8 * eight);
    FourWords pairs;
    PACKMUL_UNROLLED
    for (int i = 0; i < 4; ++i)
      pairs[i] = pair_bfloats(within_bfloat(x[2 * i]), within_bfloat(x[2 * i + 1]));
    store(&plan.piece(layer_index(), block_index()).eights[eight % 4][4 * row + eight / 4], pairs);
  }

  /// The largest finite floats would round to Inf.
  PACKMUL_DEVICE static float within_bfloat(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return (bits & 0x7FFF0000U) == 0x7F7F0000U ? std::bit_cast<float>(bits & 0xFFFF0000U) : value;
  }
};

template <std::size_t Format>
struct BfloatProduct {
  static constexpr Layout layout = layout_of<Format>;
  /// More would leave each thread too few registers.
  static constexpr int most_warps = layout.family == Family::Float32 ? 8 : 12;
  static constexpr int most_threads = most_warps * warp_lanes;
  static constexpr int least_blocks = 1;

  using Arguments = Plan;
  using Step = steps::Step<layout, 4, Machine>;
  /// For each pair of a lane's rows: two activation rows of the first, then of the second.
  using BandSums = float[2][4];

  struct Shared {
    float sums[most_warps][band_rows][2 * tile_rows + 4];
    Table<Format> table;
  };

  PACKMUL_DEVICE static void run(const Plan& plan, Shared& shared) {
    if constexpr (has_bfloat_products) multiply(plan, shared);
  }

  PACKMUL_DEVICE static void multiply(const Plan& plan, Shared& shared) {
    const View& weight = plan.weight;
    const int lane = thread_index() % warp_lanes;
    const int warps = thread_count() / warp_lanes;
    const int first_tile = 2 * block_index();
    const int first_band = layer_index() * layer_bands;
    const int bands = smaller(layer_bands, plan.bands - first_band);
    int run = warp_index();
    const auto prefetch_run = [&](int index) {
      prefetch_steps<layout, run_steps, 2>(weight, first_tile, plan.first_step_of(index));
    };
    prefetch_run(run);
    copy_table<Format>(shared.table);
    wait_for_previous();

    BandSums sums[layer_bands]{};
    for (; run < plan.runs; run += warps) {
      prefetch_run(run + warps);
      const unsigned index = plan.first_step_of(run) + lane % 4;
      const Step step({weight.tile(first_tile + lane / 16), lane / 4 % 4 * 4U,
                       weight.step<layout>(index), weight.head, shared.table.words});
      PACKMUL_UNROLLED
      for (int eight = 0; eight < 4; ++eight) {
        const Piece* pieces = &plan.piece(first_band, run);
        const auto first = load<FourWords>(&pieces->eights[eight][lane]);
        FourWords weights[4];
        decode(step, eight, weight, weight.column_of(index) + 8 * eight, weights);
        add_eight(weights, first, sums[0]);
        PACKMUL_UNROLLED
        for (int band = 1; band < layer_bands; ++band) {
          if (band < bands)
            add_eight(weights, load<FourWords>(&pieces[band].eights[eight][lane]), sums[band]);
        }
      }
    }

    PACKMUL_UNROLLED
    for (int band = 0; band < layer_bands; ++band) {
      if (band >= bands) break;
      finish_band(plan, shared, first_band + band, sums[band]);
    }
  }

  /// Eight values of each of four rows.
  PACKMUL_DEVICE static void decode(const Step& step, int eight, const View& weight, int column,
                                    FourWords (&rows)[4]) {
    PACKMUL_UNROLLED
    for (int row = 0; row < 4; ++row) {
      float values[8];
      step.decode(row, eight, values);
      PACKMUL_UNROLLED
      for (int i = 0; i < 4; ++i) rows[row][i] = pair_bfloats(values[2 * i], values[2 * i + 1]);
    }
    if (!must_mask<layout>(weight, column)) return;
    PACKMUL_UNROLLED
    for (int i = 0; i < 16; ++i) {
      const int even = column + i % 4 * 2;
      rows[i / 4][i % 4] &=
          (weight.holds(even) ? 0xFFFFU : 0) | (weight.holds(even + 1) ? ~0xFFFFU : 0);
    }
  }

  PACKMUL_DEVICE static void add_eight(const FourWords (&rows)[4], const FourWords& x,
                                       BandSums& sums) {
    PACKMUL_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const FourWords& upper = rows[i % 2 * 2];
      const FourWords& lower = rows[i % 2 * 2 + 1];
      const int word = i / 2 * 2;
      add_bfloat_product(sums[i % 2], {upper[word], lower[word], upper[word + 1], lower[word + 1]},
                         x[word], x[word + 1]);
    }
  }

  PACKMUL_DEVICE static void finish_band(const Plan& plan, Shared& shared, int band,
                                         const BandSums& sums) {
    const int lane = thread_index() % warp_lanes;
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) {
      shared.sums[thread_index() / warp_lanes][lane % 4 * 2 + i % 2][lane / 4 * 4 + i / 2] =
          sums[i / 4][i % 4];
    }
    sync_block();
    PACKMUL_ROLLED
    for (int i = thread_index(); i < band_rows * 2 * tile_rows; i += thread_count()) {
      const int row = i / (2 * tile_rows);
      const int output = i % (2 * tile_rows);
      float sum = 0;
      PACKMUL_ROLLED
      for (int warp = 0; warp < thread_count() / warp_lanes; ++warp)
        sum += shared.sums[warp][row][output];
      plan.finish(band * band_rows + row, block_index() * 2 * tile_rows + output, sum);
    }
    sync_block();
  }
};

}  // namespace

std::size_t bfloat_scratch_bytes(const View& weight, std::int64_t rows) {
  return divide_up(rows, band_rows) * runs_of(weight) * sizeof(Piece);
}

void multiply_in_bfloats(std::size_t format, const Call& call, Stream stream) {
  const Plan plan{call, runs_of(call.weight), static_cast<int>(divide_up(call.x.rows, band_rows))};
  launch<LayOut>({plan.runs, LayOut::most_threads, stream, plan.bands}, plan);
  const std::int64_t blocks = divide_up(call.weight.tile_count, 2);
  const auto layers = static_cast<int>(divide_up(plan.bands, layer_bands));
  with_format(format, [&]<std::size_t Format>() {
    if constexpr (!format_specs[Format].is_sparse) {
      using Kernel = BfloatProduct<Format>;
      const int warps = warps_for(blocks * layers, plan.runs, Kernel::most_warps, stream);
      launch<Kernel>({blocks, warps * warp_lanes, stream, layers}, plan);
    }
  });
}

}  // namespace packmul::cuda
