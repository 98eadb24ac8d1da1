#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <limits>
#include <mutex>
#include <utility>

#include "packmul/executor.hpp"

namespace packmul {

inline constexpr std::int64_t any_run = std::numeric_limits<std::int64_t>::max();

/// Deals out items in rounds of one run for each thread: long runs first, which keep prefetching
/// going, then short ones, which even out the finish. A run follows from its ticket, so taking one
/// is a single atomic addition, which no number of threads can make retry.
class Runs {
 public:
  Runs(std::int64_t count, int threads, std::int64_t longest)
      : count_(count), threads_(threads), longest_(longest) {}

  /// Tickets must come in rising order. Past the last run, the range is empty.
  std::pair<std::int64_t, std::int64_t> of(std::int64_t ticket) {
    for (; ticket >= first_ticket_ + threads_ && start_ < count_; first_ticket_ += threads_)
      start_ += length() * threads_;
    const std::int64_t begin = start_ + (ticket - first_ticket_) * length();
    return {begin, std::min(count_, begin + length())};
  }

 private:
  [[nodiscard]] std::int64_t length() const {
    return std::clamp<std::int64_t>((count_ - start_) / (2 * threads_), 1, longest_);
  }

  std::int64_t count_;
  std::int64_t threads_;
  std::int64_t longest_;
  // Of the present round.
  std::int64_t first_ticket_ = 0;
  std::int64_t start_ = 0;
};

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

  std::atomic<std::int64_t> next_ticket{0};
  std::mutex mutex;
  std::exception_ptr failure;
  std::int64_t failed_at = count;
  auto work = [&] {
    for (Runs runs(count, threads, longest_run);;) {
      auto [i, end] = runs.of(next_ticket++);
      if (i >= end) return;
      try {
        for (; i < end; ++i) body(i);
      } catch (...) {
        next_ticket += count;
        const std::scoped_lock lock(mutex);
        if (i < failed_at) failure = std::current_exception();
        failed_at = std::min(failed_at, i);
      }
    }
  };
  executor.run(
      threads, [](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
  if (failure) std::rethrow_exception(failure);
}

/// As `parallel_for`, for items that lie one after another in memory and wait for it. Each thread
/// takes one long range, so its prefetching never starts anew, and then helps at the others' ends.
template <class Body>
void parallel_for_streams(const Executor& executor, std::int64_t count, std::int64_t cycles,
                          Body body) {
  constexpr std::int64_t most_ranges = 32;
  constexpr int half_bits = 32;
  /// How many items are taken from its front, and in the high half from its back.
  struct alignas(64) Range {
    std::atomic<std::uint64_t> taken{0};
  };
  const std::int64_t ranges = std::min({most_ranges, count, std::int64_t{executor.threads()}});
  if (ranges < executor.threads() || ranges == 1)
    return parallel_for(executor, count, cycles, body);
  std::array<Range, most_ranges> all;
  const auto drain = [&](std::int64_t range, bool from_back) {
    const std::int64_t begin = count * range / ranges;
    const std::int64_t end = count * (range + 1) / ranges;
    // An atomic addition waits for earlier stores, so the owner takes several items at a time.
    for (std::int64_t left = end - begin; left > 0;) {
      const std::int64_t run = from_back ? 1 : (left + 2) / 3;
      const std::uint64_t taken = all[range].taken.fetch_add(run << (from_back ? half_bits : 0));
      const std::int64_t front = begin + static_cast<std::uint32_t>(taken);
      const std::int64_t back = end - static_cast<std::int64_t>(taken >> half_bits);
      left = back - front - run;
      const std::int64_t first = from_back ? std::max(front, back - run) : front;
      for (std::int64_t i = first; i < std::min(back, first + run); ++i) body(i);
    }
  };
  std::atomic<std::int64_t> next{0};
  parallel_for(executor, ranges, count * cycles / ranges, [&](std::int64_t place) {
    for (std::int64_t range = next++; range < ranges; range = next++) drain(range, false);
    for (std::int64_t i = 1; i < ranges; ++i) drain((place + i) % ranges, true);
  });
}

}  // namespace packmul
