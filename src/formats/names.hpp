#pragma once

// Between a format's full name and its place in the table with its options.

#include <cstddef>
#include <string>
#include <string_view>

#include "packmul/format.hpp"

namespace packmul {

struct NamedFormat {
  std::size_t index;
  Grouping groups;
};

NamedFormat parse_format(std::string_view name);
std::string format_name(const NamedFormat& format);

}  // namespace packmul
