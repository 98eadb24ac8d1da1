#pragma once

// What the drivers share for sparse weights: ways to run a task, a chunk at a time if need be.

#include <cstdint>
#include <span>

#include "kernels/int8/interface.hpp"
#include "linear/call.hpp"
#include "linear/cuts.hpp"

namespace packmul {

enum class SparseMethod : std::uint8_t {
  None,      // the weight is dense
  Floats,    // rows of float32, each in one piece
  Groups,    // Int8Spans, interleaved into groups
  Expanded,  // a dense kernel, on chunks that are expanded in the cache
};

SparseMethod choose_sparse_method(const Call& call, bool in_int8, std::int64_t rows);

std::int64_t chunks_of(const Task& task);

/// One chunk of a task. From a chunk to the next, its activations advance by `activation_bytes`.
Task chunk_of(const Call& call, const Task& task, std::int64_t chunk,
              std::int64_t activation_bytes);

/// A task of one chunk, with dense tiles that last until this thread's next call.
Task expanded(const Task& chunk);

void add_sparse_outliers(const Call& call, const Task& task, std::span<const Outlier> outliers);

/// Up to this many rows, `SparseMethod::Floats` beats Groups and the outliers that they leave.
inline constexpr int most_sparse_float_rows = 4;

/// A batch of `SparseMethod::Floats` in bytes too, in the calling thread's memory.
class SplitRows {
 public:
  /// It stays empty unless it is `wanted`, and of use to the back end.
  SplitRows(const Call& call, const Cuts& cuts, bool wanted);

  void fill(std::int64_t row, const void* floats, bool are_codes) const;
  /// Null if it is empty.
  [[nodiscard]] const SplitChunk* at(std::int64_t row, std::int64_t chunk = 0) const {
    return chunks_ == nullptr ? nullptr : chunks_ + row * row_chunks_ + chunk;
  }

 private:
  const Call& call_;
  std::int64_t row_chunks_;
  SplitChunk* chunks_ = nullptr;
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
