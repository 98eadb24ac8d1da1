#include "runtime/nested.hpp"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "runtime/parallel.hpp"

namespace packmul {
namespace {

/// Spins at first, since most waits are shorter than a system call.
class Waiter {
 public:
  void wait() {
    constexpr int most_spins = 4096;
    if (spins_ == most_spins) return std::this_thread::yield();
    ++spins_;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }

 private:
  int spins_ = 0;
};

/// One thread of a region, and any others that come to help. It never waits for them to come.
class alignas(64) Team final : public Executor {
 public:
  void set_threads(int count) { threads_ = count; }
  [[nodiscard]] int threads() const noexcept override { return threads_; }

  void run(int count, Task task, void* context) const override {
    task_ = task;
    context_ = context;
    places_ = count - 1;
    task(context);
    const int started = count - 1 - places_.exchange(0);
    for (Waiter waiter; finished_ != started;) waiter.wait();
    finished_ = 0;
  }

  /// Returns whether there was a task to join.
  bool help() {
    int places = places_;
    if (places == 0 || !places_.compare_exchange_strong(places, places - 1)) return false;
    task_(context_);
    ++finished_;
    return true;
  }

 private:
  int threads_ = 1;
  mutable Task task_ = nullptr;
  mutable void* context_ = nullptr;
  mutable std::atomic<int> places_{0};
  mutable std::atomic<int> finished_{0};
};

void run_in_teams(const Executor& executor, std::int64_t count, std::int64_t cycles,
                  const std::function<void(std::int64_t, const Executor&)>& body,
                  const IdleWork& idle = nullptr) {
  const int threads = executor.threads();
  std::vector<Team> teams(threads);
  std::atomic<std::int64_t> next{0};
  std::atomic<std::int64_t> unfinished{count};
  const auto work = [&](std::int64_t place) {
    teams[place].set_threads(threads);
    for (std::int64_t i = next++; i < count; i = next++) {
      try {
        body(i, teams[place]);
      } catch (...) {
        --unfinished;
        throw;
      }
      --unfinished;
    }
    for (Waiter waiter; unfinished > 0;) {
      if (std::ranges::any_of(teams, &Team::help) || (idle && idle(static_cast<int>(place)))) {
        waiter = {};
      } else {
        waiter.wait();
      }
    }
  };
  parallel_for(executor, threads, cycles / threads, work, 1);
}

}  // namespace

void nested_for(const Executor& executor, std::int64_t count, std::int64_t cycles,
                const std::function<void(std::int64_t, const Executor&)>& body) {
  if (count > 1 && executor.threads() > 1) return run_in_teams(executor, count, cycles, body);
  for (std::int64_t i = 0; i < count; ++i) body(i, executor);
}

void in_one_region(const Executor& executor, const std::function<void(const Executor&)>& body,
                   const IdleWork& idle) {
  run_in_teams(
      executor, 1, any_run, [&](std::int64_t, const Executor& team) { body(team); }, idle);
}

}  // namespace packmul
