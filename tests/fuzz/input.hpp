#pragma once

#include <string_view>

namespace packmul::fuzz {

/// An input is one file, or the two parts of a split model with this between them.
inline constexpr std::string_view part_separator = "<next part>";

}  // namespace packmul::fuzz
