#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace packmul {

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

/// Aligned to a cache line. A large block lies on huge pages where the system has them, and goes
/// back to the system when freed.
std::shared_ptr<std::uint8_t> allocate_zeroed(std::size_t size);

/// Asks for huge pages under memory that is about to be filled, which then faults in faster.
void prefer_huge_pages(void* memory, std::size_t size) noexcept;

}  // namespace packmul
