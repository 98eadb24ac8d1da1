#include "packmul/sparsify.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "quantize/int8.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "tiles/int8_rows.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

/// Sparse tiles beyond this share of the dense ones' size are no faster for a single row.
constexpr double break_even = 0.7;

std::vector<float> checked_vector(const char* what, const ConstVector& given, std::int64_t size,
                                  const char* unit) {
  if (given.size != size) {
    fail("sparsify: the ", what, " has ", given.size, " values, but the weight has ", size, " ",
         unit, ".");
  }
  std::vector<float> values(size);
  read_values(given, values.data());
  for (std::int64_t i = 0; i < size; ++i) {
    if (!std::isfinite(values[i]) || values[i] < 0) {
      fail("sparsify: the ", what, " must be finite and not negative, but value ", i, " is ",
           values[i], ".");
    }
  }
  return values;
}

void check(const ConstMatrix& values, const SparsifyOptions& options) {
  if (std::min(values.rows, values.columns) < 0 ||
      std::max(values.rows, values.columns) > max_dimension)
    fail("sparsify: a weight cannot be ", values.rows, " x ", values.columns, ".");
  if (std::min(options.block_rows, options.block_columns) < 1)
    fail("sparsify: a block cannot be ", options.block_rows, " x ", options.block_columns, ".");
  if (std::isnan(options.sparsity) || options.sparsity < 0 || options.sparsity > 1)
    fail("sparsify: the sparsity is a share from 0 to 1, not ", options.sparsity, ".");
}

/// The weight with its weakest blocks as zeros.
class Pruned {
 public:
  Pruned(const ConstMatrix& values, const SparsifyOptions& options, const Executor& executor)
      : values_(values),
        height_(std::min(options.block_rows, max_dimension)),
        width_(std::min(options.block_columns, max_dimension)),
        strip_blocks_(divide_up(values.columns, width_)) {
    const std::vector<float> importance =
        options.importance
            ? checked_vector("importance", *options.importance, values.columns, "columns")
            : std::vector<float>(values.columns, 1);
    const std::int64_t blocks = divide_up(values.rows, height_) * strip_blocks_;
    const std::int64_t count = std::llround(options.sparsity * static_cast<double>(blocks));
    if (count > 0) drop_weakest(norms(importance, executor), count);
  }

  [[nodiscard]] std::vector<float> row(std::int64_t index) const {
    std::vector<float> floats = checked_row(values_, index);
    for (std::int64_t block = 0; !dropped_.empty() && block < strip_blocks_; ++block) {
      if (!dropped_[index / height_ * strip_blocks_ + block]) continue;
      std::fill(floats.begin() + block * width_, floats.begin() + end_of(block), 0.0F);
    }
    return floats;
  }

 private:
  [[nodiscard]] std::int64_t end_of(std::int64_t block) const {
    return std::min(values_.columns, (block + 1) * width_);
  }

  [[nodiscard]] std::vector<float> norms(const std::vector<float>& importance,
                                         const Executor& executor) const {
    const std::int64_t strips = divide_up(values_.rows, height_);
    std::vector<float> all(strips * strip_blocks_);
    parallel_for(executor, strips, height_ * values_.columns, [&](std::int64_t strip) {
      std::vector<double> sums(strip_blocks_);
      const std::int64_t end = std::min(values_.rows, (strip + 1) * height_);
      for (std::int64_t row = strip * height_; row < end; ++row) {
        const std::vector<float> floats = checked_row(values_, row);
        for (std::int64_t block = 0; block < strip_blocks_; ++block) {
          for (std::int64_t i = block * width_; i < end_of(block); ++i)
            sums[block] += double{floats[i]} * floats[i] * importance[i];
        }
      }
      std::ranges::transform(sums, all.begin() + strip * strip_blocks_, [](double sum) {
        return static_cast<float>(std::min(std::sqrt(sum), 0x1p127));
      });
    });
    return all;
  }

  /// Ties go evenly through the weight, or equal magnitudes would empty its first rows.
  void drop_weakest(const std::vector<float>& norms, std::int64_t count) {
    std::vector<float> sorted = norms;
    std::ranges::nth_element(sorted, sorted.begin() + (count - 1));
    const float threshold = sorted[count - 1];
    const std::int64_t ties = std::ranges::count(norms, threshold);
    const std::int64_t ties_to_drop = std::count(sorted.begin(), sorted.begin() + count, threshold);
    dropped_.resize(norms.size());
    std::int64_t due = 0;
    for (std::size_t block = 0; block < norms.size(); ++block) {
      if (norms[block] == threshold) due += ties_to_drop;
      dropped_[block] = norms[block] < threshold || due >= ties;
      if (due >= ties) due -= ties;
    }
  }

  const ConstMatrix& values_;
  std::int64_t height_;
  std::int64_t width_;
  std::int64_t strip_blocks_;
  std::vector<bool> dropped_;
};

}  // namespace

Weight sparsify(ConstMatrix values, const SparsifyOptions& options, const Executor& executor) {
  check(values, options);
  const Pruned pruned(values, options, executor);
  std::vector<float> scales;
  if (options.scales) {
    scales = checked_vector("scale", *options.scales, values.rows, "rows");
  } else if (options.one_scale && values.rows > 0) {
    scales.resize(values.rows);
    parallel_for(executor, values.rows, values.columns,
                 [&](std::int64_t row) { scales[row] = int8_scale(pruned.row(row)); });
    std::ranges::fill(scales, std::ranges::max(scales));
  }
  const auto quantize_row = [&](std::int64_t row, std::int8_t* codes) {
    const std::vector<float> floats = pruned.row(row);
    const float scale = scales.empty() ? int8_scale(floats) : scales[row];
    round_to_int8(floats, scale, codes);
    return scale;
  };
  Weight dense = pack_int8(Format("int8"), values.rows, values.columns, quantize_row, executor);
  Weight sparse = dense.converted(Format("sparse_int8"), executor);
  const auto size = [](const Weight& weight) { return static_cast<double>(weight.tiles().size()); };
  return size(sparse) <= break_even * size(dense) ? sparse : dense;
}

}  // namespace packmul
