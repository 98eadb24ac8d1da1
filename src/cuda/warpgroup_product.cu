// Many rows on Hopper's tensor cores. Weights are decoded to bfloat16 in registers, which is where
// a warpgroup's product takes one factor from, while the products before them still run.
//
// A block takes up to 16 tiles, a warp each, times up to 128 rows. A lane has one step of two rows.
// Activations pass through a ring of stages in shared memory. Where that makes too few blocks, they
// also split the columns, and another kernel adds their sums in a fixed order.

#include "cuda/bfloat_factors.hpp"
#include "cuda/warpgroup.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

constexpr int most_warps = 16;
constexpr int most_bands = 16;
constexpr int most_splits = 16;

/// Decoding these takes registers that the sums of all bands would need.
constexpr int most_bands_of(const Layout& layout) {
  const bool is_e4m3 = layout.element == Element::E4M3 && layout.code_bits == 8;
  return is_e4m3 || layout.family == Family::BaseThree ? most_bands / 2 : most_bands;
}

/// How a product is shared out.
struct Shares {
  int bands;  // of a block
  int warps;
  int splits;
};

struct Plan : BfloatCall {
  int splits;
  /// The sums of each split, one below the other, for all rows of the tiles.
  Matrix parts;

  /// Eight sums of a row, from `tile_row` on.
  PACKMUL_DEVICE void finish_eight(int row, int tile_row, EightFloats sums) const {
    const int output = tile_row - weight.first_row;
    EightFloats added{};
    if (bias.data != nullptr)
      added = read_eight({bias.data, 1, bias.size, bias.type, 0, bias.stride}, 0, output);
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) sums[i] = sums[i] * weight.scale + added[i];
    write_eight(y, row, output, sums);
  }

  [[nodiscard]] PACKMUL_DEVICE float* part_at(int split, int row, int tile_row) const {
    return static_cast<float*>(parts.data) + (split * y.rows + row) * parts.row_stride + tile_row;
  }
};

template <std::size_t Format, int Bands>
struct WarpgroupProduct {
  static constexpr Layout layout = layout_of<Format>;
  static constexpr int most_threads = most_warps * warp_lanes;
  static constexpr int least_blocks = 1;
  static constexpr int stages = 6;

  using Arguments = Plan;
  using Step = steps::Step<layout, 2, RoundingMachine>;

  struct Shared {
    union alignas(core_matrix_bytes) {
      Piece pieces[stages][Bands];
      /// The padding moves each pair of rows to other banks.
      float sums[Bands * band_rows][most_warps * tile_rows + 8];
    };
    Barrier filled[stages];
    Barrier emptied[stages];
    Table<Format> table;
  };

  /// What one block does.
  struct Task {
    int first_tile;
    int first_band;
    int first_run;
    int runs;
  };

  PACKMUL_DEVICE static void run(const Plan& plan, Shared& shared) {
    if constexpr (has_warpgroups) {
      const int row_groups = (plan.bands + Bands - 1) / Bands;
      const int first_run = layer_index() * plan.runs / plan.splits;
      const Task task{block_index() / row_groups * (thread_count() / warp_lanes),
                      block_index() % row_groups * Bands, first_run,
                      (layer_index() + 1) * plan.runs / plan.splits - first_run};
      float sums[Bands][4]{};
      multiply(plan, task, shared, sums);
      finish(plan, task, shared, sums);
    }
  }

