#include "runtime/nested.hpp"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "runtime/parallel.hpp"

namespace packmul {
namespace {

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
    while (finished_ != started) std::this_thread::yield();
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

}  // namespace

void nested_for(const Executor& executor, std::int64_t count, std::int64_t cycles,
                const std::function<void(std::int64_t, const Executor&)>& body) {
  const int threads = executor.threads();
  if (count <= 1 || threads <= 1) {
    for (std::int64_t i = 0; i < count; ++i) body(i, executor);
    return;
  }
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
    while (unfinished > 0) {
      if (std::ranges::none_of(teams, &Team::help)) std::this_thread::yield();
    }
  };
  parallel_for(executor, threads, cycles / threads, work, 1);
}

}  // namespace packmul
