// Runs a block's threads as fibers. Each goes as far ahead as its barriers allow, and every other
// block runs them in reverse, so that a missing barrier changes a result.

#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <span>
#include <vector>

#include "cuda/hardware.hpp"

namespace packmul::cuda {
namespace {

constexpr int most_threads = 1024;
constexpr std::size_t stack_bytes = 1 << 16;

enum class Stop : std::uint8_t { Warp, Yield, Block, End };

using Context = std::array<void*, 5>;

struct Thread {
  Context context{};
  std::vector<std::uint8_t> stack;
  Stop stop = Stop::End;
  bool has_waited = false;
  unsigned exchanges = 0;
};

struct Gpu {
  std::mutex in_use;
  Card card{90, 2, true};
  const std::function<void()>* body = nullptr;
  int threads = 0;
  int thread = 0;
  int block = 0;
  int layer = 0;
  bool reverses = false;
  bool has_progressed = false;
  const char* fault = nullptr;
  Context scheduler{};
  std::array<Thread, most_threads> all;
  /// Exchanges take turns, since a lane may offer again before another has read.
  std::array<std::array<emulation::Offer, most_threads>, 2> offers{};
} gpu;

// swapcontext would make a system call at each barrier, so it only starts a fiber. No fiber ever
// returns or throws, so sanitizers need not hear of the switches.
[[noreturn, gnu::noinline, gnu::no_sanitize_address]] void jump(Context& to) {
  __builtin_longjmp(to.data(), 1);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_over(Context& from, Context& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

void stop_at(Stop stop) {
  Thread& thread = gpu.all[gpu.thread];
  thread.stop = stop;
  switch_over(thread.context, gpu.scheduler);
}

void serve() {
  for (;;) {
    stop_at(Stop::End);
    (*gpu.body)();
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(int index) {
  std::vector<std::uint8_t>& stack = gpu.all[index].stack;
  stack.resize(stack_bytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
  makecontext(&context, serve, 0);
  gpu.thread = index;
  if (__builtin_setjmp(gpu.scheduler.data()) == 0) setcontext(&context);
}

int in_turn(int turn, int count) { return gpu.reverses ? count - 1 - turn : turn; }

/// Up to the block's next barrier, a wait for other warps, or the end.
Stop run_warp(int warp) {
  const auto lanes = std::span(gpu.all).subspan(warp * warp_lanes, warp_lanes);
  do {
    for (int turn = 0; turn < warp_lanes; ++turn) {
      gpu.thread = warp * warp_lanes + in_turn(turn, warp_lanes);
      switch_over(gpu.scheduler, gpu.all[gpu.thread].context);
    }
    // Such threads cannot be brought back to the start.
    if (std::ranges::count(lanes, lanes[0].stop, &Thread::stop) != warp_lanes)
      throw std::logic_error("the lanes of a warp stopped at different barriers.");
  } while (lanes[0].stop == Stop::Warp);
  return lanes[0].stop;
}

void run_block() {
  const int warps = gpu.threads / warp_lanes;
  gpu.reverses = !gpu.reverses;
  for (Thread& thread : std::span(gpu.all).first(gpu.threads)) {
    thread.has_waited = false;
    thread.exchanges = 0;
  }
  for (Stop stop = Stop::Block; stop != Stop::End;) {
    std::vector<Stop> stops(warps, Stop::Yield);
    while (std::ranges::count(stops, Stop::Yield) > 0) {
      gpu.has_progressed = false;
      for (int turn = 0; turn < warps; ++turn) {
        const int warp = in_turn(turn, warps);
        if (stops[warp] != Stop::Yield) continue;
        stops[warp] = run_warp(warp);
        gpu.has_progressed |= stops[warp] != Stop::Yield;
      }
      if (!gpu.has_progressed) throw std::logic_error("the warps of a block wait for each other.");
    }
    stop = stops[0];
    if (std::ranges::count(stops, stop) != warps)
      throw std::logic_error("only some warps reached a barrier.");
  }
}

}  // namespace

const Card& card_of(int /*device*/) { return gpu.card; }

int thread_index() { return gpu.thread; }
int thread_count() { return gpu.threads; }
int block_index() { return gpu.block; }
int layer_index() { return gpu.layer; }

void sync_block() { stop_at(Stop::Block); }
void sync_warp() { stop_at(Stop::Warp); }
void wait_for_previous() { gpu.all[gpu.thread].has_waited = true; }

namespace emulation {

void use(const Card& card) { gpu.card = card; }

void report(const char* fault) { gpu.fault = fault; }
void yield() { stop_at(Stop::Yield); }
void note_progress() { gpu.has_progressed = true; }

void check_access(const void* address, std::size_t alignment) {
  if (reinterpret_cast<std::uintptr_t>(address) % alignment != 0) report("a misaligned access.");
  if (!gpu.all[gpu.thread].has_waited) report("an access before the previous kernel has ended.");
}

const Offer* exchange(const Offer& own) {
  auto& offers = gpu.offers[gpu.all[gpu.thread].exchanges++ % 2];
  offers[gpu.thread] = own;
  sync_warp();
  return &offers[gpu.thread - gpu.thread % warp_lanes];
}

void run(const Launch& shape, const std::function<void()>& begin_block,
         const std::function<void()>& body) {
  const std::scoped_lock lock(gpu.in_use);
  if (shape.blocks < 1 || shape.layers < 1 || shape.layers > 65535 || shape.threads < 1 ||
      shape.threads > most_threads || shape.threads % warp_lanes != 0)
    throw DeviceError("a launch of no valid size.");
  gpu.body = &body;
  gpu.threads = shape.threads;
  gpu.fault = nullptr;
  for (int index = 0; index < shape.threads; ++index) {
    if (gpu.all[index].stack.empty()) start(index);
  }
  for (gpu.layer = 0; gpu.layer < shape.layers; ++gpu.layer) {
    for (gpu.block = 0; gpu.block < shape.blocks; ++gpu.block) {
      begin_block();
      run_block();
    }
  }
  if (gpu.fault != nullptr) throw DeviceError(gpu.fault);
}

}  // namespace emulation
}  // namespace packmul::cuda
