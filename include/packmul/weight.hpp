#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "packmul/executor.hpp"
#include "packmul/format.hpp"
#include "packmul/matrix.hpp"

namespace packmul {

/// The most rows, and the most columns, that a weight may have.
inline constexpr std::int64_t max_dimension = std::int64_t{1} << 30;

/// Changes whenever the private layout of tiles does.
inline constexpr int tile_layout_version = 1;

/// Adapters: a product takes the weight for `weight + up * diagonal(gains) * down`, without forming
/// that. The weight's scale does not apply to them. float32 with adjacent columns is quickest.
struct LowRank {
  ConstMatrix down;  // rank x the weight's columns
  ConstMatrix up;    // the weight's rows x rank
  ConstVector gains;
};

/// What a weight may carry beside its tiles. With `c = input_order[j]`, its column c is
///
///   stored column j * scale() / input_scale[c] + column c of the adapters and of the delta
struct Additions {
  /// A positive normal number for each column, as from AWQ or SmoothQuant. It is copied.
  std::optional<ConstVector> input_scale = std::nullopt;
  /// A permutation of the columns, as from GPTQ's act-order, or nothing. It is copied.
  std::span<const std::int64_t> input_order = {};
  /// These two are read where they lie, and must not change while the weight is in use.
  std::optional<LowRank> adapters = std::nullopt;
  std::optional<ConstMatrix> delta = std::nullopt;  // dense, of the weight's size
  /// The weight and its views hold on to this, which may keep that memory alive.
  std::shared_ptr<const void> owner = nullptr;
};

class HeldAdditions;
class ProfileCache;

/// A packed matrix of `rows()` outputs by `columns()` inputs: a range of rows and columns of
/// shared, immutable tiles. Copies and slices share the tiles, and any thread may use them.
class Weight {
 public:
  /// Throws an Error if a value is NaN, infinite or too large for the format.
  static Weight quantize(ConstMatrix values, Format format, const Executor& executor = Threads());

  /// The same with the least squared error in the product. `importance` has the mean square of each
  /// column's activations: in one row, or in one for each of several equal parts of the rows.
  static Weight quantize(ConstMatrix values, Format format,
                         const std::optional<ConstMatrix>& importance,
                         const Executor& executor = Threads());

  /// Copies `blocks`, the rows in the format's public layout, into tiles.
  static Weight from_blocks(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                            std::int64_t columns, const Executor& executor = Threads());

  /// For a grouped format. `codes` has a byte for each value; `scales`, and `zero_points` if the
  /// format has them, have a number for each group of each row. Throws an Error unless the format
  /// holds them all exactly.
  static Weight from_codes(std::span<const std::uint8_t> codes, ConstMatrix scales,
                           std::span<const std::uint8_t> zero_points, Format format,
                           std::int64_t columns, const Executor& executor = Threads());

  /// Uses `size` bytes that `tiles()` of a whole weight of this shape gave, without copying them.
  /// They are aligned to 64 bytes. The indices of sparse ones are checked.
  static Weight from_tiles(std::shared_ptr<const std::uint8_t> tiles, std::size_t size,
                           Format format, std::int64_t rows, std::int64_t columns);

  /// A copy of an int8 or sparse_int8 view in either of those formats, with the same values.
  [[nodiscard]] Weight converted(Format format, const Executor& executor = Threads()) const;

  [[nodiscard]] Format format() const noexcept { return format_; }
  [[nodiscard]] std::int64_t rows() const noexcept { return rows_; }
  [[nodiscard]] std::int64_t columns() const noexcept { return columns_; }

  /// Views of `begin` up to `end`. Any offsets work.
  [[nodiscard]] Weight slice_rows(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] Weight slice_columns(std::int64_t begin, std::int64_t end) const;

