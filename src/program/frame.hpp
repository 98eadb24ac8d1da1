#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/interface.hpp"
#include "kernels/operators/interface.hpp"
#include "packmul/prepared_input.hpp"
#include "program/pieces.hpp"
#include "program/plan.hpp"
#include "runtime/message.hpp"
#include "runtime/scratch.hpp"

namespace packmul {

/// The buffers of one piece of the input. Operators see a window of its rows, or all of them.
class Frame {
 public:
  Frame(const Plan& plan, std::int64_t piece_rows, std::int64_t window_rows,
        const RunOptions& given)
      : options{.precision = given.precision, .backend = given.backend},
        kernels(given.backend.kernels()),
        operators(*kernels.operators),
        plan_(plan),
        piece_rows_(piece_rows),
        window_rows_(window_rows),
        windows_(
            take_memory(window_rows * plan.window_row_floats + piece_rows * plan.whole_row_floats)),
        wholes_(windows_ + window_rows * plan.window_row_floats) {}
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() { is_in_use = false; }

  [[nodiscard]] float* at(Node node, std::int64_t row) const {
    const Buffer& buffer = plan_.buffers[node.index];
    if (!buffer.is_whole) return windows_ + buffer.offset * window_rows_ + row * buffer.stride;
    return wholes_ + buffer.offset * piece_rows_ + (window_start + row) * buffer.stride;
  }

  [[nodiscard]] Matrix matrix(Node node) const {
    return {at(node, 0), rows, node.width, DType::Float32, plan_.buffers[node.index].stride};
  }

  /// One serves all products, so that its memory does not grow with the layers.
  PreparedInput& prepared_for(std::span<const Weight> weights) {
    if (!prepared_) return prepared_.emplace(weights, options.precision, options.backend);
    prepared_->set_weights(weights);
    return *prepared_;
  }

  /// An empty cache for a segment. All attentions of one shape use the same memory in turn.
  KvCache& passing_cache(std::size_t segment, int heads, int head_size) {
    const KvCache empty(heads, head_size, options.precision, options.backend);
    if (caches_.size() < segments.size()) caches_.resize(segments.size(), empty);
    KvCache& it = caches_[segment];
    if (it.heads() != heads || it.head_size() != head_size) it = empty;
    it.clear();
    return it;
  }

  /// By the index of its result.
  [[nodiscard]] bool is_last_attention(int node) const {
    const std::size_t count = plan_.operators_for_all_tokens;
    return count > 0 &&
           std::ranges::count(plan_.operators[count - 1].outputs, node, &Node::index) > 0;
  }

  LinearOptions options;
  const BackendKernels& kernels;
  const OperatorKernels& operators;
  std::int64_t window_start = 0;
  std::int64_t rows = 0;
  std::vector<Segment> segments;

 private:
  static inline thread_local bool is_in_use = false;

  static float* take_memory(std::int64_t floats) {
    if (is_in_use) fail("run: a program cannot start within another's `poll`.");
    thread_local Scratch scratch;
    auto* memory = scratch.take<float>(floats + tile_rows);  // kernels may read a line past a row
    is_in_use = true;
    return memory;
  }

  const Plan& plan_;
  std::int64_t piece_rows_;
  std::int64_t window_rows_;
  float* windows_;
  float* wholes_;
  std::vector<KvCache> caches_;
  std::optional<PreparedInput> prepared_;
};

}  // namespace packmul
