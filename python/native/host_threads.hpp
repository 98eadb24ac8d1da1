#pragma once

#include "packmul/executor.hpp"

namespace packmul::python {

/// The host's OpenMP team once `borrow_from` has found one, and else packmul's own pool.
/// A second pool beside the team would compete with it, since the team spins between operators.
class HostThreads final : public Executor {
 public:
  explicit HostThreads(int count) : own_(count) {}

  /// Looks for the OpenMP runtime that a loaded library calls. Returns whether there is one.
  static bool borrow_from(const char* library) noexcept;

  /// Ends the calling thread's team; the next parallel region starts a new one. Call it before
  /// `fork`, or libgomp in the child waits for ever for threads that were not copied. A child
  /// forked without it, or under another runtime, uses packmul's own pool.
  static void dismiss_team() noexcept;

  [[nodiscard]] int threads() const noexcept override { return own_.threads(); }
  void run(int count, Task task, void* context) const override;

 private:
  Threads own_;
};

}  // namespace packmul::python