  /// A view of the same tiles with these additions; this weight must have none yet. Products,
  /// slices and `dequantize` take them into account. What deals in blocks or codes refuses them.
  [[nodiscard]] Weight with(const Additions& additions) const;
  /// The view without additions. Under an input order, it has all the columns that `with` met.
  [[nodiscard]] Weight base() const;
  /// Null if it has none. Their form is private.
  [[nodiscard]] const HeldAdditions* additions() const noexcept { return additions_.get(); }

  /// The rows as a stack of so many equal matrices, for `grouped_linear`. `rows()` is then an
  /// expert's, and a slice cuts every expert alike.
  [[nodiscard]] Weight stacked(std::int64_t experts) const;
  /// The same where expert i has `rows` rows from row `i * row_stride` on.
  [[nodiscard]] Weight stacked(std::int64_t experts, std::int64_t rows,
                               std::int64_t row_stride) const;
  /// 0 unless it is a stack.
  [[nodiscard]] std::int64_t experts() const noexcept { return experts_; }
  [[nodiscard]] Weight expert(std::int64_t index) const;

  /// A view whose stored values are `factor` times these, as NVFP4's scale for a whole tensor
  /// needs. The blocks do not hold the factor: whoever stores them stores `scale()` too. It must be
  /// finite.
  [[nodiscard]] Weight scaled(float factor) const;
  /// The view whose `scale()` is 1.
  [[nodiscard]] Weight unscaled() const;
  [[nodiscard]] float scale() const noexcept { return scale_; }

  /// The size of this view in the public layout. It and `to_blocks` throw an Error when the view's
  /// columns cut through a block. A grouped format's last group may be cut short.
  [[nodiscard]] std::size_t blocks_size() const;
  void to_blocks(std::span<std::uint8_t> blocks, const Executor& executor = Threads()) const;
  /// What `from_codes` takes, of a view that `to_blocks` takes.
  void to_codes(std::span<std::uint8_t> codes, Matrix scales, std::span<std::uint8_t> zero_points,
                const Executor& executor = Threads()) const;

  void dequantize(Matrix values, const Executor& executor = Threads()) const;
  /// Decodes only the given rows, as an embedding does.
  void dequantize_rows(std::span<const std::int64_t> indices, Matrix values,
                       const Executor& executor = Threads()) const;

  /// These two serve quantizers that choose codes themselves, and take a whole weight in a format
  /// with `group_values()`. The first writes each group's grid; the second rounds other values onto
  /// those grids. Both leave out `scale()`.
  void grids(Matrix steps, Matrix origins, const Executor& executor = Threads()) const;
  [[nodiscard]] Weight rounded_from(ConstMatrix values, const Executor& executor = Threads()) const;

  /// All the shared tiles, and where this view lies in them. Their layout is private: store blocks.
  [[nodiscard]] std::span<const std::uint8_t> tiles() const noexcept;
  [[nodiscard]] std::size_t tile_stride() const noexcept { return tile_stride_; }
  [[nodiscard]] std::int64_t first_row() const noexcept { return first_row_; }
  [[nodiscard]] std::int64_t first_column() const noexcept { return first_column_; }
  [[nodiscard]] std::int64_t stored_rows() const noexcept { return stored_rows_; }
  [[nodiscard]] std::int64_t stored_columns() const noexcept { return stored_columns_; }
  /// What products have learnt about views of these tiles.
  [[nodiscard]] ProfileCache& profiles() const noexcept { return *profiles_; }

 private:
  Weight(const char* operation, Format format, std::int64_t rows, std::int64_t columns);

  Format format_;
  std::shared_ptr<const std::uint8_t> tiles_;
  std::shared_ptr<ProfileCache> profiles_;
  std::shared_ptr<const HeldAdditions> additions_;
  std::size_t tiles_size_ = 0;
  std::size_t tile_stride_ = 0;
  std::int64_t first_row_ = 0;
  std::int64_t rows_;
  std::int64_t first_column_ = 0;
  std::int64_t columns_;
  std::int64_t stored_rows_;
  std::int64_t stored_columns_;
  std::int64_t experts_ = 0;
  std::int64_t expert_stride_ = 0;
  float scale_ = 1;
};

}  // namespace packmul
