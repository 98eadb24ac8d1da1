#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace packmul {

/// Text from a file or a path, in quotes, as valid UTF-8 that cannot act on a terminal. Letters of
/// any script stay as they are. Past `longest` bytes it is shortened.
std::string quote(std::string_view text, std::size_t longest = 200);

inline constexpr std::size_t longest_path = 4096;

}  // namespace packmul
