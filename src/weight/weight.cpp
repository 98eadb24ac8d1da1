#include "packmul/weight.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"
#include "tiles/decode.hpp"
#include "tiles/geometry.hpp"
#include "tiles/grouped_blocks.hpp"
#include "tiles/int8_rows.hpp"
#include "tiles/row_codec.hpp"
#include "tiles/values.hpp"
#include "weight/additions.hpp"
#include "weight/codec.hpp"
#include "weight/profile.hpp"

namespace packmul {
namespace {

void check_shape(const char* operation, Format format, std::int64_t rows, std::int64_t columns) {
  if (std::min(rows, columns) < 0 || std::max(rows, columns) > max_dimension) {
    fail(operation, ": a weight has 0 to ", max_dimension, " rows and columns, not ", rows, " x ",
         columns, ".");
  }
  if (columns % format.block_values() == 0) return;
  std::string fitting;
  for (const Format other : formats()) {
    if (columns % other.block_values() == 0 && !other.is_sparse())
      add_to_list(fitting, other.name());
  }
  fail(operation, ": ", format.name(), " stores rows in blocks of ", format.block_values(),
       " values, but the weight is ", rows, " x ", columns,
       ". These formats fit that row length: ", fitting, ".");
}

void check_size(const char* operation, const Weight& weight, std::size_t needed,
                std::size_t given) {
  if (given == needed) return;
  fail(operation, ": a ", weight.rows(), " x ", weight.columns(), " weight in ",
       weight.format().name(), " takes ", needed, " bytes, not ", given, ".");
}

void check_range(const char* what, std::int64_t begin, std::int64_t end, std::int64_t size) {
  if (begin < 0 || begin > end || end > size) {
    fail("slice: ", what, " ", begin, " to ", end, " are not within the weight's ", size, ".");
  }
}

void check_matrix(const char* operation, std::int64_t rows, std::int64_t columns,
                  std::int64_t needed_rows, std::int64_t needed_columns) {
  if (rows == needed_rows && columns == needed_columns) return;
  fail(operation, ": the matrix must be ", needed_rows, " x ", needed_columns, ", not ", rows,
       " x ", columns, ".");
}

/// The number of groups in a row.
std::int64_t checked_groups(const char* operation, const Weight& weight) {
  check_is_bare(operation, weight);
  const int group = weight.format().group_values();
  if (group == 0) fail(operation, ": ", weight.format().name(), " has no groups with grids.");
  if (weight.rows() != weight.stored_rows() || weight.columns() != weight.stored_columns())
    fail(operation, ": it takes a whole weight, not a view.");
  return divide_up(weight.columns(), group);
}

template <class RowAt>
void decode_rows(const Weight& weight, std::int64_t count, RowAt row_at, const Matrix& values,
                 const Executor& executor) {
  check_is_matrix("dequantize", weight);
  if (values.rows != count || values.columns != weight.columns()) {
    fail("dequantize: the output must be ", count, " x ", weight.columns(), ", not ", values.rows,
         " x ", values.columns, ".");
  }
  if (weight.columns() == 0) return;
  const HeldAdditions* additions = weight.additions();
  const Weight base = weight.base();
  parallel_for(executor, count, base.columns(), [&](std::int64_t i) {
    if (additions == nullptr) return decode_row(base, row_at(i), values, i);
    thread_local Scratch scratch;
    auto* stored = scratch.take<float>(base.columns() + weight.columns());
    const std::span row(stored + base.columns(), weight.columns());
    decode_row(base, row_at(i), {stored, 1, base.columns()}, 0);
    additions->to_channels(stored, row.data());
    additions->add_row(weight, row_at(i), row.data());
    write_values(row, values, i, 0);
  });
}

}  // namespace

Weight::Weight(const char* operation, Format format, std::int64_t rows, std::int64_t columns)
    : format_(format),
      profiles_(std::make_shared<ProfileCache>()),
      rows_(rows),
      columns_(columns),
      stored_rows_(rows),
      stored_columns_(columns) {
  check_shape(operation, format, rows, columns);
  tile_stride_ = tile_bytes(format, columns);
  tiles_size_ = divide_up(rows, tile_rows) * tile_stride_;
}

Weight Weight::quantize(ConstMatrix values, Format format, const Executor& executor) {
  return quantize(values, format, std::nullopt, executor);
}

Weight Weight::quantize(ConstMatrix values, Format format,
                        const std::optional<ConstMatrix>& importance, const Executor& executor) {
  check_shape("quantize", format, values.rows, values.columns);
  const Importance weights(importance, values.rows, values.columns);
  return weight_codec(format).quantize(values, format, weights, executor);
}

Weight Weight::from_blocks(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                           std::int64_t columns, const Executor& executor) {
  const Weight empty("from_blocks", format, rows, columns);
  const WeightCodec& codec = weight_codec(format);
  if (codec.has_fixed_size) check_size("from_blocks", empty, empty.blocks_size(), blocks.size());
  return codec.from_blocks(blocks, format, rows, columns, executor);
}

Weight Weight::from_codes(std::span<const std::uint8_t> codes, ConstMatrix scales,
                          std::span<const std::uint8_t> zero_points, Format format,
                          std::int64_t columns, const Executor& executor) {
  check_shape("from_codes", format, scales.rows, columns);
  return grouped_from_codes(codes, scales, zero_points, format, columns, executor);
}

void Weight::to_codes(std::span<std::uint8_t> codes, Matrix scales,
                      std::span<std::uint8_t> zero_points, const Executor& executor) const {
  check_is_bare("to_codes", *this);
  grouped_to_codes(*this, codes, scales, zero_points, executor);
}

Weight Weight::from_tiles(std::shared_ptr<const std::uint8_t> tiles, std::size_t size,
                          Format format, std::int64_t rows, std::int64_t columns) {
  Weight weight("from_tiles", format, rows, columns);
  if (format.is_sparse()) weight.tiles_size_ = std::max(weight.tiles_size_, size);
  check_size("from_tiles", weight, weight.tiles_size_, size);
  weight.tiles_ = std::move(tiles);
  if (format.is_sparse()) check_sparse_tiles(weight);
  return weight;
}

Weight Weight::converted(Format format, const Executor& executor) const {
  check_is_bare("converted", *this);
  if (!format.has_row_scales() || !format_.has_row_scales()) {
    fail("converted: only int8 and sparse_int8 hold the same values, not ", format_.name(), " and ",
         format.name(), ".");
  }
  const auto read_row = [&](std::int64_t row, std::int8_t* codes) {
    return read_int8_row(*this, row, 0, columns_, codes);
  };
  return pack_int8(format, rows_, columns_, read_row, executor).scaled(scale_);
}

void Weight::grids(Matrix steps, Matrix origins, const Executor& executor) const {
  const std::int64_t groups = checked_groups("grids", *this);
  for (const Matrix& it : {steps, origins})
    check_matrix("grids", it.rows, it.columns, rows_, groups);
  weight_codec(format_).grids(*this, steps, origins, executor);
}

Weight Weight::rounded_from(ConstMatrix values, const Executor& executor) const {
  checked_groups("rounded_from", *this);
  check_matrix("rounded_from", values.rows, values.columns, rows_, columns_);
  return weight_codec(format_).round(*this, values, executor).scaled(scale_);
}

std::span<const std::uint8_t> Weight::tiles() const noexcept { return {tiles_.get(), tiles_size_}; }

Weight Weight::slice_rows(std::int64_t begin, std::int64_t end) const {
  check_range("rows", begin, end, rows_);
  Weight view = *this;
  view.first_row_ += begin;
  view.rows_ = end - begin;
  return view;
}

Weight Weight::slice_columns(std::int64_t begin, std::int64_t end) const {
  check_range("columns", begin, end, columns_);
  Weight view = *this;
  view.columns_ = end - begin;
  if (additions_ == nullptr || additions_->order().empty()) view.first_column_ += begin;
  if (additions_ != nullptr && view.columns_ != columns_) {
    view.additions_ =
        begin == end ? nullptr : std::make_shared<HeldAdditions>(*additions_, begin, end);
  }
  return view;
}

Weight Weight::with(const Additions& additions) const {
  check_is_bare("with", *this);
  Weight view = *this;
  view.additions_ = std::make_shared<HeldAdditions>(*this, additions);
  return view;
}

Weight Weight::base() const {
  Weight view = *this;
  if (additions_ != nullptr && !additions_->order().empty())
    view.columns_ = std::ssize(additions_->order());
  view.additions_ = nullptr;
  return view;
}

Weight Weight::stacked(std::int64_t experts) const {
  if (experts < 1 || rows_ % experts != 0)
    fail("stacked: ", rows_, " rows do not make ", experts, " equal matrices.");
  return stacked(experts, rows_ / experts, rows_ / experts);
}

Weight Weight::stacked(std::int64_t experts, std::int64_t rows, std::int64_t row_stride) const {
  check_is_matrix("stacked", *this);
  if (std::min({experts - 1, rows, row_stride}) < 0 ||
      std::max({experts, rows, row_stride}) > max_dimension ||
      (experts - 1) * row_stride + rows > rows_) {
    fail("stacked: ", experts, " matrices of ", rows, " rows, ", row_stride,
         " apart, are not within the weight's ", rows_, " rows.");
  }
  Weight view = slice_rows(0, rows);
  view.experts_ = experts;
  view.expert_stride_ = row_stride;
  return view;
}

Weight Weight::expert(std::int64_t index) const {
  if (index < 0 || index >= experts_)
    fail("expert: index ", index, " is out of range for a stack of ", experts_, ".");
  Weight view = *this;
  view.first_row_ += index * expert_stride_;
  view.experts_ = 0;
  return view;
}

Weight Weight::scaled(float factor) const {
  Weight view = *this;
  view.scale_ *= factor;
  if (!std::isfinite(view.scale_)) fail("a weight's scale must be finite, not ", view.scale_, ".");
  return view;
}

Weight Weight::unscaled() const {
  Weight view = *this;
  view.scale_ = 1;
  return view;
}

std::size_t Weight::blocks_size() const {
  check_is_bare("to_blocks", *this);
  return weight_codec(format_).blocks_size(*this);
}

void Weight::to_blocks(std::span<std::uint8_t> blocks, const Executor& executor) const {
  check_is_bare("to_blocks", *this);
  const WeightCodec& codec = weight_codec(format_);
  if (codec.has_fixed_size) {
    check_size("to_blocks", *this, blocks_size(), blocks.size());
    if (blocks.empty()) return;
  }
  codec.to_blocks(*this, blocks, executor);
}

void Weight::dequantize(Matrix values, const Executor& executor) const {
  decode_rows(
      *this, rows_, [](std::int64_t i) { return i; }, values, executor);
}

void Weight::dequantize_rows(std::span<const std::int64_t> indices, Matrix values,
                             const Executor& executor) const {
  for (const std::int64_t index : indices) {
    if (index < 0 || index >= rows_) {
      fail("embedding: index ", index, " is out of range for a weight of ", rows_, " rows.");
    }
  }
  decode_rows(
      *this, std::ssize(indices), [&](std::int64_t i) { return indices[i]; }, values, executor);
}

}  // namespace packmul
