#pragma once

// Codebooks in the form that all decoders of tiles read.

#include <cstdint>

#include "formats/codebook_codec.hpp"
#include "tiles/geometry.hpp"

namespace packmul {

template <int Count>
struct Entries {
  std::uint32_t words[Count];
};

/// An entry's first quad is in the low nibbles of a word, and any second in the high ones.
template <CodebookLayout C>
alignas(line_bytes) inline constexpr auto codebook_entries = [] {
  Entries<(1 << C.index_bits)> entries{};
  for (int index = 0; index < 1 << C.index_bits; ++index) {
    for (int i = 0; i < C.entry_values; ++i) {
      entries.words[index] |= codebook_code<C>(index, i) << (i % 4 * 8 + i / 4 * 4);
    }
  }
  return entries;
}();

}  // namespace packmul
