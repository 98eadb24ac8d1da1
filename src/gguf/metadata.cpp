#include "packmul/gguf.hpp"

namespace packmul::gguf {

// NOLINTNEXTLINE(misc-no-recursion, modernize-use-equals-default): Clang 14 fails on the default.
bool Array::operator==(const Array& other) const { return elements == other.elements; }

void Metadata::set(std::string key, Value value) {
  if (const auto place = places_.find(key); place != places_.end()) {
    entries_[place->second].second = std::move(value);
    return;
  }
  entries_.emplace_back(key, std::move(value));
  places_.emplace(std::move(key), entries_.size() - 1);
}

const Value* Metadata::find(std::string_view key) const {
  const auto place = places_.find(key);
  return place == places_.end() ? nullptr : &entries_[place->second].second;
}

}  // namespace packmul::gguf
