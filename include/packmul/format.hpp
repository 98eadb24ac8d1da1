#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace packmul {

/// Which values of a grouped format get the same scale when they are quantized.
enum class Scaling : std::uint8_t {
  Group,
  Row,
  Tensor,
  Block,  // 128 x 128
};

enum class ScaleType : std::uint8_t { Float16, BFloat16, Float32, E8M0 };

/// The `group_values()` of a format with one group a row.
inline constexpr int whole_row = 1 << 30;

/// The scales of a grouped format.
struct Grouping {
  int values = 0;
  Scaling scaling = Scaling::Group;
  ScaleType scale_type = ScaleType::Float32;
  bool has_zero_points = false;

  bool operator==(const Grouping&) const = default;
};

/// A way to store weights, such as "q4_k". Cheap to copy.
class Format {
 public:
  /// Takes a name in any case. An unknown one throws an Error that lists the near names.
  ///
  /// A grouped format's options follow its name: `_g64`, `_row`, `_tensor` or `_block`, and then
  /// `_f16`, `_bf16` or `_f32`.
  explicit Format(std::string_view name);

  /// With the options that are not the default.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string_view base_name() const noexcept;
  /// A row's length must be a multiple of this.
  [[nodiscard]] int block_values() const noexcept;
  [[nodiscard]] int block_bytes() const noexcept;
  /// Bits a weight, the scales of blocks and groups included.
  [[nodiscard]] double bits() const noexcept;
  [[nodiscard]] int code_bits() const noexcept;
  /// So many neighbours share a grid of values, `origin + step * level`. It is 0 for floats,
  /// codebooks and `has_row_scales()`.
  [[nodiscard]] int group_values() const noexcept;
  /// The levels that quantizers use, in rising order. Floats and codebooks have none.
  [[nodiscard]] std::vector<float> levels() const;
  /// True for int8 and sparse_int8, whose blocks are single codes under a float32 for each row.
  [[nodiscard]] bool has_row_scales() const noexcept;
  /// Whether a row is a run of groups, of which the last may be short. `row_bytes` then gives the
  /// size, and a block counts as one value.
  [[nodiscard]] bool is_grouped() const noexcept { return groups_.values > 0; }
  [[nodiscard]] const Grouping& groups() const noexcept { return groups_; }
  /// Whether the size depends on the values. Sizes here are then those of the dense format.
  [[nodiscard]] bool is_sparse() const noexcept;
  /// The public bytes of a row.
  [[nodiscard]] std::int64_t row_bytes(std::int64_t columns) const noexcept;
  /// The place in the table of formats, whatever the options. It may change between releases: store
  /// the name.
  [[nodiscard]] std::size_t index() const noexcept { return index_; }

  bool operator==(const Format&) const = default;

 private:
  std::size_t index_ = 0;
  Grouping groups_;
};

/// Each with its default options.
std::vector<Format> formats();

}  // namespace packmul
