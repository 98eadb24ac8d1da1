#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace packmul {

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

template <class T>
std::span<const std::byte> bytes_of(const T& object) {
  return std::as_bytes(std::span(&object, 1));
}

/// Aligned to a cache line. A large block lies on huge pages where the system has them, and goes
/// back to the system when freed.
std::shared_ptr<std::uint8_t> allocate_zeroed(std::size_t size);

/// The same for blocks that are streamed and mostly last long. They lie one after another, so that
/// small ones share huge pages.
std::shared_ptr<std::uint8_t> allocate_tiles(std::size_t size);

/// Asks for huge pages under memory that is about to be filled, which then faults in faster.
void prefer_huge_pages(void* memory, std::size_t size) noexcept;

}  // namespace packmul
