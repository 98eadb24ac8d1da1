#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "packmul/linear.hpp"

namespace packmul {

inline constexpr int max_head_size = 256;

struct AttentionKernels;

/// The keys and values of one sequence in one layer: in 16 bits for `Fast`, and else in float32.
/// It grows by pages, so nothing moves. A copy shares the pages until one side writes to them.
class KvCache {
 public:
  KvCache(int heads, int head_size, Precision precision = Precision::Fast,
          Backend backend = Backend());

  [[nodiscard]] int heads() const noexcept { return heads_; }
  [[nodiscard]] int head_size() const noexcept { return head_size_; }
  [[nodiscard]] Precision precision() const noexcept { return precision_; }
  /// Counts the tokens that `forget_before` has dropped, too.
  [[nodiscard]] std::int64_t tokens() const noexcept { return tokens_; }
  /// The first token that it still holds.
  [[nodiscard]] std::int64_t first_token() const noexcept { return first_token_; }
  [[nodiscard]] std::size_t bytes() const noexcept;

  /// Allocates for so many tokens in all, in larger slabs than appending them in pieces would.
  void reserve(std::int64_t tokens);
  /// Both have a row for each token, with one head after another.
  void append(ConstMatrix keys, ConstMatrix values, const Executor& executor = Threads());
  /// Gives back rows from token `first` on, as they were rounded.
  void read(std::int64_t first, Matrix keys, Matrix values) const;
  void truncate(std::int64_t tokens);
  /// Empties it, but keeps the memory for the next tokens.
  void clear();
  /// Frees the pages that a sliding window has left behind. An empty cache skips to that token.
  void forget_before(std::int64_t token);

 private:
  friend class AttentionCall;
  using Page = std::shared_ptr<std::uint8_t>;

  /// Pages that are allocated but not yet in use. A copy of the cache starts with none.
  struct Reserve {
    Reserve() = default;
    Reserve(const Reserve& /*other*/) {}
    Reserve& operator=(const Reserve& /*other*/) {
      pages.clear();  // the other's may have another size
      taken = 0;
      return *this;
    }

    std::vector<Page> pages;
    std::int64_t taken = 0;
  };

  [[nodiscard]] std::size_t page_bytes() const noexcept { return heads_ * head_bytes_; }
  void make_room(std::int64_t tokens);
  void check_rows(const char* operation, const ConstMatrix& keys, const ConstMatrix& values) const;

  int heads_;
  int head_size_;
  Precision precision_;
  Backend backend_;
  const AttentionKernels* kernels_;
  std::size_t head_bytes_;  // in one page
  std::int64_t tokens_ = 0;
  std::int64_t first_token_ = 0;
  std::vector<Page> pages_;  // null where forgotten
  Reserve reserve_;
};

/// Adds to a score what the head has learnt for the distance between key and query, as in T5.
struct RelativeBias {
  /// A row for each bucket, and a column for each head of the queries.
  ConstMatrix table;
  /// The bucket of each distance, key less query, from -reach to reach. Beyond, the ends hold.
  std::vector<std::int32_t> buckets;
};

struct AttentionOptions {
  /// Multiplies the scores. It must be positive; the default is 1 / sqrt(head size).
  std::optional<float> scale = std::nullopt;
  /// If positive, a token sees only so many, itself included.
  std::int64_t window = 0;
  /// If positive, a score s becomes `soft_cap * tanh(s / soft_cap)`.
  float soft_cap = 0;
  /// For each head of the queries, a score that takes part in the softmax but has no value.
  std::optional<ConstVector> sinks = std::nullopt;
  /// Without it, each query sees all tokens. A window needs it.
  bool is_causal = true;
  /// It cannot go with a soft cap.
  std::optional<RelativeBias> bias = std::nullopt;
};

/// The queries of the last tokens of a cache, a row for each, and where their results go. Several
/// neighbouring heads of queries may share one head of the cache. Attention that is neither causal
/// nor biased takes any number of queries, as cross-attention needs.
struct Queries {
  const KvCache& cache;
  ConstMatrix queries;
  Matrix results;
  /// Nothing, or a byte for each token of the cache that is 0 for padding.
  std::span<const std::uint8_t> mask = {};
};

/// Attention for several sequences, whose caches are alike but for their length. A query that
/// sees no token gives zeros. A row's bits depend neither on other rows nor on the threads.
void attention(std::span<const Queries> sequences, const AttentionOptions& options = {},
               const Executor& executor = Threads());

}  // namespace packmul
