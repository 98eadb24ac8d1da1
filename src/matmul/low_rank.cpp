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

float dot(const float* __restrict a, const float* __restrict b, std::int64_t count) {
  constexpr std::int64_t lanes = 16;  // separate sums, so that the compiler may use vectors
  std::array<float, lanes> sums{};
  const std::int64_t whole = count / lanes * lanes;
  for (std::int64_t first = 0; first < whole; first += lanes) {
    for (std::int64_t i = 0; i < lanes; ++i) sums[i] += a[first + i] * b[first + i];
  }
  return std::transform_reduce(a + whole, a + count, b + whole,
                               std::reduce(sums.begin(), sums.end()));
}

void add_scaled(const float* __restrict values, float factor, std::int64_t count,
                float* __restrict sums) {
  for (std::int64_t i = 0; i < count; ++i) sums[i] += factor * values[i];
}

/// The product of a matrix, or with `is_transposed` of its transpose, and a vector.
std::vector<float> gemv(const Call& call, const ConstMatrix& matrix, bool is_transposed,
                        std::span<const float> vector) {
  constexpr std::int64_t parts = 4;  // whatever the threads, so that no sum depends on them
  const std::int64_t width = matrix.columns;
  std::vector<float> result(is_transposed ? parts * width : matrix.rows);
  parallel_for(call.executor, parts, matrix.rows * width / parts, [&](std::int64_t part) {
    std::vector<float> values(width);
    std::vector<float> sums(is_transposed ? width : 0);
    const std::int64_t end = matrix.rows * (part + 1) / parts;
    for (std::int64_t row = matrix.rows * part / parts; row < end; ++row) {
      call.kernels.widen(part_of_row(matrix, row, 0, width), values.data());
      if (is_transposed) {
        add_scaled(values.data(), vector[row], width, sums.data());
      } else {
        result[row] = dot(values.data(), vector.data(), width);
      }
    }
    std::ranges::copy(sums, result.begin() + part * std::ssize(sums));
  });
  if (!is_transposed) return result;
  for (std::int64_t part = 1; part < parts; ++part)
    add_scaled(result.data() + part * width, 1, width, result.data());
  result.resize(width);
  return result;
}

void normalize(std::span<float> vector) {
  double squares = 0;
  for (const float value : vector) squares += squared(value);
  const double factor = squares > 0 ? 1 / std::sqrt(squares) : 0;
  for (float& value : vector) value = static_cast<float>(value * factor);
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
  const bool is_back = call_.transposed;
  const LowRank& term = *call_.low_rank;
  const ConstMatrix& first_factor = is_back ? term.up : term.down;
  const ConstMatrix& second_factor = is_back ? term.down : term.up;
  const std::int64_t ranks = term.gains.size;
  std::vector<Squares> first;
  std::vector<Squares> second;
  parallel_for(call_.executor, 2, ranks * call_.x.columns, [&](std::int64_t factor) {
    if (factor == 0) {
      first = squares_of(call_.kernels, first_factor, !is_back);
    } else {
      second = squares_of(call_.kernels, second_factor, is_back);
    }
  });

  // Parallel ranks err together. A random mix of the second factor's columns points their way.
  std::vector<float> mix(ranks);
  for (std::int64_t i = 0; i < ranks; ++i)
    mix[i] = gains_[i] * std::sqrt(first[i].sum) * std::cos(static_cast<float>(i * i));
  normalize(mix);
  std::vector<float> direction = gemv(call_, second_factor, is_back, mix);
  normalize(direction);
  up_along_ = gemv(call_, second_factor, !is_back, direction);
  std::ranges::transform(up_along_, std::span(gains_, ranks), mix.begin(), std::multiplies());
  const std::vector<float> seen = gemv(call_, first_factor, !is_back, mix);
  const Squares together = squares_of(call_.kernels, {seen.data(), 1, std::ssize(seen)}, true)[0];

  // The row may meet the first factor where that is largest, and int16's errors may line up with
  // it.
  const auto noise_of = [&](const Squares& it) {
    return is_bfloat ? squared(0.0033) * it.amax
                     : std::max(squared(0.0003) * it.amax, squared(0.00025) * it.sum);
  };
  double sum = 0;
  double strongest = noise_of(together);
  for (std::int64_t i = 0; i < ranks; ++i) {
    const double noise = squared(gains_[i]) * noise_of(first[i]) * second[i].sum;
    sum += noise;
    strongest = std::max(strongest, noise);
    if (is_bfloat) up_norms_.push_back(std::sqrt(second[i].sum));
  }
  sum = std::max(sum, strongest);
  // A random error's norm varies as that in its strongest direction: alone, by four deviations.
  down_noise_ = is_bfloat ? squared(std::sqrt(sum) + 3 * std::sqrt(strongest)) : sum;
}

/// Projections may be far larger than the row suggests, and then cancel on the way up.
void LowRankTerm::add_noise(RoundingNoise* noise, std::int64_t first_row,
                            std::int64_t count) const {
  const std::int64_t ranks = std::ssize(up_norms_);
  for (std::int64_t row = 0; ranks > 0 && row < count; ++row) {
    float sum = 0;
    float together = 0;
    for (std::int64_t first = 0; first < ranks; first += task_outputs) {
      std::array<float, task_outputs> values;
      const std::int64_t size = std::min<std::int64_t>(task_outputs, ranks - first);
      call_.kernels.widen({projection_.values_at(row, first), size, DType::BFloat16},
                          values.data());
      sum = std::transform_reduce(
          values.begin(), values.begin() + size, &up_norms_[first], sum, std::plus(),
          [](float value, float norm) { return value * norm * value * norm; });
      together = std::transform_reduce(
          values.begin(), values.begin() + size, &up_along_[first], together, std::plus(),
          [](float value, float along) { return std::abs(value * along); });
    }
    // Two factors, each rounded by at most 0.4%.
    noise->add_adapters(first_row + row, squared(0.006) * std::max<double>(sum, squared(together)));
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
