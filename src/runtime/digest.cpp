#include "runtime/digest.hpp"

#include <bit>
#include <cinttypes>
#include <cstdio>
#include <cstring>

namespace packmul {
namespace {

constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;

/// Each step can be undone, so a change to one word always shows. Only the last line depends on
/// the state, which lets the processor overlap the rest.
std::uint64_t absorb(std::uint64_t state, std::uint64_t word) {
  word = (word ^ word >> 32) * golden_ratio;
  word = (word ^ word >> 29) * golden_ratio;
  return (std::rotl(state, 27) + 1 + (word ^ word >> 32)) * golden_ratio;
}

std::uint64_t word_at(const std::uint8_t* bytes) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

}  // namespace

void Digest::add(std::span<const std::uint8_t> bytes) noexcept {
  std::uint64_t state = state_;
  std::size_t filled = size_ % 8;
  size_ += bytes.size();
  while (!bytes.empty()) {
    if (filled == 0 && bytes.size() >= 8) {
      state = absorb(state, word_at(bytes.data()));
      bytes = bytes.subspan(8);
      continue;
    }
    unfinished_word_[filled] = bytes[0];
    bytes = bytes.subspan(1);
    filled = (filled + 1) % 8;
    if (filled == 0) {
      state = absorb(state, word_at(unfinished_word_.data()));
      unfinished_word_ = {};
    }
  }
  state_ = state;
}

std::string Digest::text() const {
  const std::uint64_t hash = absorb(absorb(state_, word_at(unfinished_word_.data())), size_);
  char text[32];
  std::snprintf(text, sizeof text, "1-%016" PRIx64, hash);
  return text;
}

}  // namespace packmul
