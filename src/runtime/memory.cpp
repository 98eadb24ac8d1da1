#include "runtime/memory.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <new>
#include <utility>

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

/// The part of a mapping that is still to be given out. Whoever takes pages unmaps them.
class Region {
 public:
  std::uint8_t* take(std::size_t size) {
    if (size > left_) renew(size);
    left_ -= size;
    return std::exchange(next_, next_ + size);
  }

 private:
  void renew(std::size_t size) {
    const std::size_t mapped = std::max(size, 32 * huge_page_bytes) + 2 * huge_page_bytes;
    auto* mapping = static_cast<std::uint8_t*>(system::map_pages(mapped));
    if (mapping == nullptr) throw std::bad_alloc();
    if (left_ > 0) system::unmap_pages(next_, left_);
    void* start = mapping;
    left_ = mapped;
    next_ = static_cast<std::uint8_t*>(std::align(huge_page_bytes, size, start, left_));
    if (next_ != mapping) system::unmap_pages(mapping, next_ - mapping);
    prefer_huge_pages(next_, left_);
  }

  std::uint8_t* next_ = nullptr;
  std::size_t left_ = 0;
};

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

std::shared_ptr<std::uint8_t> allocate_tiles(std::size_t size) {
  static std::mutex mutex;
  static Region region;
  const std::size_t page = system::unmapping_unit();
  // It never waits, since a fork may have left the lock taken.
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!may_map || page == 0 || size < 16 * page || !lock) return allocate_zeroed(size);
  size = (size + page - 1) / page * page;
  return {region.take(size), [size](void* it) { system::unmap_pages(it, size); }};
}

void prefer_huge_pages(void* memory, std::size_t size) noexcept {
  if (std::align(huge_page_bytes, huge_page_bytes, memory, size) != nullptr)
    system::ask_for_huge_pages(memory, size / huge_page_bytes * huge_page_bytes);
}

}  // namespace packmul
