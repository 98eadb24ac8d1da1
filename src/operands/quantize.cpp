// Quantizes bands of rows. The first sweep over a band encodes the copies whose blocks lie in one
// row, and finds each column's amax. The second, from the cache, encodes the taller blocks.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <mutex>
#include <numeric>
#include <vector>

#include "kernels/operands/interface.hpp"
#include "operands/blocks.hpp"
#include "quantize/code_rounding.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

constexpr std::int32_t any_amax = 0x7FFFFFFF;
constexpr std::int32_t finite_amaxes = 0x7F7FFFFF;
constexpr std::int64_t usual_band = 32;

std::int64_t row_bytes(const Operand& operand) {
  return divide_up(operand.columns, facts_of(operand).bits == 4 ? 2 : 1);
}

/// Padded to whole `row_unit`s.
std::vector<std::int32_t> column_amaxes(const ConstMatrix& values, std::int32_t limit,
                                        const BackendKernels& kernels, const Executor& executor) {
  constexpr std::int64_t width = 1024;
  constexpr std::int64_t height = 256;
  std::vector<std::int32_t> amaxes(round_up(values.columns, row_unit));
  const std::int64_t strips = divide_up(values.columns, width);
  std::mutex mutex;
  const auto measure = [&](std::int64_t part) {
    const std::int64_t first = part % strips * width;
    const std::int64_t count = std::min(width, values.columns - first);
    const std::int64_t top = part / strips * height;
    alignas(line_bytes) std::array<float, width> piece{};
    alignas(line_bytes) std::array<std::int32_t, width> own{};
    for (std::int64_t row = top; row < std::min(top + height, values.rows); ++row) {
      kernels.widen(part_of_row(values, row, first, count), piece.data());
      kernels.operands->raise_amaxes(piece.data(), count, limit, own.data());
    }
    const std::scoped_lock lock(mutex);
    for (std::int64_t i = 0; i < count; ++i)
      amaxes[first + i] = std::max(amaxes[first + i], own[i]);
  };
  parallel_for(executor, strips * divide_up(values.rows, height),
               std::min(width, values.columns) * std::min(height, values.rows) / 4, measure);
  return amaxes;
}

/// Turns the amaxes of `count` pieces into those of groups of `group`.
void merge_amaxes(std::int32_t* amaxes, std::int64_t count, std::int64_t group) {
  for (std::int64_t first = 0; group > 1 && first < count; first += group) {
    amaxes[first / group] =
        *std::max_element(amaxes + first, amaxes + std::min(first + group, count));
  }
}

class Quantization {
 public:
  Quantization(const ConstMatrix& values, const OperandOptions& options)
      : values_(values),
        options_(options),
        kernels_(options.backend.kernels()),
        padded_(round_up(values.columns, row_unit)),
        keys_(options.seed.value_or(0)) {
    if (!options.seed) return;
    column_keys_.resize(padded_);
    for (std::int64_t i = 0; i < padded_; ++i) column_keys_[i] = keys_.of_column(i);
  }

  void add(const OperandCopy& copy, const Executor& executor) {
    const Operand& operand = copy.operand;
    prefer_huge_pages(operand.codes, operand.rows * row_bytes(operand));
    if (operand.block_rows == 1 && operand.block_columns % tile_rows == 0) {
      flat_.push_back(copy);
    } else if (operand.block_rows == 1 && operand.block_columns == operand.columns) {
      flat_.push_back(copy);
      flat_.back().operand.block_columns = padded_;
    } else if (operand.block_rows < operand.rows) {
      tall_.push_back(copy);
      band_rows_ = std::lcm(band_rows_, operand.block_rows);
    } else {
      std::vector<std::int32_t> amaxes = column_amaxes(values_, any_amax, kernels_, executor);
      std::vector<float> factors(padded_);
      scale_columns_of(copy, 0, amaxes.data(), factors.data());
      whole_.push_back({operand, std::move(factors)});
    }
  }

  void run(const Executor& executor) const {
    const auto copies = static_cast<std::int64_t>(flat_.size() + tall_.size() + whole_.size());
    parallel_for(executor, divide_up(values_.rows, band_rows_), band_rows_ * padded_ * copies,
                 [&](std::int64_t band) { quantize_band(band * band_rows_); });
  }

 private:
  /// A copy whose blocks are as high as the matrix, with each column's factor.
  struct WholeColumns {
    Operand operand;
    std::vector<float> factors;
  };

