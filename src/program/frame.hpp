#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/interface.hpp"
#include "kernels/operators/interface.hpp"
#include "packmul/prepared_input.hpp"
#include "program/plan.hpp"
#include "runtime/message.hpp"
#include "runtime/scratch.hpp"

namespace packmul {

/// The rows that one sequence has in a frame.
struct Segment {
  const Sequence* sequence;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t outputs;  // so many of the last rows
};

/// The buffers of one run, which hold a piece of the input at a time.
class Frame {
 public:
  Frame(const Plan& plan, std::int64_t most_rows, const RunOptions& given)
      : options{.precision = given.precision, .backend = given.backend},
        kernels(given.backend.kernels()),
        operators(*kernels.operators),
        plan_(plan),
        most_rows_(most_rows),
        memory_(take_memory(most_rows * plan.row_floats)) {}
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame() { is_in_use = false; }

  [[nodiscard]] float* at(Node node, std::int64_t row) const {
    const Buffer& buffer = plan_.buffers[node.index];
    return memory_ + buffer.offset * most_rows_ + row * buffer.stride;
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

  [[nodiscard]] bool is_last_cache(std::size_t index) const {
    return index + 1 == plan_.caches.size();
  }

  LinearOptions options;
  const BackendKernels& kernels;
  const OperatorKernels& operators;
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
  std::int64_t most_rows_;
  float* memory_;
  std::optional<PreparedInput> prepared_;
};

}  // namespace packmul
