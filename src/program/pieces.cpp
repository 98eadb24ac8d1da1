#include "program/pieces.hpp"

#include <algorithm>

#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

/// Each piece decodes the weights anew. From so many rows on, two are still quicker than one.
constexpr std::int64_t rows_worth_halving = 384;

}  // namespace

std::int64_t even_rows(std::int64_t rows) {
  return divide_up(rows, divide_up(rows, most_window_rows));
}

Pieces::Pieces(std::span<const Sequence> sequences, bool keeps_whole) : sequences_(sequences) {
  End all{0, 0};
  ends_.reserve(sequences.size());
  for (const Sequence& it : sequences)
    all = ends_.emplace_back(End{all.rows + it.tokens, all.outputs + outputs_of(it)});
  if (all.rows == 0) return;
  if (!keeps_whole) {
    while (taken_ < all.rows) add(std::min(all.rows, taken_ + even_rows(all.rows)));
    return;
  }
  // An even number of pieces, of about the same size, lets threads end together.
  std::int64_t wanted =
      all.rows < rows_worth_halving ? 1 : round_up(divide_up(all.rows, most_window_rows), 2);
  std::int64_t end = 0;
  for (const auto [next, outputs] : ends_) {
    const std::int64_t share = divide_up(all.rows - taken_, wanted);
    const bool is_nearer = (end + next) / 2 - taken_ > share;
    if (end > taken_ && next > end && (is_nearer || next - taken_ > most_window_rows)) {
      add(end);
      wanted = std::max(wanted - 1, divide_up(all.rows - taken_, most_window_rows));
    }
    end = next;
  }
  add(end);
}

void Pieces::add(std::int64_t end) {
  most_rows_ = std::max(most_rows_, pieces_.emplace_back(Rows{taken_, end - taken_}).count);
  taken_ = end;
}

std::size_t Pieces::sequence_of(std::int64_t row) const {
  return std::ranges::upper_bound(ends_, row, {}, &End::rows) - ends_.begin();
}

void Pieces::list_segments(Rows window, std::vector<Segment>& segments) const {
  segments.clear();
  const std::int64_t last = window.first + window.count;
  std::int64_t from = window.first;
  for (std::size_t i = sequence_of(from); from < last; ++i) {
    const std::int64_t to = std::min(ends_[i].rows, last);
    if (to == from) continue;
    const std::int64_t outputs = to - ends_[i].rows + outputs_of(sequences_[i]);
    segments.push_back({&sequences_[i], from - window.first, to - from,
                        std::clamp<std::int64_t>(outputs, 0, to - from)});
    from = to;
  }
}

std::int64_t Pieces::outputs_before(std::int64_t row) const {
  const std::size_t i = sequence_of(row);
  return ends_[i].outputs - std::min(ends_[i].rows - row, outputs_of(sequences_[i]));
}

}  // namespace packmul
