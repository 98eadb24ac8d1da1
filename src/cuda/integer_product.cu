// One row times whole-number levels, in `fast`. It spends about one instruction on a weight, where
// decoding to float takes four, and so keeps up with memory.
//
// A block takes two tiles, and its warps share their spans. A lane has one step of four rows of
// each tile. The warp rounds its span of activations to int16 with a scale for each step; a group's
// sum is exact in int32, and groups add up in float32. Where 16 bits are fewer than the activations
// have, a second round multiplies what the first has left over.

#include "cuda/view.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::cuda {
namespace {

constexpr int block_tiles = 2;
constexpr int most_warps = 16;

/// A step of activations, as each of its four lanes holds it.
struct RoundedStep {
  FourWords eights[4];
  int sums[2];  // of each half
  float scale;
  /// Whether some values are so far below the largest that they need a second rounding.
  bool is_coarse;
};

/// Each lane gives eight values, and keeps what the rounding left of them.
PACKMUL_DEVICE RoundedStep round_step(EightFloats& x, FourWords (&exchange)[warp_lanes], int lane) {
  // As integers, NaN and Inf are the largest, and go on into the scale.
  std::uint32_t own = 0;
  PACKMUL_UNROLLED
  for (int i = 0; i < 8; ++i) own = larger(own, std::bit_cast<std::uint32_t>(x[i]) & 0x7FFFFFFFU);
  std::uint32_t amax = larger(own, shuffle_xor(own, 1));
  amax = larger(amax, shuffle_xor(amax, 2));

  RoundedStep step;
  step.is_coarse = own != 0 && amax - own > 8U << 23;
  step.scale = multiply_add(std::bit_cast<float>(amax), 1.0F / 32000, 0x1p-149F);
  const float boost = step.scale < 0x1p-64F ? 0x1p64F : 1.0F;
  const float inverse = reciprocal(step.scale * boost);
  constexpr float rounder = 0x1.8p23F;  // leaves a whole number in the low bits
  std::uint32_t rounded[8];
  PACKMUL_UNROLLED
  for (int i = 0; i < 8; ++i) {
    const float raised = multiply_add(x[i] * boost, inverse, rounder);
    rounded[i] = std::bit_cast<std::uint32_t>(raised);
    x[i] = multiply_add(rounder - raised, step.scale, x[i]);
  }
  FourWords pairs;
  PACKMUL_UNROLLED
  for (int i = 0; i < 4; ++i) pairs[i] = permute_bytes(rounded[2 * i], rounded[2 * i + 1], 0x5410);

  int sum = add_dot(add_dot(0, pairs[0], pairs[1], each_byte), pairs[2], pairs[3], each_byte);
  sum += shuffle_xor(sum, 1);
  const int other = shuffle_xor(sum, 2);
  step.sums[0] = lane % 4 < 2 ? sum : other;
  step.sums[1] = lane % 4 < 2 ? other : sum;

  sync_warp();
  exchange[lane] = pairs;
  sync_warp();
  PACKMUL_UNROLLED
  for (int i = 0; i < 4; ++i) step.eights[i] = exchange[lane / 4 * 4 + i];
  return step;
}

template <std::size_t Format>
struct IntegerProduct {
  static constexpr Layout layout = layout_of<Format>.scale == Scale::Grouped
                                       ? in_integers<layout_of<Format>>
                                       : layout_of<Format>;
  static constexpr int groups = steps::groups_in_step<layout>;
  /// Keeps a sum times a scale finite, unless that is a float16 and so cannot be large.
  static constexpr float headroom = layout.scale == Scale::Half ? 1 : 0x1p14F;
  static constexpr int most_threads = most_warps * warp_lanes;
  static constexpr int least_blocks = 1;

  using Arguments = Call;
  using Step = steps::LevelStep<layout, 4, Machine>;

  struct Shared {
    FourWords exchange[most_warps][warp_lanes];
    float sums[most_warps][block_tiles * tile_rows];
    Table<Format> table;
  };

