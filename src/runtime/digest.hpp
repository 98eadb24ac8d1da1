#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace packmul {

/// A 64-bit hash of a stream of bytes, however that is cut into pieces. It tells the files of one
/// save from those of another, and is no defence against forgery.
class Digest {
 public:
  void add(std::span<const std::uint8_t> bytes) noexcept;

  /// The version of the hash, a dash and 16 hex digits. Its length never changes.
  [[nodiscard]] std::string text() const;

 private:
  std::uint64_t state_ = 0;
  std::uint64_t size_ = 0;
  std::array<std::uint8_t, 8> unfinished_word_{};
};

}  // namespace packmul
