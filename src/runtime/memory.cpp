#include "runtime/memory.hpp"

#include <cstring>
#include <new>

#include "runtime/system.hpp"

namespace packmul {
namespace {

constexpr std::align_val_t cache_line{64};

// AddressSanitizer guards only the heap.
#ifdef __SANITIZE_ADDRESS__
constexpr bool may_map = false;
#else
constexpr bool may_map = true;
#endif

}  // namespace

std::shared_ptr<std::uint8_t> allocate_zeroed(std::size_t size) {
  if (size < huge_page_bytes || !may_map) {
    void* memory = std::memset(::operator new(size, cache_line), 0, size);
    return {static_cast<std::uint8_t*>(memory),
            [](void* it) { ::operator delete(it, cache_line); }};
  }
  // The slack that alignment needs is never touched, so it takes no memory.
  const std::size_t mapped = size + huge_page_bytes;
  void* mapping = system::map_pages(mapped);
  if (mapping == nullptr) throw std::bad_alloc();
  void* start = mapping;
  std::size_t room = mapped;
  std::align(huge_page_bytes, size, start, room);
  prefer_huge_pages(start, size);
  return {static_cast<std::uint8_t*>(start), [=](void*) { system::unmap_pages(mapping, mapped); }};
}

void prefer_huge_pages(void* memory, std::size_t size) noexcept {
  if (std::align(huge_page_bytes, huge_page_bytes, memory, size) != nullptr)
    system::ask_for_huge_pages(memory, size / huge_page_bytes * huge_page_bytes);
}

}  // namespace packmul
