#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <limits>
#include <mutex>

#include "packmul/executor.hpp"

namespace packmul {

inline constexpr std::int64_t any_run = std::numeric_limits<std::int64_t>::max();

/// Calls `body(i)` for each i below `count`; a call takes roughly `cycles`. If calls throw, the
/// caller gets the exception of the lowest i, whatever the number of threads.
template <class Body>
void parallel_for(const Executor& executor, std::int64_t count, std::int64_t cycles, Body body,
                  std::int64_t longest_run = any_run) {
  constexpr double cycles_worth_a_thread = 8000;
  const auto items = static_cast<double>(count);
  const auto threads =
      static_cast<int>(std::min({items * static_cast<double>(cycles) / cycles_worth_a_thread, items,
                                 static_cast<double>(executor.threads())}));
  if (threads <= 1) {
    for (std::int64_t i = 0; i < count; ++i) body(i);
    return;
  }

  std::atomic<std::int64_t> next{0};
  std::mutex mutex;
  std::exception_ptr failure;
  std::int64_t failed_at = count;
  auto work = [&] {
    // Long runs first, which keep prefetching going, then short ones, which even out the finish.
    for (std::int64_t begin = next.load(); begin < count;) {
      const std::int64_t end =
          begin + std::clamp<std::int64_t>((count - begin) / (2 * threads), 1, longest_run);
      if (!next.compare_exchange_weak(begin, end)) continue;
      try {
        for (; begin < end; ++begin) body(begin);
      } catch (...) {
        next = count;
        const std::scoped_lock lock(mutex);
        if (begin < failed_at) failure = std::current_exception();
        failed_at = std::min(failed_at, begin);
      }
      begin = next.load();
    }
  };
  executor.run(
      threads, [](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace packmul
