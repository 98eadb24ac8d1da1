#include "program/prefetcher.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "program/plan.hpp"
#include "runtime/memory.hpp"
#include "weight/profile.hpp"

namespace packmul {
namespace {

constexpr int to_second_level = 2;

void add_lines(std::span<const std::byte> bytes, std::vector<const std::byte*>& lines) {
  for (std::size_t i = 0; i < bytes.size(); i += line_bytes) lines.push_back(&bytes[i]);
  if (!bytes.empty()) lines.push_back(&bytes.back());
}

std::span<const std::byte> tiles_of(const Weight& weight) {
  const std::size_t stride = weight.tile_stride();
  return as_bytes(weight.tiles().subspan(weight.first_row() / tile_rows * stride,
                                         weight.rows() / tile_rows * stride));
}

}  // namespace

void PrefetchLists::fill(const Plan& plan) {
  if (is_taken_.load(std::memory_order_relaxed) || is_taken_.exchange(true)) return;
  Stage stage{};
  for (const Operator& it : plan.operators) {
    add_lines(bytes_of(it), stage.lines);
    add_lines(as_bytes(std::span(it.outputs)), stage.lines);
    for (const auto& bytes : it.constants) add_lines(bytes, stage.lines);
    for (const Weight& weight : it.weights) {
      for (const auto& bytes : weight.profiles().memory()) add_lines(bytes, stage.lines);
      stage.tiles.push_back(tiles_of(weight));
    }
    if (it.weights.empty()) continue;
    stage.product = &it - plan.operators.data();
    stages_.push_back(std::exchange(stage, {}));
  }
  is_filled_ = true;
}

std::span<const PrefetchLists::Stage> PrefetchLists::stages() const {
  return is_filled_ ? stages_ : std::span<const Stage>();
}

void Prefetcher::reach(std::size_t operator_index) {
  while (reached_ < stages_.size() && stages_[reached_].product < operator_index) ++reached_;
  if (reached_ == stages_.size()) return;
  const Stage* stage = &stages_[reached_];
  if (next_.load(std::memory_order_relaxed) != stage) next_.store(stage, std::memory_order_relaxed);
  if (stage->product != operator_index || reached_ + 1 == stages_.size()) return;
  for (const std::byte* line : stage[1].lines) __builtin_prefetch(line, 0, to_second_level);
  if (reached_ + 2 == stages_.size()) return;
  const std::vector<const std::byte*>& later = stage[2].lines;
  for (std::size_t i = 0; i < later.size(); i += line_bytes / sizeof(void*))
    __builtin_prefetch(static_cast<const void*>(&later[i]), 0, to_second_level);
}

bool Prefetcher::fetch_some(int thread) {
  constexpr std::size_t most_bytes = 384 << 10;  // well within a second-level cache
  constexpr std::size_t turn_bytes = 8 * line_bytes;
  const Stage* next = next_.load(std::memory_order_relaxed);
  if (next == nullptr) return false;
  Progress& own = threads_[thread];
  if (own.of == nullptr || own.of < next) own = {.of = next};
  if (own.of == next) own.of_earlier = 0;
  if (own.of_earlier + own.of_stage >= most_bytes) return false;

  // Each thread starts on a whole weight while there are any, as `nested_for` deals them out, and
  // the last thread takes those that are left.
  const std::size_t weights = own.of->tiles.size();
  const std::span<const std::byte> tiles = own.of->tiles[thread % weights + own.more_weights];
  const std::size_t stream_bytes = tiles.size() / streams_;
  const std::size_t first = stream_bytes / threads_.size() * (thread / weights);
  const std::size_t share = weights > 1 ? stream_bytes - first : stream_bytes / threads_.size();
  if (own.done + turn_bytes <= share) {
    for (std::size_t stream = 0; stream < streams_; ++stream) {
      for (std::size_t byte = own.done; byte < own.done + turn_bytes; byte += line_bytes)
        __builtin_prefetch(&tiles[stream * stream_bytes + first + byte], 0, to_second_level);
    }
    own.done += turn_bytes;
    own.of_stage += turn_bytes * streams_;
  } else if (thread + own.more_weights + 1 < weights &&
             std::cmp_equal(thread + 1, threads_.size())) {
    ++own.more_weights;
    own.done = 0;
  } else {
    if (own.of != next || next == &stages_.back()) return false;
    own = {.of = next + 1, .of_earlier = own.of_stage};
  }
  return true;
}

}  // namespace packmul