  void quantize_band(std::int64_t top) const {
    thread_local Scratch scratch;
    const auto tall_copies = static_cast<std::int64_t>(tall_.size());
    auto* row_values = scratch.take<float>((3 + tall_copies) * padded_);
    float* factors = row_values + padded_;
    auto* run_amaxes = reinterpret_cast<std::int32_t*>(factors + padded_);
    std::int32_t* tall_amaxes = run_amaxes + padded_;
    std::fill(row_values + values_.columns, row_values + padded_, 0.0F);
    std::fill_n(tall_amaxes, tall_copies * padded_, 0);

    for (std::int64_t row = top; row < std::min(top + band_rows_, values_.rows); ++row) {
      widen(row, row_values);
      for (const OperandCopy& copy : flat_)
        quantize_row(copy, row, row_values, run_amaxes, factors);
      for (const auto& [operand, shared] : whole_)
        encode(operand, row, row_values, shared.data(), 0);
      for (std::int64_t i = 0; i < tall_copies; ++i)
        kernels_.operands->raise_amaxes(row_values, padded_, any_amax, tall_amaxes + i * padded_);
      for (std::int64_t i = 0; i < tall_copies; ++i) {
        const Operand& operand = tall_[i].operand;
        if ((row + 1) % operand.block_rows != 0 && row + 1 < values_.rows) continue;
        const std::int64_t block = row / operand.block_rows;
        scale_columns_of(tall_[i], block, tall_amaxes + i * padded_, factors);
        std::fill_n(tall_amaxes + i * padded_, padded_, 0);
        for (std::int64_t again = block * operand.block_rows; again <= row; ++again) {
          widen(again, row_values);
          encode(operand, again, row_values, factors, 0);
        }
      }
    }
  }

  void widen(std::int64_t row, float* to) const {
    kernels_.widen(part_of_row(values_, row, 0, values_.columns), to);
  }

  void quantize_row(const OperandCopy& copy, std::int64_t row, const float* row_values,
                    std::int32_t* amaxes, float* factors) const {
    const std::int64_t width = copy.operand.block_columns;
    const int run = width % step_columns == 0 ? step_columns : tile_rows;
    kernels_.operands->measure_runs(row_values, padded_, run, amaxes);
    merge_amaxes(amaxes, padded_ / run, width / run);
    choose_scales(copy, row, amaxes, factors);
    encode(copy.operand, row, row_values, factors, width / tile_rows);
  }

  /// From each column's amax to each column's factor.
  void scale_columns_of(const OperandCopy& copy, std::int64_t block_row, std::int32_t* amaxes,
                        float* factors) const {
    const std::int64_t width = copy.operand.block_columns;
    merge_amaxes(amaxes, values_.columns, width);
    choose_scales(copy, block_row, amaxes, factors);
    for (std::int64_t block = scale_columns(copy.operand) - 1; width > 1 && block >= 0; --block) {
      const float factor = factors[block];
      std::fill(factors + block * width, factors + std::min((block + 1) * width, padded_), factor);
    }
  }

  void choose_scales(const OperandCopy& copy, std::int64_t block_row, std::int32_t* amaxes,
                     float* factors) const {
    const Operand& operand = copy.operand;
    const std::int64_t count = scale_columns(operand);
    for (std::int64_t i = 0; copy.least_peaks != nullptr && i < count; ++i) {
      const float least = std::abs(copy.least_peaks[block_row * count + i]);
      amaxes[i] = std::max(amaxes[i], std::bit_cast<std::int32_t>(least));
    }
    const int size = operand.scale_type == BlockScale::Float32 ? 4 : 1;
    kernels_.operands->choose_scales(
        operand, options_.scale_rule, amaxes, count,
        static_cast<std::uint8_t*>(operand.scales) + block_row * count * size, factors);
  }

  void encode(const Operand& operand, std::int64_t row, const float* row_values,
              const float* factors, std::int64_t lines_a_factor) const {
    const auto place = static_cast<std::uint64_t>(options_.first_row) + row;
    kernels_.operands->encode(operand,
                              {.values = row_values,
                               .columns = operand.columns,
                               .factors = factors,
                               .lines_a_factor = lines_a_factor,
                               .column_keys = options_.seed ? column_keys_.data() : nullptr,
                               .row_key = keys_.of_row(place),
                               .codes = operand.codes + row * row_bytes(operand)});
  }

  const ConstMatrix& values_;
  const OperandOptions& options_;
  const BackendKernels& kernels_;
  std::int64_t padded_;
  std::int64_t band_rows_ = usual_band;
  NoiseKeys keys_;
  std::vector<std::uint32_t> column_keys_;
  std::vector<OperandCopy> flat_;
  std::vector<OperandCopy> tall_;
  std::vector<WholeColumns> whole_;
};

}  // namespace

void quantize_operands(ConstMatrix values, std::span<const OperandCopy> copies,
                       const OperandOptions& options, const Executor& executor) {
  std::vector<OperandCopy> fitted;
  for (const auto& [operand, least_peaks] : copies) {
    fitted.push_back({checked("quantize_operands", operand), least_peaks});
    if (operand.rows != values.rows || operand.columns != values.columns) {
      fail("quantize_operands: a copy of a ", values.rows, " x ", values.columns,
           " matrix cannot be ", operand.rows, " x ", operand.columns, ".");
    }
    if (operand.scale_type != BlockScale::E4M3 && operand.tensor_scale != 1)
      fail("quantize_operands: only E4M3 scales go with a tensor scale.");
  }
  if (fitted.empty() || values.rows == 0 || values.columns == 0) return;
  Quantization quantization(values, options);
  for (const OperandCopy& copy : fitted) quantization.add(copy, executor);
  quantization.run(executor);
}

float finite_peak(ConstMatrix values, Backend backend, const Executor& executor) {
  if (values.rows <= 0 || values.columns <= 0) return 0;
  const auto amaxes = column_amaxes(values, finite_amaxes, backend.kernels(), executor);
  return std::bit_cast<float>(std::ranges::max(amaxes));
}

}  // namespace packmul
