#pragma once

// From codes and scales, or a matrix of floats, to pieces of rows in float32.

#include "kernels/convert.hpp"
#include "kernels/operands/interface.hpp"
#include "quantize/code_rounding.hpp"

namespace packmul::PACKMUL_ISA {

/// A piece is padded with zeros to a multiple of this.
inline constexpr int piece_unit = 64;

PACKMUL_INLINE int padded_piece(int count) { return (count + piece_unit - 1) & -piece_unit; }

/// Each word's low nibble is one of `lanes` in a row.
PACKMUL_INLINE U32 read_nibbles(const std::uint8_t* from) {
  U32 lane{};
  PACKMUL_UNROLL
  for (int i = 0; i < lanes; ++i) lane[i] = i;
  U32 words = lanes < 8 ? U32{} + read<std::uint16_t>(from) : broadcast_word(from);
  if constexpr (lanes > 8) words = lane < 8U ? words : broadcast_word(from + 4);
  return words >> (lane % 8 * 4);
}

/// Reads the same columns of one row after another.
class PieceReader {
 public:
  /// `first_column` is a multiple of `piece_unit`.
  PieceReader(const Side& side, std::int64_t first_column, int count)
      : side_(side), first_column_(first_column), count_(count), padded_(padded_piece(count)) {
    if (side.floats.data != nullptr) return;
    const Operand& operand = side.operand;
    const int shift = operand.code_type == CodeType::E2M1 ? 1 : 0;
    codes_ = operand.codes + (first_column >> shift);
    row_bytes_ = (operand.columns + shift) >> shift;
    bytes_ = (count + shift) >> shift;
    scale_stride_ = (operand.columns - 1) / operand.block_columns + 1;
    first_scale_ = first_column / operand.block_columns;
    scale_count_ =
        static_cast<int>((first_column + count - 1) / operand.block_columns - first_scale_ + 1);
    const CodeFacts& facts = code_facts[static_cast<int>(operand.code_type)];
    // Small floats are decoded as if they were float16, with its bias.
    unit_ = side.unit * static_cast<float>(1 << (14 + facts.least_exponent));
    if (operand.code_type == CodeType::E2M1) unit_ = side.unit;
    if (operand.code_type == CodeType::Int8) unit_ = side.unit / 64;
    for (int i = 0; i < padded_; i += lanes) write(scales_ + i, splat(1.0F));
  }

  void read_row(std::int64_t row, float* values) {
    if (side_.floats.data != nullptr) return read_floats(row, values);
    if (side_.applies_scales && (row < scaled_from_ || row >= scaled_to_)) read_scales(row);
    const std::uint8_t* codes = codes_ + row * row_bytes_;
    // No hardware foresees a short piece of each row.
    prefetch<2 * line_bytes>(codes, rows_ahead * row_bytes_);
    if (bytes_ > 2 * line_bytes) prefetch<2 * line_bytes>(codes, rows_ahead * row_bytes_ + 128);
    std::uint8_t whole[span_columns];
    if (count_ < padded_) {
      __builtin_memset(whole, 0, sizeof whole);
      __builtin_memcpy(whole, codes, bytes_);
      codes = whole;
    }
    decode(codes, values);
    for (int i = count_; i < padded_; ++i) values[i] = 0;
  }

 private:
  static constexpr int rows_ahead = 8;

  void read_floats(std::int64_t row, float* values) const {
    const ConstMatrix& matrix = side_.floats;
    const std::int64_t element = row * matrix.row_stride + first_column_ * matrix.column_stride;
    const int size = matrix.type == DType::Float32 ? 4 : 2;
    widen({static_cast<const std::uint8_t*>(matrix.data) + element * size, count_, matrix.type,
           matrix.column_stride},
          values);
    for (int i = count_; i < padded_; ++i) values[i] = 0;
  }

