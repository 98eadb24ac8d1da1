// Decodes a view, or some of its rows. A block takes a span of 16 rows. Each thread decodes one
// step of one row into shared memory, and then each warp writes out whole rows of the span.

#include "cuda/view.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

template <std::size_t Format>
struct Decode {
  static constexpr Layout layout = layout_of<Format>;
  static constexpr int most_threads = tile_rows * span_steps;
  static constexpr int least_blocks = 6;

  struct Arguments : Decoding {
    int spans;
  };

  struct Shared {
    /// The padding moves each row to other banks.
    alignas(16) float values[tile_rows][span_columns + 4];
  };

  PACKMUL_DEVICE static void run(const Arguments& job, Shared& shared) {
    const View& weight = job.weight;
    const std::int64_t first_row = std::int64_t{block_index() / job.spans} * tile_rows;
    const unsigned first_step =
        (weight.first_step / span_steps + block_index() % job.spans) * span_steps;
    const int row = thread_index() % tile_rows;
    const int step = thread_index() / tile_rows;
    wait_for_previous();

    if (first_row + row < job.values.rows) {
      const int source = job.source_of(first_row + row);
      const steps::Step<layout, 1, Machine> decoder(
          {weight.tile(source / tile_rows), static_cast<unsigned>(source % tile_rows),
           weight.step<layout>(first_step + step), weight.head, device_table<Format>.words});
      PACKMUL_UNROLLED
      for (int eight = 0; eight < 4; ++eight) {
        EightFloats values;
        decoder.decode(0, eight, values.items);
        store(&shared.values[row][step * step_columns + 8 * eight], values);
      }
    }
    sync_block();

    const int column = thread_index() % warp_lanes * 8;
    PACKMUL_ROLLED
    for (int i = thread_index() / warp_lanes; i < tile_rows && first_row + i < job.values.rows;
         i += most_threads / warp_lanes) {
      job.finish(first_row + i, weight.column_of(first_step) + column,
                 load<EightFloats>(&shared.values[i][column]));
    }
  }
};

}  // namespace

void decode_dense(std::size_t format, const Decoding& decoding, Stream stream) {
  const View& weight = decoding.weight;
  const int spans = weight.last_step / span_steps - weight.first_step / span_steps + 1;
  const std::int64_t blocks = divide_up(decoding.values.rows, tile_rows) * spans;
  with_format(format, [&]<std::size_t Format>() {
    if constexpr (!format_specs[Format].is_sparse)
      launch<Decode<Format>>({blocks, Decode<Format>::most_threads, stream}, {decoding, spans});
  });
}

}  // namespace packmul::cuda
