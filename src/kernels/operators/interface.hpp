#pragma once

// What the operators between products and their kernels agree on.

#include <cstddef>
#include <cstdint>

#include "packmul/attention.hpp"
#include "packmul/operators.hpp"
#include "tiles/geometry.hpp"

namespace packmul {

struct NormTask {
  const float* x;
  float* y;
  std::int64_t size;
  const float* weight;
  const float* bias;  // or null
  float epsilon;
  float offset;
  bool centers;
};

/// A page of a cache gives each of its tokens a lane in two lines. For each head it holds
///
///   keys    [word of a key][token]
///   values  [32 values][word of tokens][value]
///   scales  [token], of the keys
///
/// where a word has `pack` numbers. Heads are padded with zeros to whole steps.
inline constexpr int page_tokens = 2 * tile_rows;
inline constexpr int page_row_bytes = 2 * line_bytes;

/// Each block of keys has a softmax of its own. Blocks lie at fixed places and are merged in order,
/// so it makes no difference whether one thread takes them all.
inline constexpr int block_pages = 8;
inline constexpr int block_tokens = block_pages * page_tokens;

/// In words. It is a constant so that kernels need no register for each row.
inline constexpr int query_stride = max_head_size + tile_rows;

/// After its weighted sum of values, a row of a partial result has a line that starts with these.
struct SoftmaxState {
  float largest;  // of the scores, which count in powers of 2
  float sum;
};
inline constexpr float lowest_score = -1e30F;

struct QueryRow {
  /// Turns the product with a key into a score.
  float scale;
  /// The keys that it sees. Neither falls from row to row.
  std::int64_t begin;
  std::int64_t end;
};

/// One head of some tokens in float32, each padded with zeros to whole steps.
struct HeadRows {
  const float* first;
  std::int64_t stride;
};

/// Rows of a head lie far apart, where no hardware prefetches them.
struct Upcoming {
  const void* first = nullptr;
  std::int64_t stride = 0;  // in bytes
  int bytes = 0;
  int rows = 0;
};

struct StoreTask {
  HeadRows keys;
  HeadRows values;
  int size;
  int first_token;  // in the page
  int tokens;
  std::uint8_t* page;
  /// So many bytes on in each row are a later task's.
  int ahead;
};

/// Some queries and one block of one head of a cache.
struct AttentionTask {
  const std::uint8_t* pages[2 * block_pages];  // then those of the next block, to prefetch
  std::int64_t first_key;
  const std::uint8_t* mask;  // of the block, or null
  int size;
  const float* queries;
  const QueryRow* rows;
  int row_count;
  float soft_cap;
  /// Null, or for each row what to add to the scores of the block's keys.
  const float* const* biases;
  float* partials;  // [row][size + tile_rows]
  Upcoming upcoming[2];
};

struct AttentionKernels {
  int pack = 1;
  void (*store)(const StoreTask&) = nullptr;
  void (*load)(const std::uint8_t* page, int size, int token, float* key, float* value) = nullptr;
  /// Takes `count` queries to every `step`th row of words, and notes their scales.
  void (*prepare_queries)(HeadRows queries, int count, int size, int step, float* words,
                          QueryRow* rows) = nullptr;
  void (*attend)(const AttentionTask&) = nullptr;
};

/// `y = values * scales + shifts + residual`, for some pixels and whole lines of channels.
struct PixelsToFinish {
  const float* values;  // [row][task_outputs]
  std::int64_t rows;
  std::int64_t channels;
  const float* scales;
  const float* shifts;
  bool rectifies;
  /// Of the last two, whose channels are adjacent.
  DType type;
  const void* residual;
  std::int64_t residual_stride;
  void* y;
  std::int64_t y_stride;
};

/// Results may overwrite any argument of their size.
struct OperatorKernels {
  void (*norm)(const NormTask&) = nullptr;
  /// `factor` may be null.
  void (*activate)(Activation, const float* x, const float* factor, float* y,
                   std::int64_t size) = nullptr;
  /// `a + b * scale`, where a null `a` stands for zeros.
  void (*add_scaled)(const float* a, const float* b, float scale, float* y,
                     std::int64_t size) = nullptr;
  /// Turns the first pairs of one head, in place.
  void (*rotate)(float* head, const float* cosines, const float* sines, int pairs,
                 RotaryPairs) = nullptr;
  /// NaN if a value is.
  float (*largest)(const float* x, std::int64_t size) = nullptr;

  AttentionKernels exact;
  AttentionKernels fast;
  /// Adds rows of partial results to those of the blocks before.
  void (*merge)(const float* partials, int rows, int size, float* totals) = nullptr;

  /// `exp(x / divisor - peak)`, which must be at most 1.
  void (*exponentiate)(const float* x, float divisor, float peak, float* y,
                       std::int64_t size) = nullptr;
  /// Of the values under the limit.
  double (*sum_below)(const float* x, std::int64_t size, float limit) = nullptr;

  /// One of the two is float32. It is quick where the source's columns are adjacent, and the
  /// target's columns or rows.
  void (*copy_matrix)(const ConstMatrix& from, const Matrix& to) = nullptr;
  /// `patch[channel * count + tap] = taps[tap][channel]`. It may write 3 values past the end.
  void (*gather_patch)(const void* const* taps, DType type, std::int64_t count,
                       std::int64_t channels, float* patch) = nullptr;
  void (*finish_pixels)(const PixelsToFinish&) = nullptr;
};

}  // namespace packmul
