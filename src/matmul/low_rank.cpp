#include "matmul/low_rank.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

float* padded_gains(const Call& call, std::int64_t rank) {
  thread_local Scratch scratch;
  auto* gains = scratch.take<float>(rank);
  call.kernels.widen(call.low_rank->gains, gains);
  std::fill(gains + call.low_rank->gains.size, gains + rank, 0.0F);
  return gains;
}

void raise_amaxes(const DenseTile& tile, float* __restrict amaxes) {
  for (int row = 0; row < tile_rows; ++row) {
    const float* values = tile.values + row * tile.row_stride;
    for (int i = 0; i < tile.columns; ++i) amaxes[i] = std::max(amaxes[i], std::abs(values[i]));
  }
}

void add_squares(const float* __restrict values, std::int64_t count, float* __restrict sums,
                 float* __restrict amaxes) {
  for (std::int64_t i = 0; i < count; ++i) {
    const float square = values[i] * values[i];
    sums[i] += square;
    amaxes[i] = square > amaxes[i] ? square : amaxes[i];
  }
}

/// The sum and the largest of some squares.
struct Squares {
  float sum = 0;
  float amax = 0;
};

/// Of each column, or with `of_rows` of each row. Both ways read along rows.
std::vector<Squares> squares_of(const BackendKernels& kernels, const ConstMatrix& matrix,
                                bool of_rows) {
  std::vector<Squares> result(of_rows ? matrix.rows : matrix.columns);
  const std::int64_t width = of_rows ? task_outputs : matrix.columns;
  std::vector<float> values(round_up(matrix.columns, width));
  std::vector<float> sums(width);
  std::vector<float> amaxes(width);
  for (std::int64_t row = 0; row < matrix.rows; ++row) {
    kernels.widen(part_of_row(matrix, row, 0, matrix.columns), values.data());
    for (std::int64_t first = 0; first < matrix.columns; first += width)
      add_squares(&values[first], width, sums.data(), amaxes.data());
    if (!of_rows) continue;
    result[row] = {std::reduce(sums.begin(), sums.end()), std::ranges::max(amaxes)};
    std::ranges::fill(sums, 0.0F);
    std::ranges::fill(amaxes, 0.0F);
  }
  for (std::int64_t i = 0; !of_rows && i < width; ++i) result[i] = {sums[i], amaxes[i]};
  return result;
}

}  // namespace

LowRankTerm::LowRankTerm(const Call& call, Arithmetic arithmetic, std::int64_t block_rows,
                         std::int64_t batch_rows)
    : call_(call),
      factors_(call, arithmetic, block_rows),
      gains_(padded_gains(call, factors_.rank)),
      projection_(call, factors_, gains_, block_rows, batch_rows) {
  const bool in_shorts = factors_.method == Factors::Method::Shorts;
  if (in_shorts || factors_.method == Factors::Method::BFloats) measure();
  if (in_shorts) balance();
}

void LowRankTerm::measure() {
  const bool is_bfloat = factors_.method == Factors::Method::BFloats;
  const LowRank& term = *call_.low_rank;
  const std::vector<Squares> down = squares_of(call_.kernels, term.down, true);
  const std::vector<Squares> up = squares_of(call_.kernels, term.up, false);
  const auto inputs = static_cast<double>(call_.x.columns);
  for (std::int64_t i = 0; i < term.gains.size; ++i) {
    const auto [first, second] =
        call_.transposed ? std::pair(up[i], down[i]) : std::pair(down[i], up[i]);
    // The row may meet the first factor where that is largest. Errors at random may also be four
    // deviations off, and those of int16 may line up with it.
    const double noise =
        is_bfloat ? squared(0.0033) * std::max<double>(first.amax, 16 * first.sum / inputs)
                  : std::max(squared(0.0003) * first.amax, squared(0.00025) * first.sum);
    down_noise_ += squared(gains_[i]) * noise * second.sum;
    if (is_bfloat) up_norms_.push_back(std::sqrt(second.sum));
  }
}

