#pragma once

// What the decoders of all layout families share. A processor and a GPU compile the same decoders,
// and differ in their `Machine`: a few operations on words, which plain_machine.hpp describes.
//
// GPU code cannot index a constant that lives outside its function, hence the local copies.

#include <cstdint>

#include "tiles/geometry.hpp"

#ifdef __CUDACC__
#define PACKMUL_DEVICE __device__ __forceinline__
#define PACKMUL_UNROLLED _Pragma("unroll")
#elif defined(PACKMUL_EMULATED_GPU)
#define PACKMUL_DEVICE inline
#define PACKMUL_UNROLLED
#else
#define PACKMUL_DEVICE [[gnu::always_inline]] inline
#define PACKMUL_UNROLLED _Pragma("GCC unroll 32")
#endif

namespace packmul::steps {

/// One step of some neighbouring rows, from `lane` on. Their number divides `lane`.
struct Place {
  const std::uint8_t* tile;
  unsigned lane;
  unsigned step;
  const GroupedHead& head;
  /// The words of `table_of<L>`, wherever they are quick to read.
  const std::uint32_t* table;
};

/// A number of `Size` bytes for each of some rows.
template <int Size, int Rows>
struct alignas(Size* Rows) Lanes {
  using Unit =
      std::conditional_t<(Size * Rows >= 4), std::uint32_t,
                         std::conditional_t<Size * Rows == 2, std::uint16_t, std::uint8_t>>;
  Unit units[Size * Rows / sizeof(Unit)];

  PACKMUL_DEVICE std::uint32_t operator[](int row) const {
    return units[row * Size / 4] >> (row * Size % 4 * 8) & (~0U >> (32 - 8 * Size));
  }
};

/// Of the 16 numbers at `numbers`.
template <class Machine, int Size, int Rows>
PACKMUL_DEVICE void load(Lanes<Size, Rows>& lanes, const std::uint8_t* numbers, unsigned lane) {
  lanes = Machine::template load<Lanes<Size, Rows>>(numbers + Size * lane);
}

/// Eight unsigned codes, a byte each.
struct Eight {
  std::uint32_t quads[2];
};

/// value = (code - zero) * scale + offset
struct GroupScale {
  float scale;
  int zero;
  float offset = 0;
};

/// Decoders take each step of a wider group for a group of its own.
template <Layout L>
inline constexpr int groups_in_step = L.group < step_columns ? step_columns / L.group : 1;

/// Decoders give a table's levels as codes, counted from -128.
inline constexpr int table_zero = 128;

template <Layout L>
PACKMUL_DEVICE const std::uint8_t* record_at(const std::uint8_t* records, unsigned step) {
  constexpr RecordGeometry place = geometry<L>;
  return records + step / (place.record_columns / step_columns) * std::int64_t{place.record_bytes};
}

template <Layout L>
PACKMUL_DEVICE unsigned step_in_record(unsigned step) {
  constexpr unsigned steps = geometry<L>.record_columns / step_columns;
  return step % steps;
}

/// Puts a quad together from the words that `word_of(line)` gives.
template <int Bits, int Quads, class WordOf>
PACKMUL_DEVICE std::uint32_t join_pieces(int quad, WordOf word_of) {
  constexpr Packing<Bits, Quads> places = packing<Bits, Quads>;
  std::uint32_t numbers = 0;
  PACKMUL_UNROLLED
  for (int i = 0; i < places.most_pieces; ++i) {
    const Piece piece = places.pieces[quad][i];
    numbers |= word_of(piece.line) >> piece.shift & piece.mask * each_byte;
  }
  return numbers;
}

/// One of `Count` quads from `First` on, chosen at run time, so no register is indexed by it.
template <class Machine, int Rows, int Bits, int Quads, int First = 0, int Count = Quads>
class ChosenQuad {
 public:
  PACKMUL_DEVICE void open(const std::uint8_t* lines, unsigned lane, unsigned chosen) {
    quad_ = First + chosen;
    if constexpr (is_whole) lines += quad_ / (8 / Bits) * line_bytes;
    PACKMUL_UNROLLED
    for (int i = 0; i < line_count; ++i) load<Machine>(lines_[i], lines + i * line_bytes, lane);
  }

  [[nodiscard]] PACKMUL_DEVICE std::uint32_t operator[](int row) const {
    if constexpr (is_whole) {
      return lines_[0][row] >> (quad_ % (8 / Bits) * Bits) & ((1U << Bits) - 1) * each_byte;
    } else {
      std::uint32_t numbers = 0;
      PACKMUL_UNROLLED
      for (unsigned quad = First; quad < unsigned{First + Count}; ++quad) {
        const auto one = join_pieces<Bits, Quads>(quad, [&](int i) { return lines_[i][row]; });
        numbers = quad == unsigned{First} || quad_ == quad ? one : numbers;
      }
      return numbers;
    }
  }

 private:
  static constexpr bool is_whole = 8 % Bits == 0;
  static constexpr int line_count = is_whole ? 1 : Quads * Bits / 8;

  Lanes<4, Rows> lines_[line_count];
  unsigned quad_;
};

/// Stands in for a member that a layout lacks.
struct Absent {};

}  // namespace packmul::steps
