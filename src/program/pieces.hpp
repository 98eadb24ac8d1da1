#pragma once

// Cuts the rows of a run into the pieces that go through a program one at a time.

#include <cstdint>
#include <span>
#include <vector>

#include "packmul/program.hpp"

namespace packmul {

/// Enough to repay the decoding of the weights. More would only leave the cache.
inline constexpr std::int64_t most_window_rows = 512;

inline std::int64_t outputs_of(const Sequence& sequence) {
  return sequence.outputs.value_or(sequence.tokens);
}

/// The size of the fewest equal windows that cover so many rows, of which there is at least one.
std::int64_t even_rows(std::int64_t rows);

struct Rows {
  std::int64_t first;
  std::int64_t count;
};

/// The rows that one sequence has in a frame.
struct Segment {
  const Sequence* sequence;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t outputs;  // so many of the last rows
};

/// They do not depend on the threads, since a row's bits can depend on the rest of its piece.
class Pieces {
 public:
  /// With `keeps_whole` no sequence is cut, so a long one is a piece of several windows.
  Pieces(std::span<const Sequence> sequences, bool keeps_whole);

  [[nodiscard]] std::int64_t count() const { return std::ssize(pieces_); }
  [[nodiscard]] Rows operator[](std::int64_t index) const { return pieces_[index]; }
  [[nodiscard]] std::int64_t most_rows() const { return most_rows_; }

  void list_segments(Rows window, std::vector<Segment>& segments) const;
  [[nodiscard]] std::int64_t outputs_before(std::int64_t row) const;

 private:
  struct End {
    std::int64_t rows;
    std::int64_t outputs;
  };

  void add(std::int64_t end);
  [[nodiscard]] std::size_t sequence_of(std::int64_t row) const;

  std::span<const Sequence> sequences_;
  std::vector<End> ends_;  // of each sequence
  std::vector<Rows> pieces_;
  std::int64_t taken_ = 0;
  std::int64_t most_rows_ = 0;
};

}  // namespace packmul
