#pragma once

// All that packmul asks of the operating system.

#include <cstddef>
#include <cstdint>
#include <memory>

namespace packmul {

/// Aligned to a cache line. A large block lies on huge pages where the system has them, and goes
/// back to the system when freed.
std::shared_ptr<std::uint8_t> allocate_zeroed(std::size_t size);

int usable_processors() noexcept;

/// Linux lets a process use the AMX registers only after it has asked. False if it may not.
bool request_amx() noexcept;

/// How many forks lie between the process that first called this and the present one.
int fork_depth() noexcept;

}  // namespace packmul
