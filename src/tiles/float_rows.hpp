#pragma once

#include <cmath>

#include "formats/half.hpp"
#include "tiles/row_words.hpp"

namespace packmul::rows {

/// A float32 column is a line. A float16 column is half a line, ready to convert. bfloat16 columns
/// pair up in a line, ready for the bfloat16 dot product.
template <Family F>
struct FloatRows {
  using Bits = std::conditional_t<F == Family::Float32, std::uint32_t, std::uint16_t>;
  static constexpr Index size = sizeof(Bits);

  static Index place(int lane, Index column) {
    if (F != Family::BFloat16) return (column * tile_rows + lane) * size;
    return (column >> 1) * line_bytes + 4 * lane + 2 * (column & 1);
  }

  static float widen(Bits bits) {
    if constexpr (F == Family::Float32) {
      return std::bit_cast<float>(bits);
    } else {
      return F == Family::Float16 ? half_to_float(bits) : bfloat_to_float(bits);
    }
  }

  static Bits narrow(float value) {
    if constexpr (F == Family::Float32) {
      return std::bit_cast<Bits>(value);
    } else {
      return F == Family::Float16 ? float_to_half(value) : float_to_bfloat(value);
    }
  }

  static void pack(const std::uint8_t* bytes, std::uint8_t* tile, int lane, Index begin,
                   Index end) {
    for (Index column = begin; column < end; ++column, bytes += size) {
      std::memcpy(tile + place(lane, column), bytes, size);
    }
  }

  static void unpack(const std::uint8_t* tile, int lane, Index begin, Index end,
                     std::uint8_t* bytes) {
    for (Index column = begin; column < end; ++column, bytes += size) {
      std::memcpy(bytes, tile + place(lane, column), size);
    }
  }

  static bool encode(const float* values, const float* /*weights*/, std::uint8_t* tile, int lane,
                     Index begin, Index end) {
    for (Index column = begin; column < end; ++column, ++values) {
      const Bits bits = narrow(*values);
      if (std::isinf(widen(bits))) return false;
      write(tile + place(lane, column), bits);
    }
    return true;
  }
};

}  // namespace packmul::rows
