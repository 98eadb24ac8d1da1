// Up to 32 rows at a time on tensor cores: weights are decoded to bfloat16 in registers, and sums
// are float32.
//
// A block takes two tiles, and its warps share their runs. A lane has one step of four rows.

#include "cuda/bfloat_factors.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

constexpr int layer_bands = 4;

/// Where the lanes find their eights, in bytes from `inputs`: in pieces, or in x itself.
struct Plan : BfloatCall {
  const void* inputs;
  int last_row;
  int row_stride;
  int step_stride;
  int eight_stride;
  int band_stride;
  int run_stride;
};

/// Two bands are few enough rows to read as they lie, which saves a launch.
bool can_read_in_place(const Call& call) {
  const ConstMatrix& x = call.x;
  constexpr int run_columns = run_steps * step_columns;
  return x.rows <= 2 * band_rows && call.divisors == nullptr && x.column_stride == 1 &&
         call.weight.first_column % run_columns == 0 && x.columns % run_columns == 0 &&
         x.row_stride % 8 == 0 && x.row_stride >= 0 && x.row_stride <= INT32_MAX / 64 &&
         reinterpret_cast<std::uintptr_t>(x.data) % 16 == 0;
}

template <std::size_t Format>
struct BfloatProduct {
  static constexpr Layout layout = layout_of<Format>;
  /// More would leave each thread too few registers.
  static constexpr int most_warps = layout.family == Family::Float32 ? 8 : 12;
  static constexpr int most_threads = most_warps * warp_lanes;
  static constexpr int least_blocks = 1;

  using Arguments = Plan;
  using Step = steps::Step<layout, 4, RoundingMachine>;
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

    const std::uint8_t* inputs[layer_bands];
    PACKMUL_UNROLLED
    for (int band = 0; band < layer_bands; ++band) {
      const int row = smaller(lane / 4, plan.last_row - (first_band + band) * band_rows);
      inputs[band] = static_cast<const std::uint8_t*>(plan.inputs) + lane % 4 * plan.step_stride +
                     (first_band + band) * plan.band_stride + row * plan.row_stride;
    }

    BandSums sums[layer_bands]{};
    for (; run < plan.runs; run += warps) {
      prefetch_run(run + warps);
      const unsigned index = plan.first_step_of(run) + lane % 4;
      const Step step({weight.tile(first_tile + lane / 16), lane / 4 % 4 * 4U,
                       weight.step<layout>(index), weight.head, shared.table.words});
      PACKMUL_UNROLLED
      for (int eight = 0; eight < 4; ++eight) {
        const std::int64_t at = std::int64_t{run} * plan.run_stride + eight * plan.eight_stride;
        const auto first = load<FourWords>(inputs[0] + at);
        FourWords weights[4];
        decode_pairs<layout>(step, eight, weight, weight.column_of(index) + 8 * eight, weights);
        add_eight(weights, first, sums[0]);
        PACKMUL_UNROLLED
        for (int band = 1; band < layer_bands; ++band) {
          if (band < bands) add_eight(weights, load<FourWords>(inputs[band] + at), sums[band]);
        }
      }
    }

    PACKMUL_UNROLLED
    for (int band = 0; band < layer_bands; ++band) {
      if (band >= bands) break;
      finish_band(plan, shared, first_band + band, sums[band]);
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

Plan plan_for(const BfloatCall& call, Stream stream) {
  const auto last_row = static_cast<int>(call.x.rows - 1);
  constexpr int eight = sizeof(FourWords);
  if (can_read_in_place(call)) {
    const auto row = static_cast<int>(call.x.row_stride * size_of(DType::BFloat16));
    return {call, call.x.data, last_row, row, 4 * eight, eight, band_rows * row, 16 * eight};
  }
  lay_out(call, Order::Eights, stream);
  constexpr int piece = sizeof(Piece);
  return {call, call.scratch, last_row, 4 * eight, eight, piece / 4, piece, call.bands * piece};
}

}  // namespace

void multiply_in_bfloats(std::size_t format, const Call& call, Stream stream) {
  const Plan plan = plan_for(call, stream);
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
