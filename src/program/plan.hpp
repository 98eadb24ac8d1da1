#pragma once

// A program as its builder leaves it: operators in order, and a buffer for each node.

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "packmul/program.hpp"
#include "program/prefetcher.hpp"

namespace packmul {

class Frame;

struct Operator {
  std::vector<Node> inputs;
  std::vector<Node> outputs;
  /// An operator has one of these two. Neighbours that take a row at a time run in one loop, so a
  /// row passes through all of them in the cache. Their result may overwrite their first input.
  std::function<void(const Frame&, std::int64_t row)> on_row = nullptr;
  std::function<void(Frame&, const Executor&)> on_all_rows = nullptr;
  /// For prefetching: the packed weights that it reads, and its other data outside the frame.
  std::vector<Weight> weights = {};
  std::vector<std::span<const std::byte>> constants = {};
  /// Its rows read later ones, so a sequence cannot pass it piece by piece.
  bool takes_whole_sequences = false;
  /// Tokens that get no output must still pass it.
  bool attends = false;
};

/// Where a node's rows lie, in floats. The offset counts for each row that a frame has room for.
struct Buffer {
  std::int64_t offset = 0;
  std::int64_t stride = 0;
  /// It lives across an operator on whole sequences. Other buffers hold only a window of the rows.
  bool is_whole = false;
};

struct CacheShape {
  int heads;
  int head_size;
  bool is_only_read;
};

struct Plan {
  std::vector<Operator> operators;
  std::vector<Node> inputs;
  Node output;
  std::vector<CacheShape> caches;

  std::vector<Buffer> buffers;  // for each node
  std::int64_t window_row_floats = 0;
  std::int64_t whole_row_floats = 0;
  /// After so many operators, tokens without an output are done. These nodes live on.
  std::size_t operators_for_all_tokens = 0;
  std::vector<Node> carried;
  std::unique_ptr<PrefetchLists> prefetch_lists = std::make_unique<PrefetchLists>();

  [[nodiscard]] bool takes_whole_sequences() const { return whole_row_floats > 0; }
};

/// Fills in the buffers. A node takes over that of a dead one of its width.
void plan_buffers(Plan& plan, int nodes);

}  // namespace packmul
