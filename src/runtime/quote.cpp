#include "runtime/quote.hpp"

#include <bit>

namespace packmul {
namespace {

/// Controls, line separators, marks of text direction, and what is no character at all.
bool is_unsafe(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) {
    return first <= code && code <= last;
  };
  return code < ' ' || within(0x7f, 0x9f) || code == 0x61c || within(0x200e, 0x200f) ||
         within(0x2028, 0x202e) || within(0x2066, 0x2069) || within(0xd800, 0xdfff) ||
         code > 0x10ffff;
}

/// The bytes of the first character, or 0 if it is unsafe or not UTF-8.
std::size_t safe_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  const std::size_t length = std::countl_one(first);
  if (length == 0) return is_unsafe(first) ? 0 : 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t code = first & (0x7fU >> length);
  for (const char letter : text.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte >> 6 != 2) return 0;
    code = code << 6 | (byte & 0x3fU);
  }
  constexpr char32_t least_of_length[] = {0, 0, 0x80, 0x800, 0x10000};
  return code < least_of_length[length] || is_unsafe(code) ? 0 : length;
}

}  // namespace

std::string quote(std::string_view text, std::size_t longest) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string quoted = "'";
  std::size_t done = 0;
  while (done < text.size() && done < longest) {
    if (const std::size_t length = safe_length(text.substr(done)); length > 0) {
      quoted += text.substr(done, length);
      done += length;
    } else {
      const auto byte = static_cast<unsigned char>(text[done++]);
      quoted += {'\\', 'x', hex[byte / 16], hex[byte % 16]};
    }
  }
  return quoted + (done < text.size() ? "...'" : "'");
}

}  // namespace packmul
