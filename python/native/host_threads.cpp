#include "host_threads.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

namespace packmul::python {
namespace {

// libgomp's entry points, which LLVM's and Intel's runtimes export too.
using Parallel = void (*)(Executor::Task task, void* context, unsigned threads, unsigned flags);
using Pause = int (*)(int kind);
constexpr int omp_pause_soft = 1;

std::atomic<Parallel> start_team{nullptr};
std::atomic<Pause> pause_team{nullptr};

// A child inherits the forking thread's team without its threads, unless it was dismissed first.
thread_local bool dismissed = false;
std::atomic<bool> team_is_lost{false};

void after_fork_in_parent() { dismissed = false; }

void after_fork_in_child() {
  if (!dismissed) team_is_lost = true;
  dismissed = false;
}

[[maybe_unused]] const int watching_forks =
    pthread_atfork(nullptr, after_fork_in_parent, after_fork_in_child);

struct Job {
  Executor::Task task;
  void* context;
  std::atomic<int> places;
};

void take_part(void* context) {
  Job& job = *static_cast<Job*>(context);
  if (job.places.fetch_sub(1, std::memory_order_relaxed) > 0) job.task(job.context);
}

}  // namespace

bool HostThreads::borrow_from(const char* library) noexcept {
  // A lookup through the handle also searches what the library links to.
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  start_team = reinterpret_cast<Parallel>(dlsym(handle, "GOMP_parallel"));
  pause_team = reinterpret_cast<Pause>(dlsym(handle, "omp_pause_resource_all"));
  return start_team != nullptr;
}

void HostThreads::dismiss_team() noexcept {
  const Pause pause = pause_team;
  dismissed = pause != nullptr && !team_is_lost && pause(omp_pause_soft) == 0;
}

void HostThreads::run(int count, Task task, void* context) const {
  const Parallel parallel = start_team;
  if (parallel == nullptr || team_is_lost) return own_.run(count, task, context);
  // Always the whole team: libgomp ends the threads that a smaller region leaves out.
  Job job{task, context, count};
  parallel(take_part, &job, threads(), 0);
}

}  // namespace packmul::python
