#include "gguf/keys.hpp"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <type_traits>

#include "runtime/message.hpp"
#include "runtime/quote.hpp"

namespace packmul::gguf {
namespace {

constexpr std::uint32_t default_alignment = 32;

template <class T>
constexpr bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;

}  // namespace

std::optional<std::uint64_t> integer_at(const Metadata& metadata, std::string_view key,
                                        std::uint64_t least, std::uint64_t most) {
  const Value* value = metadata.find(key);
  if (value == nullptr) return std::nullopt;
  return std::visit(
      [&]<class T>(const T& number) -> std::uint64_t {
        std::string found = "another type";
        if constexpr (is_integer<T>) {
          if (!std::cmp_less(number, least) && !std::cmp_greater(number, most)) return number;
          found = std::to_string(number);
        }
        fail("key ", quote(key), " must be an integer from ", least, " to ", most, ", not ", found,
             ".");
      },
      *value);
}

std::optional<std::vector<std::int64_t>> as_shape(const Value& value) {
  const auto* array = std::get_if<Array>(&value);
  if (array == nullptr) return std::nullopt;
  return std::visit(
      []<class T>(const std::vector<T>& sizes) -> std::optional<std::vector<std::int64_t>> {
        if constexpr (is_integer<T>) {
          return std::vector<std::int64_t>(sizes.begin(), sizes.end());
        } else {
          return std::nullopt;
        }
      },
      array->elements);
}

std::uint32_t alignment_of(const Metadata& metadata) {
  return integer_at(metadata, alignment_key, 1, max_alignment).value_or(default_alignment);
}

std::uint64_t count_parts(const Metadata& metadata) {
  return std::max<std::uint64_t>(1,
                                 integer_at(metadata, split_count_key, 0, max_parts).value_or(1));
}

bool has_shared_save_id(const Metadata& first) {
  const auto count = std::ranges::find(first, split_count_key, &Metadata::Entry::first);
  return std::ranges::find(count, first.end(), save_id_key, &Metadata::Entry::first) != first.end();
}

std::string part_suffix(std::uint64_t number, std::uint64_t count) {
  char suffix[64];
  std::snprintf(suffix, sizeof suffix, "-%05" PRIu64 "-of-%05" PRIu64 ".gguf", number + 1, count);
  return suffix;
}

std::optional<std::string> scale_name(std::string_view name) {
  constexpr std::string_view weight = "weight";
  if (name != weight && !name.ends_with(".weight")) return std::nullopt;
  return std::string(name.substr(0, name.size() - weight.size())) + "scale";
}

}  // namespace packmul::gguf
