// Up to four rows times the exact values, in float32.
//
// A block takes a tile, and its warps share the spans. A lane has one step of four rows.

#include "cuda/view.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

constexpr int most_warps = 8;
constexpr int layer_rows = 4;

template <std::size_t Format>
struct FloatProduct {
  static constexpr Layout layout = layout_of<Format>;
  static constexpr int most_threads = most_warps * warp_lanes;
  static constexpr int least_blocks = 2;

  using Arguments = Call;

  /// The padding moves each step to other banks.
  using Span = float[span_steps][step_columns + 4];

  struct Shared {
    alignas(16) Span inputs[most_warps][layer_rows];
    float sums[most_warps][layer_rows][tile_rows];
    Table<Format> table;
  };

  PACKMUL_DEVICE static void run(const Call& call, Shared& shared) {
    const View& weight = call.weight;
    const int lane = thread_index() % warp_lanes;
    const int warp = warp_index();
    const int warps = thread_count() / warp_lanes;
    const int first_row = layer_index() * layer_rows;
    const int rows = smaller(layer_rows, static_cast<int>(call.x.rows) - first_row);
    unsigned first = (weight.first_step / span_steps + warp) * span_steps;
    prefetch_steps<layout, span_steps, 1>(weight, block_index(), first);
    copy_table<Format>(shared.table);
    wait_for_previous();

    float sums[layer_rows][4]{};
    Span(&inputs)[layer_rows] = shared.inputs[warp];
    for (; first <= weight.last_step; first += warps * span_steps) {
      prefetch_steps<layout, span_steps, 1>(weight, block_index(), first + warps * span_steps);
      const steps::Step<layout, 4, Machine> step({weight.tile(block_index()), lane % 4 * 4U,
                                                  weight.step<layout>(first + lane / 4),
                                                  weight.head, shared.table.words});
      sync_warp();
      PACKMUL_ROLLED
      for (int row = 0; row < rows; ++row) {
        store(&inputs[row][lane / 4][lane % 4 * 8],
              call.inputs(first_row + row, weight.column_of(first) + 8 * lane));
      }
      sync_warp();
      PACKMUL_UNROLLED
      for (int eight = 0; eight < 4; ++eight) {
        float values[4][8];
        PACKMUL_UNROLLED
        for (int row = 0; row < 4; ++row) step.decode(row, eight, values[row]);
        if (const int column = weight.column_of(first + lane / 4) + 8 * eight;
            must_mask<layout>(weight, column)) {
          PACKMUL_UNROLLED
          for (int i = 0; i < 32; ++i)
            values[i / 8][i % 8] = weight.holds(column + i % 8) ? values[i / 8][i % 8] : 0;
        }
        PACKMUL_UNROLLED
        for (int row = 0; row < layer_rows; ++row) {
          if (row > 0 && row >= rows) break;
          const auto x = load<EightFloats>(&inputs[row][lane / 4][8 * eight]);
          PACKMUL_UNROLLED
          for (int i = 0; i < 32; ++i)
            sums[row][i % 4] = multiply_add(values[i % 4][i / 4], x[i / 4], sums[row][i % 4]);
        }
      }
    }

    PACKMUL_UNROLLED
    for (int i = 0; i < layer_rows * 4; ++i) {
      if (i / 4 >= rows) break;
      const float sum = sum_over_steps(sums[i / 4][i % 4]);
      if (lane < 4) shared.sums[warp][i / 4][4 * lane + i % 4] = sum;
    }
    sync_block();
    for (int i = thread_index(); i < rows * tile_rows; i += thread_count()) {
      float sum = 0;
      for (int other = 0; other < warps; ++other)
        sum += shared.sums[other][i / tile_rows][i % tile_rows];
      call.finish(first_row + i / tile_rows, block_index() * tile_rows + i % tile_rows, sum);
    }
  }
};

}  // namespace

void multiply_in_floats(std::size_t format, const Call& call, Stream stream) {
  const int blocks = call.weight.tile_count;
  const auto layers = static_cast<int>(divide_up(call.x.rows, layer_rows));
  const int warps =
      warps_for(blocks, divide_up(call.weight.columns, span_columns), most_warps, stream);
  with_format(format, [&]<std::size_t Format>() {
    if constexpr (!format_specs[Format].is_sparse)
      launch<FloatProduct<Format>>({blocks, warps * warp_lanes, stream, layers}, call);
  });
}

}  // namespace packmul::cuda
