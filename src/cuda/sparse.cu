// The decoder and the product of sparse_int8. A block takes 16 rows, and a warp one of them.

#include "tiles/steps/sparse.hpp"

#include "cuda/view.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

using Row = steps::SparseRow<Machine>;

PACKMUL_DEVICE const SparseRecord& record_of(const std::uint8_t* tile, int chunk) {
  return reinterpret_cast<const SparseRecord*>(tile + sizeof(TileHead))[chunk];
}

PACKMUL_DEVICE float scale_of(const std::uint8_t* tile, int lane) {
  return reinterpret_cast<const TileHead*>(tile)->scales[lane];
}

struct Decode {
  static constexpr int most_threads = tile_rows * warp_lanes;
  static constexpr int least_blocks = 2;

  struct Arguments : Decoding {
    int chunks;
  };

  using Codes = Several<std::int8_t, 8>;

  struct Shared {
    Codes codes[tile_rows][chunk_columns / 8];
  };

  PACKMUL_DEVICE static void run(const Arguments& job, Shared& shared) {
    const View& weight = job.weight;
    const int lane = thread_index() % warp_lanes;
    const int warp = thread_index() / warp_lanes;
    const std::int64_t row = std::int64_t{block_index() / job.chunks} * tile_rows + warp;
    const int chunk =
        static_cast<int>(weight.first_step / chunk_steps) + block_index() % job.chunks;
    wait_for_previous();
    if (row >= job.values.rows) return;

    Codes* codes = shared.codes[warp];
    for (int i = lane; i < chunk_columns / 8; i += warp_lanes) codes[i] = {};
    sync_warp();
    const int source = job.source_of(row);
    const std::uint8_t* tile = weight.tile(source / tile_rows);
    const Row stored(record_of(tile, chunk), source % tile_rows);
    for (int index = lane; index < stored.quads(); index += warp_lanes) {
      const steps::SparseQuad quad = stored.quad(index);
      PACKMUL_UNROLLED
      for (int i = 0; i < 4; ++i) {
        if (quad.code(i) != 0) codes[quad.column(i) / 8][quad.column(i) % 8] = quad.code(i);
      }
    }
    sync_warp();

    const float scale = scale_of(tile, source % tile_rows);
    PACKMUL_ROLLED
    for (int eight = lane; eight < chunk_columns / 8; eight += warp_lanes) {
      const Codes some = codes[eight];
      EightFloats values;
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i) values[i] = static_cast<float>(some[i]) * scale;
      job.finish(row, weight.column_of(chunk * chunk_steps) + 8 * eight, values);
    }
  }
};

/// Each layer of the grid takes a row of activations. A warp walks several chunks side by side.
struct Multiply {
  static constexpr int most_threads = tile_rows * warp_lanes;
  static constexpr int least_blocks = 2;
  static constexpr int pass_chunks = 8;
  static constexpr int chunk_lanes = warp_lanes / pass_chunks;

  using Arguments = Call;

  struct Shared {
    alignas(16) float inputs[pass_chunks][chunk_columns];
    /// Zero times the inputs. It carries NaN and Inf that meet no stored block into the result.
    float nothing[tile_rows];
  };

  PACKMUL_DEVICE static void run(const Call& call, Shared& shared) {
    const View& weight = call.weight;
    const int lane = thread_index() % warp_lanes;
    const int warp = thread_index() / warp_lanes;
    const std::uint8_t* tile = weight.tile(block_index());
    const auto last = static_cast<int>(weight.last_step / chunk_steps);
    wait_for_previous();

    const float scale = scale_of(tile, warp);
    float sum = 0;
    float nothing = 0;
    for (auto first = static_cast<int>(weight.first_step / chunk_steps); first <= last;
         first += pass_chunks) {
      const int chunk = first + lane / chunk_lanes;
      const Row stored(record_of(tile, smaller(chunk, last)), warp);
      const int columns = smaller(pass_chunks, last + 1 - first) * chunk_columns;
      sync_block();
      PACKMUL_ROLLED
      for (int column = 8 * thread_index(); column < columns; column += 8 * most_threads) {
        const EightFloats x =
            call.inputs(layer_index(), weight.column_of(first * chunk_steps) + column);
        store(&shared.inputs[column / chunk_columns][column % chunk_columns], x);
        PACKMUL_UNROLLED
        for (int i = 0; i < 8; ++i) nothing = multiply_add(x[i], 0, nothing);
      }
      sync_block();
      if (chunk <= last)
        sum += dot(stored, scale, shared.inputs[chunk - first], lane % chunk_lanes);
    }

    sum = sum_over_warp(sum);
    nothing = sum_over_warp(nothing);
    if (lane == 0) shared.nothing[warp] = nothing;
    sync_block();
    if (lane != 0) return;
    for (const float part : shared.nothing) sum += part;
    call.finish(layer_index(), block_index() * tile_rows + warp, sum);
  }

  PACKMUL_DEVICE static float dot(const Row& stored, float scale, const float* x, int first) {
    constexpr int at_once = 4;
    float sum = 0;
    for (; first < stored.quads(); first += at_once * chunk_lanes) {
      steps::SparseQuad quads[at_once]{};
      PACKMUL_UNROLLED
      for (int i = 0; i < at_once; ++i) {
        if (const int index = first + i * chunk_lanes; index < stored.quads())
          quads[i] = stored.quad(index);
      }
      PACKMUL_UNROLLED
      for (int pair = 0; pair < at_once; pair += 2) {
        constexpr std::uint32_t signs = 0x80 * each_byte;
        float levels[8];
        Machine::levels({{quads[pair].codes ^ signs, quads[pair + 1].codes ^ signs}}, 128, levels);
        PACKMUL_UNROLLED
        for (int i = 0; i < 8; ++i)
          sum = multiply_add(levels[i] * scale, x[quads[pair + i / 4].column(i % 4)], sum);
      }
    }
    return sum;
  }

  PACKMUL_DEVICE static float sum_over_warp(float sum) {
    sum += shuffle_xor(sum, 1);
    return sum_over_steps(sum + shuffle_xor(sum, 2));
  }
};

}  // namespace

void decode_sparse(const Decoding& decoding, Stream stream) {
  const View& weight = decoding.weight;
  const int chunks = weight.last_step / chunk_steps - weight.first_step / chunk_steps + 1;
  const std::int64_t blocks = divide_up(decoding.values.rows, tile_rows) * chunks;
  launch<Decode>({blocks, Decode::most_threads, stream}, {decoding, chunks});
}

void multiply_sparse(const Call& call, Stream stream) {
  launch<Multiply>(
      {call.weight.tile_count, Multiply::most_threads, stream, static_cast<int>(call.x.rows)},
      call);
}

}  // namespace packmul::cuda
