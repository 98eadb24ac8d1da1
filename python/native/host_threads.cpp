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

/// The definition that the dynamic linker gives to a library's own calls.
void* bound_symbol(void* library, const char* name) {
#ifndef __APPLE__  // where a call names the library that it goes to
  // What is preloaded or global comes before what the library links to.
  if (void* global = dlsym(RTLD_DEFAULT, name)) return global;
#endif
  return dlsym(library, name);
}

}  // namespace

bool HostThreads::borrow_from(const char* library) noexcept {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  void* parallel = bound_symbol(handle, "GOMP_parallel");
  Dl_info home{};
  if (parallel == nullptr || dladdr(parallel, &home) == 0) return false;
  // Several runtimes may be loaded, so ask this one. A pause of LLVM's or Intel's ends no thread,
  // and Intel's hangs in a child once scikit-learn has set KMP_INIT_AT_FORK.
  void* runtime = dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (runtime != nullptr && dlsym(runtime, "__kmpc_fork_call") == nullptr) {
    pause_team = reinterpret_cast<Pause>(dlsym(runtime, "omp_pause_resource_all"));
  }
  start_team = reinterpret_cast<Parallel>(parallel);
  return true;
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
