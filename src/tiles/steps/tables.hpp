#pragma once

// The tables that decoders look numbers up in.

#include <bit>

#include "tiles/codebook_entries.hpp"
#include "tiles/integer_layout.hpp"
#include "tiles/steps/parts.hpp"

namespace packmul::steps {

/// Up to 16 codes, four to a word.
struct NibbleTable {
  int size;
  std::uint32_t words[4];
};

/// Entries of eight values have 2-bit codes. Their flag comes right above, which halves the table.
consteval int flag_bit(const Layout& layout) { return layout.codebook.entry_values == 8 ? 2 : 3; }

consteval NibbleTable nibble_table(const Layout& layout) {
  const int half = 1 << flag_bit(layout);
  NibbleTable table{2 * half, {}};
  for (int i = 0; i < table.size; ++i) {
    const auto code = static_cast<unsigned>(layout.table[i % half + i / half * 8] + table_zero);
    table.words[i / 4] |= code << (i % 4 * 8);
  }
  return table;
}

template <Layout L>
consteval auto make_table() {
  if constexpr (L.family == Family::Codebook) {
    return codebook_entries<L.codebook>;
  } else if constexpr (has_float_table<L>) {
    return std::bit_cast<Entries<16>>(float_table<L.element>.levels);
  } else {
    return Entries<1>{};
  }
}

/// A codebook's entries, or the bits of levels that are no integers.
template <Layout L>
inline constexpr auto table_of = make_table<L>();

}  // namespace packmul::steps
