#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace packmul {

/// A way to store weights, such as "q4_k". Cheap to copy.
class Format {
 public:
  /// Takes a name in any case. An unknown one throws an Error that lists the near names.
  explicit Format(std::string_view name);

  [[nodiscard]] std::string_view name() const noexcept;
  /// A row's length must be a multiple of this.
  [[nodiscard]] int block_values() const noexcept;
  [[nodiscard]] int block_bytes() const noexcept;
  /// Bits a weight, the scales of blocks included.
  [[nodiscard]] double bits() const noexcept { return 8.0 * block_bytes() / block_values(); }
  /// So many neighbours share a grid of values, `origin + step * level`. It is 0 for floats,
  /// codebooks and scales of whole rows.
  [[nodiscard]] int group_values() const noexcept;
  /// The levels that quantizers use, in rising order. Floats and codebooks have none.
  [[nodiscard]] std::vector<int> levels() const;
  /// True for int8 and sparse_int8, whose blocks are single codes under a float32 for each row.
  [[nodiscard]] bool has_row_scales() const noexcept;
  /// Whether the size depends on the values. Sizes here are then those of the dense format.
  [[nodiscard]] bool is_sparse() const noexcept;
  /// The public bytes of a row.
  [[nodiscard]] std::int64_t row_bytes(std::int64_t columns) const noexcept;
  /// The place in `formats()`. It may change between releases: store the name.
  [[nodiscard]] std::size_t index() const noexcept { return index_; }

  bool operator==(const Format&) const = default;

 private:
  std::size_t index_ = 0;
};

std::vector<Format> formats();

}  // namespace packmul
