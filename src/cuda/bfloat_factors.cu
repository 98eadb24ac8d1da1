#include "cuda/bfloat_factors.hpp"

#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

/// A block takes a band, and each of its warps a run. A lane moves one step of one row.
struct LayOut {
  static constexpr int most_warps = 4;
  static constexpr int most_threads = most_warps * warp_lanes;
  static constexpr int least_blocks = 1;

  struct Arguments : BfloatCall {
    Order order;
  };

  struct Shared {};

  PACKMUL_DEVICE static void run(const Arguments& call, Shared& /*unused*/) {
    const int lane = thread_index() % warp_lanes;
    const int run = block_index() * most_warps + thread_index() / warp_lanes;
    const int row = layer_index() * band_rows + lane / 4;
    const int column = call.weight.column_of(call.first_step_of(run) + lane % 4);
    let_next_start();
    wait_for_previous();
    if (run >= call.runs) return;

    FourWords eights[4]{};
    if (row < call.x.rows) read_step(call, row, column, eights);
    Piece& piece = call.piece(layer_index(), run);
    if (call.order == Order::Eights) {
      PACKMUL_UNROLLED
      for (int i = 0; i < 4; ++i) store(&piece.eights[i][lane], eights[i]);
    } else {
      PACKMUL_UNROLLED
      for (int i = 0; i < 16; ++i) store(&piece.pairs[i / 4][i % 4][lane], eights[i / 4][i % 4]);
    }
  }

  PACKMUL_DEVICE static void read_step(const BfloatCall& call, int row, int column,
                                       FourWords (&eights)[4]) {
    const auto* first = wide_address<const std::uint8_t>(call.x, row, column);
    if (first != nullptr && column + step_columns <= call.x.columns && call.divisors == nullptr) {
      PACKMUL_UNROLLED
      for (int i = 0; i < 4; ++i) eights[i] = load<FourWords>(first + i * sizeof(FourWords));
      return;
    }
    PACKMUL_UNROLLED
    for (int eight = 0; eight < 4; ++eight) {
      const EightFloats x = call.inputs(row, column + 8 * eight);
      PACKMUL_UNROLLED
      for (int i = 0; i < 4; ++i)
        eights[eight][i] = pair_bfloats(within_bfloat(x[2 * i]), within_bfloat(x[2 * i + 1]));
    }
  }

  /// The largest finite floats would round to Inf.
  PACKMUL_DEVICE static float within_bfloat(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return (bits & 0x7FFF0000U) == 0x7F7F0000U ? std::bit_cast<float>(bits & 0xFFFF0000U) : value;
  }
};

}  // namespace

BfloatCall::BfloatCall(const Call& call)
    : Call(call), runs(runs_of(weight)), bands(static_cast<int>(divide_up(x.rows, band_rows))) {}

std::size_t piece_bytes(const View& weight, std::int64_t rows) {
  return divide_up(rows, band_rows) * runs_of(weight) * sizeof(Piece);
}

void lay_out(const BfloatCall& call, Order order, Stream stream) {
  launch<LayOut>(
      {divide_up(call.runs, LayOut::most_warps), LayOut::most_threads, stream, call.bands},
      {call, order});
}

}  // namespace packmul::cuda
