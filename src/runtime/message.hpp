#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "packmul/error.hpp"

namespace packmul {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  message.imbue(std::locale::classic());
  (message << ... << parts);
  throw Error(message.str());
}

/// A user's name for something, quoted, shortened, and safe to print.
inline std::string quoted_name(std::string_view name) {
  constexpr std::size_t longest = 40;
  constexpr std::string_view hex = "0123456789abcdef";
  std::string text = "'";
  for (const char letter : name.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte >= ' ' && byte <= '~') {
      text += letter;
    } else {
      text += {'\\', 'x', hex[byte / 16], hex[byte % 16]};
    }
  }
  return text + (name.size() > longest ? "...'" : "'");
}

inline std::string lower_case(std::string_view name) {
  std::string text(name);
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

inline void add_to_list(std::string& list, std::string_view name) {
  if (!list.empty()) list += ", ";
  list += name;
}

}  // namespace packmul
