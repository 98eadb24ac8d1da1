#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tiles/int8_geometry.hpp"

namespace packmul {

/// `tile_rows` rows of codes, padded with zeros to whole steps.
class Band {
 public:
  explicit Band(std::int64_t columns);

  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] std::int8_t* row(int index) { return codes_.data() + index * columns_; }
  [[nodiscard]] const std::int8_t* row(int index) const { return codes_.data() + index * columns_; }
  /// For each column, a bit for each row whose code is not zero.
  [[nodiscard]] std::vector<std::uint16_t> masks() const;

 private:
  std::int64_t columns_;
  std::vector<std::int8_t> codes_;
};

/// Fills a record for each chunk. Returns their strips, from whose start distances count.
std::vector<std::uint8_t> pack_sparse(const Band& band, SparseRecord* records);

/// Writes one row's codes in the chunk, which has `columns`: whole steps.
void read_sparse_row(const SparseRecord& record, int lane, int columns, std::int8_t* codes);

/// Writes the chunk as a dense tile holds it.
void expand_sparse(const SparseRecord& record, int columns, std::uint8_t* lines);
/// Writes only the lines of some quads.
void expand_sparse_quads(const SparseRecord& record, std::span<const int> quads,
                         std::uint8_t* lines);

/// Whether all that the record points to lies within `tiles`, and its indices within `columns`.
bool is_sound(const SparseRecord& record, int columns, std::span<const std::uint8_t> tiles);

}  // namespace packmul
