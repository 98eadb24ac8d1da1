#pragma once

// Codebook look-ups in registers. One permutation finds a byte of 64 entries among 128, so even a
// book of 2,048 takes fewer instructions than a load for each entry.

#include "kernels/decode/codebook.hpp"
#include "kernels/simd/avx512_lookups.hpp"

namespace packmul::PACKMUL_ISA {

/// A book's entries of up to 16 bits, as a plane of low bytes and one of high bytes.
template <int Count>
struct alignas(line_bytes) BytePlanes {
  std::uint8_t bytes[2][Count];
};

template <CodebookLayout C>
inline constexpr auto codebook_planes = [] {
  BytePlanes<(1 << C.index_bits)> planes{};
  for (int index = 0; index < 1 << C.index_bits; ++index) {
    planes.bytes[0][index] = codebook_entry<C>(index) & 0xFF;
    planes.bytes[1][index] = codebook_entry<C>(index) >> 8;
  }
  return planes;
}();

/// For indices with a code in their low bits, and its flag in the bit `FlagBit`.
template <Layout L, int FlagBit>
alignas(line_bytes) inline constexpr CodeTable flagged_code_table = [] {
  CodeTable table{};
  for (int i = 0; i < vector_bytes; ++i) {
    const int code = i % (1 << entry_code_bits<L.codebook>);
    table.codes[i] = L.table[code + (i >> FlagBit & 1) * 8] + zero_code<L>;
  }
  return table;
}();

/// Stands in for `CodebookStep` on a processor with VBMI.
template <Layout L>
class PermutedStep {
 public:
  PACKMUL_INLINE void open(const std::uint8_t* __restrict record, int step,
                           Words (&subs)[step_groups<L>]) {
    flags_ = read_flags<L>(record, step, subs).part[0];
  }

  /// Eight lines of indices at a time, which share the loads of the book and hide the latency.
  PACKMUL_INLINE static void look_up_span(const std::uint8_t* __restrict record,
                                          PermutedStep* __restrict steps) {
    PACKMUL_UNROLL
    for (int line = 0; line < lines; ++line) {
      U32 planes[span_steps][2];
      U32 pages[span_steps];
      PACKMUL_UNROLL
      for (int step = 0; step < span_steps; ++step) {
        const auto low = read<U32>(step_at<L>(record, step) + line * line_bytes);
        planes[step][0] = planes[step][1] = low;
        pages[step] = low >> 7 & each_byte;
        if constexpr (L.codebook.index_bits > 8)
          pages[step] |= read_high_indices<L>(record, step * lines + line).part[0] << 1;
      }
      look_up_pages(planes, pages);
      PACKMUL_UNROLL
      for (int step = 0; step < span_steps; ++step) steps[step].keep(line, planes[step]);
    }
  }

  class Reader {
   public:
    PACKMUL_INLINE explicit Reader(const PermutedStep& step) : step_(step) {}

    [[nodiscard]] PACKMUL_INLINE Words quad(int index) const { return filled(step_.codes(index)); }

   private:
    const PermutedStep& step_;
  };

 private:
  static constexpr int lines = index_quads(L);
  static constexpr int code_bits = entry_code_bits<L.codebook>;
  static constexpr int page_entries = 2 * vector_bytes;

  /// Each byte is an index until the turn of its page, and part of an entry from then on.
  PACKMUL_INLINE static void look_up_pages(U32 (&planes)[span_steps][2],
                                           const U32 (&pages)[span_steps]) {
    U32 number{};
#pragma GCC unroll 2
    for (int first = 0; first < 1 << L.codebook.index_bits; first += page_entries) {
      U32 page[2][2];
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) {
        page[i / 2][i % 2] =
            read<U32>(&codebook_planes<L.codebook>.bytes[i / 2][first + i % 2 * vector_bytes]);
      }
      PACKMUL_UNROLL
      for (int step = 0; step < span_steps; ++step) {
        const __mmask64 is_here = equal_bytes(pages[step], number);
        planes[step][0] = look_up_some_bytes(page[0], planes[step][0], is_here);
        planes[step][1] = look_up_some_bytes(page[1], planes[step][1], is_here);
      }
      number += each_byte;
    }
  }

  /// A quad's codes must lie in one vector. With 2 bits they have a byte, and with 3 a short.
  PACKMUL_INLINE void keep(int line, const U32 (&planes)[2]) {
    constexpr std::uint32_t even = 0x00FF00FF;
    entries_[2 * line] = code_bits == 2 ? planes[0] : (planes[0] & even) | (planes[1] << 8 & ~even);
    entries_[2 * line + 1] =
        code_bits == 2 ? planes[1] : (planes[0] >> 8 & even) | (planes[1] & ~even);
  }

  [[nodiscard]] PACKMUL_INLINE U32 codes(int quad) const {
    const int first_bit = code_bits == 2 ? quad / 2 * 8 : quad / 2 % 2 * 16;
    const U32 codes = pick_bit_fields(entries_[(code_bits == 2 ? 0 : quad / 4 * 2) + quad % 2],
                                      first_bit * each_byte + code_bits * 0x03020100U);
    // A table for each bit that the flag may have in an index lets several quads share a shift.
    constexpr int places = 6 - code_bits;
    U32 flags = flags_;
    int bit = code_bits;
    if constexpr (has_flag_lines(L)) {
      const int stored = quad / 2 + quad % 2 * 4;
      const int shift = code_bits - stored / places * places;
      flags = shift >= 0 ? flags << shift : flags >> -shift;
      bit = stored + shift;
    } else if constexpr (L.codebook.flags == Flags::EachEight) {
      flags = pick_bytes(flags, quad / 2 * each_byte);
    }
    constexpr const CodeTable* tables[]{&flagged_code_table<L, 2>, &flagged_code_table<L, 3>,
                                        &flagged_code_table<L, 4>, &flagged_code_table<L, 5>};
    constexpr std::uint32_t of_code = ((1 << code_bits) - 1) * each_byte;
    return look_up_bytes(read<U32>(tables[bit - 2]->codes), merge_bits(of_code, codes, flags));
  }

  U32 flags_;
  U32 entries_[2 * lines];
};

}  // namespace packmul::PACKMUL_ISA
