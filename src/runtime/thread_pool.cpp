#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "packmul/executor.hpp"
#include "runtime/message.hpp"
#include "runtime/system.hpp"

namespace packmul {
namespace {

/// Never destroyed: its threads may outlive `main`, and in a forked child they do not exist.
class Pool {
 public:
  static Pool& of_this_process() {
    static std::atomic<Pool*> current{nullptr};
    Pool* pool = current.load();
    if (pool != nullptr && pool->fork_depth_ == system::fork_depth()) return *pool;
    auto fresh = std::make_unique<Pool>();
    return current.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
  }

  void run(int helpers, Executor::Task task, void* context) {
    if (in_use_.exchange(true)) return task(context);
    grow(helpers);
    task_ = task;
    context_ = context;
    {
      const std::scoped_lock lock(mutex_);
      places_ = helpers;
    }
    wake_.notify_all();
    task(context);
    // The work is all taken, so helpers that have not started need not.
    const int started = helpers - std::max(0, places_.exchange(0));
    while (finished_ != started) std::this_thread::yield();
    finished_ = 0;
    in_use_ = false;
  }

 private:
  void grow(int helpers) noexcept {
    try {
      for (; helpers_ < helpers; ++helpers_) std::thread([this] { help(); }).detach();
    } catch (const std::exception&) {
      return;  // fewer threads give the same result
    }
  }

  [[noreturn]] void help() {
    for (;;) {
      if (places_ <= 0) {
        wait_for_work();
      } else if (places_-- > 0) {
        task_(context_);
        ++finished_;
      }
    }
  }

  /// A model's calls come in quick succession, and waking a sleeper takes longer than a small one.
  void wait_for_work() {
    using Clock = std::chrono::steady_clock;
    for (const auto until = Clock::now() + std::chrono::microseconds(200); Clock::now() < until;) {
      if (places_ > 0) return;
    }
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [this] { return places_ > 0; });
  }

  const int fork_depth_ = system::fork_depth();
  std::atomic<bool> in_use_{false};
  int helpers_ = 0;
  Executor::Task task_ = nullptr;
  void* context_ = nullptr;
  std::atomic<int> places_{0};  // below zero if helpers came too late
  /// On a line of its own, since all idle helpers read the one above.
  alignas(64) std::atomic<int> finished_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace

Threads::Threads() {
  static const int processors = system::usable_processors();
  count_ = processors;
}

Threads::Threads(int count) : count_(count) {
  if (count < 1) fail("the number of threads must be at least 1, not ", count, ".");
}

void Threads::run(int count, Task task, void* context) const {
  Pool::of_this_process().run(count - 1, task, context);
}

}  // namespace packmul
