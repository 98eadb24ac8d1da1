#pragma once

// What the drivers share for sparse weights: ways to run a task, a chunk at a time if need be.

#include <cstdint>
#include <span>

#include "kernels/int8/interface.hpp"
#include "matmul/call.hpp"
#include "matmul/cuts.hpp"

namespace packmul {

enum class SparseMethod : std::uint8_t {
  None,      // the weight is dense
  Floats,    // rows of float32, each in one piece
  Chunks,    // Int8Spans of few rows, joined into Int8Chunks
  Groups,    // Int8Spans, interleaved into groups
  Expanded,  // a dense kernel, on chunks that are expanded in the cache
};

SparseMethod choose_sparse_method(const Call& call, bool in_int8, std::int64_t rows,
                                  int chunk_rows = most_chunk_rows);

std::int64_t chunks_of(const Task& task);

/// One chunk of a task. From a chunk to the next, its activations advance by `activation_bytes`.
Task chunk_of(const Call& call, const Task& task, std::int64_t chunk,
              std::int64_t activation_bytes);

/// A task of one chunk, with dense tiles that last until this thread's next call.
/// If any `quads` are given, only those are valid.
Task expanded(const Task& chunk, std::span<const int> quads = {});

void add_sparse_outliers(const Call& call, const Task& task, std::span<const Outlier> outliers);

/// A batch of activations as `SparseMethod::Chunks` takes them, in the calling thread's memory.
class Chunks {
 public:
  Chunks(const Call& call, const Cuts& cuts);

  /// The row's spans are `stride` apart.
  void fill(std::int64_t row, const void* first_span, int stride) const;
  /// The task's rows start at `first_row` of the batch, and its tiles at `first_chunk`.
  void multiply(Task task, std::int64_t first_row, std::int64_t first_chunk = 0) const;

 private:
  const Call& call_;
  std::int64_t row_chunks_;
  Int8Chunk* chunks_;
};

/// A batch of activations as `SparseMethod::Groups` takes them, in the calling thread's memory.
class Groups {
 public:
  Groups(const Call& call, const Cuts& cuts);

  /// `spans` holds `count` rows, in blocks that lie as a Task's activations do.
  void fill(const void* spans, std::int64_t count) const;
  void multiply(Task task, std::int64_t block, bool in_ints) const;

 private:
  const Call& call_;
  std::int64_t block_rows_;
  std::int64_t block_groups_;
  std::int64_t chunks_;
  std::int64_t stride_;
  std::uint8_t* bytes_;
};

}  // namespace packmul