  PACKMUL_DEVICE static void multiply(const Plan& plan, const Task& task, Shared& shared,
                                      float (&sums)[Bands][4]) {
    // The stage that is filled was last read two runs ago, so its copy seldom has to wait.
    constexpr int runs_copied_ahead = stages - 2;
    constexpr int runs_prefetched = 8;
    const View& weight = plan.weight;
    const int lane = thread_index() % warp_lanes;
    const int warp = warp_index();
    const std::uint8_t* tile = weight.tile(task.first_tile + warp);
    const auto prefetch_run = [&](int run) {
      if (run < task.runs) {
        prefetch_steps<layout, run_steps, 1>(weight, task.first_tile + warp,
                                             plan.first_step_of(task.first_run + run));
      }
    };
    const auto step_of = [&](int run) {
      return plan.first_step_of(task.first_run + smaller(run, task.runs - 1)) + lane % 4;
    };
    const auto load_step = [&](int run) {
      return Step({tile, lane / 4 * 2U, weight.step<layout>(step_of(run)), weight.head,
                   shared.table.words});
    };
    const auto copy_run = [&](int run) {
      if (warp != 0 || run >= task.runs) return;
      if (run >= stages) shared.emptied[run % stages].wait(run / stages - 1);
      if (lane != 0) return;
      shared.filled[run % stages].arrive_with_copy(
          shared.pieces[run % stages], &plan.piece(task.first_band, task.first_run + run),
          smaller(Bands, plan.bands - task.first_band) * sizeof(Piece));
    };

    PACKMUL_ROLLED
    for (int run = 0; run < runs_prefetched; ++run) prefetch_run(run);
    if (thread_index() < stages) {
      shared.filled[thread_index()].open(1);
      shared.emptied[thread_index()].open(thread_count() / warp_lanes);
    }
    copy_table<Format>(shared.table);
    sync_block();
    wait_for_previous();
    PACKMUL_ROLLED
    for (int run = 0; run < runs_copied_ahead; ++run) copy_run(run);

    Step step = load_step(0);
    pin(sums);
    PACKMUL_ROLLED
    for (int run = 0; run < task.runs; ++run) {
      prefetch_run(run + runs_prefetched);
      copy_run(run + runs_copied_ahead);
      PACKMUL_UNROLLED
      for (int eight = 0; eight < 4; ++eight) {
        FourWords rows[2];
        decode_pairs<layout>(step, eight, weight, weight.column_of(step_of(run)) + 8 * eight, rows);
        if (eight == 3) step = load_step(run + 1);
        if (eight == 0) shared.filled[run % stages].wait(run / stages);
        begin_products();
        PACKMUL_UNROLLED
        for (int pair = 0; pair < 4; pair += 2) {
          start_bfloat_products<sizeof(Piece)>(
              sums, {rows[0][pair], rows[1][pair], rows[0][pair + 1], rows[1][pair + 1]},
              shared.pieces[run % stages]->pairs[eight][pair]);
        }
        end_products<1>();
        if (eight == 0 && run > 0 && lane == 0) shared.emptied[(run - 1) % stages].arrive();
      }
    }
    begin_products();  // which even an empty group needs
    end_products<0>();
    pin(sums);
  }

  /// By way of shared memory, so that a warp writes along a row.
  PACKMUL_DEVICE static void finish(const Plan& plan, const Task& task, Shared& shared,
                                    const float (&sums)[Bands][4]) {
    const int lane = thread_index() % warp_lanes;
    const int warp = thread_index() / warp_lanes;
    const int warps = thread_count() / warp_lanes;
    sync_block();
    PACKMUL_UNROLLED
    for (int i = 0; i < 2 * Bands; ++i) {
      store(&shared.sums[i / 2 * band_rows + lane % 4 * 2 + i % 2][warp * tile_rows + lane / 4 * 2],
            Several<float, 2>{{sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]}});
    }
    sync_block();

    const int first_row = task.first_band * band_rows;
    const int rows = smaller(Bands * band_rows, static_cast<int>(plan.y.rows) - first_row);
    const int tile_row = task.first_tile * tile_rows + 8 * lane;
    if (8 * lane >= warps * tile_rows || tile_row >= plan.weight.tile_count * tile_rows) return;
    PACKMUL_ROLLED
    for (int row = warp; row < rows; row += warps) {
      const auto eight = load<EightFloats>(&shared.sums[row][8 * lane]);
      if (plan.splits > 1) {
        store(plan.part_at(layer_index(), first_row + row, tile_row), eight);
      } else {
        plan.finish_eight(first_row + row, tile_row, eight);
      }
    }
  }
};

/// Each layer of the grid takes a row, and a thread eight of its outputs.
struct AddParts {
  static constexpr int most_threads = 2 * warp_lanes;
  static constexpr int least_blocks = 1;

  using Arguments = Plan;
  struct Shared {};

