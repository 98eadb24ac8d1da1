#include "runtime/system.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <thread>

namespace packmul {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;
constexpr std::align_val_t cache_line{64};

// AddressSanitizer guards only the heap.
#ifdef __SANITIZE_ADDRESS__
constexpr bool may_map = false;
#else
constexpr bool may_map = true;
#endif

std::atomic<int> forks{0};

}  // namespace

std::shared_ptr<std::uint8_t> allocate_zeroed(std::size_t size) {
  if (size < huge_page || !may_map) {
    void* memory = std::memset(::operator new(size, cache_line), 0, size);
    return {static_cast<std::uint8_t*>(memory),
            [](void* it) { ::operator delete(it, cache_line); }};
  }
  // The slack that alignment needs is never touched, so it takes no memory.
  const std::size_t mapped = size + huge_page;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  void* start = mapping;
  std::size_t room = mapped;
  std::align(huge_page, size, start, room);
  prefer_huge_pages(start, size);
  return {static_cast<std::uint8_t*>(start), [=](void*) { munmap(mapping, mapped); }};
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t size) noexcept {
#ifdef MADV_HUGEPAGE
  if (std::align(huge_page, huge_page, memory, size) != nullptr) {
    madvise(memory, size / huge_page * huge_page, MADV_HUGEPAGE);
  }
#endif
}

int usable_processors() noexcept {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

bool request_amx() noexcept {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

int fork_depth() noexcept {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks.load(std::memory_order_relaxed);
}

}  // namespace packmul