  /// Gives each column its scale.
  void read_scales(std::int64_t row) {
    const Operand& operand = side_.operand;
    const std::int64_t block_row = operand.block_rows == 1 ? row : row / operand.block_rows;
    scaled_from_ = block_row * operand.block_rows;
    scaled_to_ = scaled_from_ + operand.block_rows;
    const std::int64_t first = block_row * scale_stride_ + first_scale_;
    const std::int64_t width = operand.block_columns;
    alignas(line_bytes) float narrow[span_columns];
    float* distinct = width == 1 ? scales_ : narrow;
    if (operand.scale_type == BlockScale::Float32) {
      __builtin_memcpy(distinct, static_cast<const float*>(operand.scales) + first,
                       scale_count_ * sizeof(float));
    } else {
      const std::uint8_t* bytes = static_cast<const std::uint8_t*>(operand.scales) + first;
      prefetch<line_bytes>(bytes, rows_ahead * scale_stride_);
      // Only the very last scales cannot be read in whole vectors.
      std::uint8_t last[span_columns];
      if (scaled_to_ >= operand.rows || scale_stride_ < lanes) {
        __builtin_memset(last, 0, sizeof last);
        __builtin_memcpy(last, bytes, scale_count_);
        bytes = last;
      }
      for (int i = 0; i < scale_count_; i += lanes) {
        write(distinct + i,
              CodeRounding<F32, I32, U32>::scale_values(operand.scale_type, read_bytes(bytes + i)));
      }
    }
    if (width == 1) return;
    std::int64_t end = (first_scale_ + 1) * width - first_column_;
    for (int i = 0, column = 0; i < scale_count_; ++i, end += width) {
      const auto stop = static_cast<int>(smaller<std::int64_t>(end, count_));
      for (; column < stop; column += lanes) write(scales_ + column, splat(distinct[i]));
      column = stop;
    }
  }

  void decode(const std::uint8_t* codes, float* values) const {
    const auto for_each = [&, count = padded_, unit = unit_](auto levels) PACKMUL_INLINE_LAMBDA {
      for (int i = 0; i < count; i += lanes)
        write(values + i, levels(i) * unit * read<F32>(scales_ + i));
    };
    const auto six_bits = [&](int shift) PACKMUL_INLINE_LAMBDA {
      for_each([&](int i) PACKMUL_INLINE_LAMBDA {
        const HalfU16 bits = read_bytes_as_shorts(codes + i);
        return widen_halves((bits & 31) << shift | (bits & 32) << 10);
      });
    };
    switch (side_.operand.code_type) {
      case CodeType::E4M3:
        return for_each([&](int i) PACKMUL_INLINE_LAMBDA {
          // A copy of the sign lands in the exponent's top bit, which only NaN may set.
          const HalfU16 bits = (read_bytes_as_shorts(codes + i) << 7) & 0xBFFF;
          return widen_halves(bits | ((bits + 0x80) & 0x4000));
        });
      case CodeType::E5M2:
        return for_each([&](int i) PACKMUL_INLINE_LAMBDA {
          return widen_halves(read_bytes_as_shorts(codes + i) << 8);
        });
      case CodeType::E2M3:
        return six_bits(7);
      case CodeType::E3M2:
        return six_bits(8);
      case CodeType::E2M1:
        return for_each([&](int i) PACKMUL_INLINE_LAMBDA {
          static constexpr float levels[]{0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                          -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
          return look_up_floats(levels, read_nibbles(codes + i / 2));
        });
      case CodeType::Int8:
        return for_each(
            [&](int i) PACKMUL_INLINE_LAMBDA { return to_floats(read_signed_bytes(codes + i)); });
    }
  }

  const Side& side_;
  std::int64_t first_column_;
  int count_;
  int padded_;
  const std::uint8_t* codes_ = nullptr;
  std::int64_t row_bytes_ = 0;
  int bytes_ = 0;
  float unit_ = 1;
  std::int64_t scale_stride_ = 0;
  std::int64_t first_scale_ = 0;
  int scale_count_ = 0;
  /// The rows that `scales_` serves.
  std::int64_t scaled_from_ = 0;
  std::int64_t scaled_to_ = 0;
  alignas(line_bytes) float scales_[span_columns + tile_rows];
};

inline void decode_piece(const Operand& operand, std::int64_t row, std::int64_t first_column,
                         int count, float* values) {
  const Side side{operand, {nullptr, 0, 0, DType::Float32, 0, 1}, false, true, 1};
  PieceReader(side, first_column, count).read_row(row, values);
}

}  // namespace packmul::PACKMUL_ISA