  PACKMUL_DEVICE static void run(const Plan& plan, Shared& /*unused*/) {
    constexpr int at_once = 8;
    const int tile_row = 8 * (block_index() * most_threads + thread_index());
    let_next_start();
    wait_for_previous();
    if (tile_row >= plan.parts.columns) return;
    EightFloats sums{};
    for (int first = 0; first < plan.splits; first += at_once) {
      EightFloats parts[at_once]{};
      PACKMUL_UNROLLED
      for (int i = 0; i < at_once; ++i) {
        if (first + i < plan.splits)
          parts[i] = load<EightFloats>(plan.part_at(first + i, layer_index(), tile_row));
      }
      PACKMUL_UNROLLED
      for (int i = 0; i < 8 * at_once; ++i) sums[i % 8] += parts[i / 8][i % 8];
    }
    plan.finish_eight(layer_index(), tile_row, sums);
  }
};

std::int64_t blocks_of(const View& weight, std::int64_t rows, const Shares& shares) {
  return divide_up(weight.tile_count, shares.warps) * divide_up(rows, shares.bands * band_rows);
}

/// In microseconds, fitted to timings of q4_k on an H100. Only the order of these matters.
double expected_time(const View& weight, std::int64_t rows, const Shares& shares, int device) {
  const std::int64_t blocks =
      divide_up(blocks_of(weight, rows, shares) * shares.splits, card_of(device).multiprocessors);
  // Registers and shared memory limit the blocks that a multiprocessor runs at once.
  const int resident = std::min(most_warps / shares.warps, most_bands / shares.bands);
  const auto runs = static_cast<double>(divide_up(runs_of(weight), shares.splits));
  const double waiting = runs * (0.37 + 0.018 * shares.bands) + 0.15;
  const double working =
      shares.warps * (runs * (0.053 + 0.0029 * shares.bands) + 0.011 * shares.bands);
  const double parts = static_cast<double>(shares.splits * rows * weight.rows) * 1e-6;
  return static_cast<double>(divide_up(blocks, resident)) * waiting +
         static_cast<double>(blocks) * working + (shares.splits > 1 ? 0.35 + 3.2 * parts : 0);
}

Shares shares_for(std::size_t format, const View& weight, std::int64_t rows, int device) {
  Shares best{};
  double least = INFINITY;
  for (int bands = 4; bands <= most_bands_of(format_specs[format].layout); bands *= 2) {
    for (int warps = most_warps; warps > 0; warps -= warpgroup_warps) {
      for (Shares shares{bands, warps, 1}; shares.splits <= std::min(most_splits, runs_of(weight));
           shares.splits += divide_up(shares.splits, 3)) {
        if (const double time = expected_time(weight, rows, shares, device); time < least)
          least = time, best = shares;
      }
    }
  }
  return best;
}

}  // namespace

std::size_t warpgroup_scratch_bytes(std::size_t format, const View& weight, std::int64_t rows,
                                    int device) {
  const std::int64_t splits = shares_for(format, weight, rows, device).splits;
  const std::int64_t parts = splits > 1 ? splits * rows * weight.tile_count * tile_rows : 0;
  return piece_bytes(weight, rows) + parts * sizeof(float);
}

void multiply_in_warpgroups(std::size_t format, const Call& call, Stream stream) {
  const std::int64_t rows = call.x.rows;
  const Shares shares = shares_for(format, call.weight, rows, stream.device);
  void* parts = static_cast<std::uint8_t*>(call.scratch) + piece_bytes(call.weight, rows);
  const Plan plan{
      call, shares.splits, {parts, shares.splits * rows, call.weight.tile_count * tile_rows}};
  const Launch shape{blocks_of(call.weight, rows, shares), shares.warps * warp_lanes, stream,
                     shares.splits};
  lay_out(plan, Order::Pairs, stream);
  with_format(format, [&]<std::size_t Format>() {
    if constexpr (!format_specs[Format].is_sparse) {
      if (shares.bands == 4) launch<WarpgroupProduct<Format, 4>>(shape, plan);
      if (shares.bands == 8) launch<WarpgroupProduct<Format, 8>>(shape, plan);
      if constexpr (most_bands_of(layout_of<Format>) == 16) {
        if (shares.bands == 16) launch<WarpgroupProduct<Format, 16>>(shape, plan);
      }
    }
  });
  if (shares.splits == 1) return;
  launch<AddParts>({divide_up(plan.parts.columns, 8 * AddParts::most_threads),
                    AddParts::most_threads, stream, static_cast<int>(rows)},
                   plan);
}

}  // namespace packmul::cuda