/// Projections may be far larger than the row suggests, and then cancel on the way up.
void LowRankTerm::add_noise(RoundingNoise* noise, std::int64_t first_row,
                            std::int64_t count) const {
  const std::int64_t ranks = std::ssize(up_norms_);
  for (std::int64_t row = 0; ranks > 0 && row < count; ++row) {
    float sum = 0;
    for (std::int64_t first = 0; first < ranks; first += task_outputs) {
      std::array<float, task_outputs> values;
      const std::int64_t size = std::min<std::int64_t>(task_outputs, ranks - first);
      call_.kernels.widen({projection_.values_at(row, first), size, DType::BFloat16},
                          values.data());
      sum = std::transform_reduce(
          values.begin(), values.begin() + size, &up_norms_[first], sum, std::plus(),
          [](float value, float norm) { return value * norm * value * norm; });
    }
    // Two factors, each rounded by at most 0.4%.
    noise->add_adapters(first_row + row, squared(0.006) * sum);
  }
}

int LowRankTerm::ranks_from(std::int64_t rank) const {
  return static_cast<int>(std::min<std::int64_t>(task_outputs, factors_.rank - rank));
}

/// In int16 the ranks share a scale. So the size of each column of up moves into its gain, or one
/// adapter's large projections could drown those of another whose up is large instead.
void LowRankTerm::balance() {
  constexpr std::int64_t parts = 8;
  const std::int64_t ranks = factors_.rank;
  const std::int64_t tiles = divide_up(factors_.up.rows, tile_rows);
  thread_local Scratch scratch;
  auto* amaxes = scratch.take<float>(parts * ranks);
  std::fill_n(amaxes, parts * ranks, 0.0F);
  parallel_for(call_.executor, parts, tiles * ranks, [&](std::int64_t part) {
    TileValues copy;
    for (std::int64_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile) {
      for (std::int64_t rank = 0; rank < ranks; rank += task_outputs)
        raise_amaxes(up_tile(tile * tile_rows, rank, copy), amaxes + part * ranks + rank);
    }
  });
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    float amax = 0;
    for (std::int64_t part = 0; part < parts; ++part)
      amax = std::max(amax, amaxes[part * ranks + rank]);
    gains_[rank] *= amax;
    amaxes[rank] = std::isnormal(amax) ? 1 / amax : 0;
  }
  up_factors_ = amaxes;
}

DenseTile LowRankTerm::up_tile(std::int64_t first_row, std::int64_t rank, TileValues& copy) const {
  const int ranks = ranks_from(rank);
  const DenseTile tile = tile_of(call_.kernels, factors_.up, first_row, rank, ranks, copy);
  if (up_factors_ == nullptr) return tile;
  for (int row = 0; row < tile_rows; ++row) {
    const float* values = tile.values + row * tile.row_stride;
    std::transform(values, values + ranks, up_factors_ + rank, copy.data() + row * ranks,
                   std::multiplies());
  }
  return {copy.data(), ranks, ranks};
}

void LowRankTerm::add(float* sums, int tiles, std::int64_t origin, std::int64_t first_row,
                      int rows) const {
  const float scale = call_.scale;
  for (int row = 0; scale != 1 && row < rows; ++row) {
    for (int i = 0; i < tiles * tile_rows; ++i) sums[row * task_outputs + i] *= scale;
  }
  TileValues copy;
  for (std::int64_t rank = 0; rank < factors_.rank; rank += task_outputs) {
    const void* x = projection_.values_at(first_row, rank);
    if (factors_.uses_panels()) {
      alignas(line_bytes) std::array<float, task_outputs*(task_outputs + 1)> panels;
      for (int tile = 0; tile < round_up(tiles, 2); ++tile) {
        factors_.kernels.up.pack(up_tile(origin + tile * tile_rows, rank, copy), tile,
                                 panels.data());
      }
      factors_.kernels.up.multiply({panels.data(), tiles, ranks_from(rank), x, rows, sums,
                                    call_.kernels.use_amx, projection_.scales_at(first_row, rank)});
    } else {
      for (int tile = 0; tile < tiles; ++tile) {
        call_.kernels.add_dots(up_tile(origin + tile * tile_rows, rank, copy),
                               static_cast<const float*>(x), task_outputs, rows,
                               sums + tile * tile_rows);
      }
    }
  }
}

}  // namespace packmul
