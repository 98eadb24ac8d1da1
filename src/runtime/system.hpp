#pragma once

// All that packmul asks of the operating system, but for files (file.hpp).

#include <cstddef>
#include <cstdint>
#include <memory>

namespace packmul {

/// Aligned to a cache line. A large block lies on huge pages where the system has them, and goes
/// back to the system when freed.
std::shared_ptr<std::uint8_t> allocate_zeroed(std::size_t size);

/// Asks for huge pages under memory that is about to be filled, which then faults in faster.
void prefer_huge_pages(void* memory, std::size_t size) noexcept;

int usable_processors() noexcept;

/// Linux lets a process use the AMX registers only after it has asked. False if it may not.
bool request_amx() noexcept;

/// How many forks lie between the process that first called this and the present one.
int fork_depth() noexcept;

}  // namespace packmul
