#pragma once

namespace packmul {

/// Where threads come from. Implement it to lend packmul the host's own.
/// No result depends on the executor or on its number of threads.
class Executor {
 public:
  using Task = void (*)(void* context);

  virtual ~Executor() = default;

  [[nodiscard]] virtual int threads() const noexcept = 0;

  /// Calls `task(context)` on at least one and at most `count` threads, and returns when every call
  /// has. The calls share the work among themselves and never throw.
  virtual void run(int count, Task task, void* context) const = 0;
};

/// Threads from packmul's own pool, which starts on first use and anew in a forked child.
/// While one call has the pool, calls from other threads run on their own thread.
class Threads final : public Executor {
 public:
  /// One thread for each processor that this process may use.
  Threads();
  explicit Threads(int count);

  [[nodiscard]] int threads() const noexcept override { return count_; }
  void run(int count, Task task, void* context) const override;

 private:
  int count_;
};

}  // namespace packmul