  PACKMUL_DEVICE static void add_step(const Step& weights, const RoundedStep& x, float (&sums)[4]) {
    PACKMUL_UNROLLED
    for (int row = 0; row < 4; ++row) {
      float sum = 0;
      PACKMUL_UNROLLED
      for (int group = 0; group < groups; ++group) {
        const steps::GroupScale scale = weights.scale(row, group);
        const int inputs = groups == 2 ? x.sums[group] : x.sums[0] + x.sums[1];
        int dot = -scale.zero * inputs;
        PACKMUL_UNROLLED
        for (int eight = group * 4 / groups; eight < (group + 1) * 4 / groups; ++eight) {
          const steps::Eight codes = weights.codes(row, eight);
          dot = add_dot(dot, x.eights[eight][0], x.eights[eight][1], codes.quads[0]);
          dot = add_dot(dot, x.eights[eight][2], x.eights[eight][3], codes.quads[1]);
        }
        const float product = static_cast<float>(dot) / headroom;
        sum = group == 0 ? product * scale.scale : multiply_add(product, scale.scale, sum);
        if constexpr (layout.offset != Offset::None)
          sum = multiply_add(static_cast<float>(inputs) / headroom, scale.offset, sum);
      }
      sums[row] = multiply_add(sum, x.scale * headroom, sums[row]);
    }
  }

  template <int... Tile>
  PACKMUL_DEVICE static void run(const Call& call, Shared& shared,
                                 std::integer_sequence<int, Tile...> /*tiles*/) {
    const View& weight = call.weight;
    const int lane = thread_index() % warp_lanes;
    const int warp = warp_index();
    const int warps = thread_count() / warp_lanes;
    const int first_tile = block_index() * block_tiles;
    unsigned span = weight.first_step / span_steps + warp;
    const auto prefetch_span = [&](unsigned index) {
      prefetch_steps<layout, span_steps, block_tiles>(weight, first_tile, index * span_steps);
    };
    prefetch_span(span);
    if constexpr (layout.family == Family::Codebook) copy_table<Format>(shared.table);
    wait_for_previous();

    float sums[block_tiles][4]{};
    EightFloats x{};
    for (bool is_repeat = false; span * span_steps <= weight.last_step;) {
      prefetch_span(span + warps);
      const unsigned step = weight.step<layout>(span * span_steps + lane / 4);
      const Step weights[]{Step({weight.tile(first_tile + Tile), lane % 4 * 4U, step, weight.head,
                                 shared.table.words})...};
      if (!is_repeat) x = call.inputs(0, weight.column_of(span * span_steps) + 8 * lane);
      const RoundedStep rounded = round_step(x, shared.exchange[warp], lane);
      (add_step(weights[Tile], rounded, sums[Tile]), ...);
      is_repeat = any_lane((rounded.is_coarse || call.x.type == DType::Float32) && !is_repeat);
      if (!is_repeat) span += warps;
    }

    PACKMUL_UNROLLED
    for (int i = 0; i < block_tiles * 4; ++i) {
      const float sum = sum_over_steps(sums[i / 4][i % 4]);
      if (lane < 4) shared.sums[warp][i / 4 * tile_rows + 4 * lane + i % 4] = sum;
    }
    sync_block();
    for (int i = thread_index(); i < block_tiles * tile_rows; i += thread_count()) {
      float sum = 0;
      for (int other = 0; other < warps; ++other) sum += shared.sums[other][i];
      call.finish(0, first_tile * tile_rows + i, sum);
    }
  }

  PACKMUL_DEVICE static void run(const Call& call, Shared& shared) {
    run(call, shared, std::make_integer_sequence<int, block_tiles>{});
  }
};

}  // namespace

void multiply_in_integers(std::size_t format, const Call& call, Stream stream) {
  const std::int64_t blocks = divide_up(call.weight.tile_count, block_tiles);
  const int warps =
      warps_for(blocks, divide_up(call.weight.columns, span_columns), most_warps, stream);
  with_format(format, [&]<std::size_t Format>() {
    if constexpr (!holds_floats(layout_of<Format>) && has_byte_levels<layout_of<Format>> &&
                  !format_specs[Format].is_sparse)
      launch<IntegerProduct<Format>>({blocks, warps * warp_lanes, stream}, call);
  });
}

}  // namespace packmul::cuda
