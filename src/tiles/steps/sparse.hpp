#pragma once

// The decoder of one row of a sparse record. tiles/int8_geometry.hpp describes the strips.

#include "tiles/int8_geometry.hpp"
#include "tiles/steps/parts.hpp"

namespace packmul::steps {

/// Byte `i` of `codes` is signed, and stands for column `4 * byte i of indices + i` of the chunk.
/// Unused places have a code of zero, and may share their column with another.
struct SparseQuad {
  std::uint32_t indices;
  std::uint32_t codes;

  [[nodiscard]] PACKMUL_DEVICE int column(int i) const {
    return static_cast<int>(indices >> (8 * i) & 0xFFU) * 4 + i;
  }

  [[nodiscard]] PACKMUL_DEVICE std::int8_t code(int i) const {
    return static_cast<std::int8_t>(codes >> (8 * i));
  }
};

template <class Machine>
class SparseRow {
 public:
  PACKMUL_DEVICE SparseRow(const SparseRecord& record, int lane) : shape_(shape_of(record.shape)) {
    const int strip = lane / shape_.height;
    int before = 0;
    PACKMUL_UNROLLED
    for (int i = 0; i < tile_rows; ++i) before += i < strip ? record.batches[i] : 0;
    batches_ = reinterpret_cast<const std::uint8_t*>(&record) + record.distance +
               before * shape_.batch_bytes;
    quads_ = record.batches[strip] * shape_.quads;
    row_ = lane % shape_.height;
  }

  [[nodiscard]] PACKMUL_DEVICE int quads() const { return quads_; }

  [[nodiscard]] PACKMUL_DEVICE SparseQuad quad(int index) const {
    const int place = index & (shape_.quads - 1);
    const std::uint8_t* batch = batches_ + (index >> (shape_.quads / 2)) * shape_.batch_bytes;
    const auto word_at = [&](int byte) {
      return Machine::template load<std::uint32_t>(batch + byte);
    };
    const std::uint32_t indices = word_at(shape_.whole_quads ? 0 : 4 * place);
    return {shape_.whole_quads ? (indices >> (8 * place) & 0xFFU) * each_byte : indices,
            word_at(shape_.index_bytes + 4 * (place * shape_.height + row_))};
  }

 private:
  template <unsigned Index = 0>
  PACKMUL_DEVICE static StripShape shape_of(std::uint64_t index) {
    constexpr StripShape shape = strip_shapes[Index];
    static_assert(shape.quads == 1 << (shape.quads / 2));
    if constexpr (Index + 1 < unsigned{strip_shape_count}) {
      if (index != Index) return shape_of<Index + 1>(index);
    }
    return shape;
  }

  StripShape shape_;
  const std::uint8_t* batches_;
  int quads_;
  int row_;
};

}  // namespace packmul::steps
