// Takes the rows through a program, piece by piece.

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "program/frame.hpp"
#include "program/pieces.hpp"
#include "program/prefetcher.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/nested.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

void check_mask(std::span<const std::uint8_t> mask, std::int64_t cached, std::int64_t tokens) {
  if (!mask.empty() && std::ssize(mask) != cached + tokens) {
    fail("run: the mask has ", mask.size(), " tokens, but ", cached, " are cached and ", tokens,
         " are new.");
  }
}

void check_sequence(const Plan& plan, const Sequence& it) {
  if (it.tokens < 0 || it.tokens > max_dimension || outputs_of(it) < 0 ||
      outputs_of(it) > it.tokens) {
    fail("run: a sequence of ", it.tokens, " tokens cannot have ", outputs_of(it), " outputs.");
  }
  if (it.caches.size() != plan.caches.size())
    fail("run: each sequence needs ", plan.caches.size(), " caches, not ", it.caches.size(), ".");
  for (std::size_t i = 0; i < it.caches.size(); ++i) {
    if (it.caches[i] == nullptr) fail("run: cache ", i, " is null.");
    const KvCache& cache = *it.caches[i];
    if (const CacheShape& shape = plan.caches[i];
        cache.heads() != shape.heads || cache.head_size() != shape.head_size) {
      fail("run: cache ", i, " must have ", shape.heads, " heads of ", shape.head_size, ", not ",
           cache.heads(), " of ", cache.head_size(), ".");
    }
    if (!plan.caches[i].is_only_read) {
      check_mask(it.mask, cache.tokens(), it.tokens);
    } else if (!it.cross_mask.empty() && std::ssize(it.cross_mask) != cache.tokens()) {
      fail("run: the cross mask has ", it.cross_mask.size(), " tokens, and cache ", i, " has ",
           cache.tokens(), ".");
    }
  }
  if (plan.takes_whole_sequences()) check_mask(it.mask, 0, it.tokens);
}

/// Returns the number of rows.
std::int64_t check_run(const Plan& plan, std::span<const ConstMatrix> inputs,
                       std::span<const Sequence> sequences, const Matrix& output) {
  std::int64_t rows = 0;
  std::int64_t outputs = 0;
  std::vector<std::pair<const KvCache*, bool>> caches;  // and whether each is only read
  for (const Sequence& it : sequences) {
    check_sequence(plan, it);
    for (std::size_t i = 0; i < it.caches.size(); ++i)
      caches.emplace_back(it.caches[i], plan.caches[i].is_only_read);
    rows += it.tokens;
    outputs += outputs_of(it);
  }
  std::ranges::sort(caches);
  const auto clash = [](const auto& a, const auto& b) { return a.first == b.first && !a.second; };
  if (std::ranges::adjacent_find(caches, clash) != caches.end())
    fail("run: a cache can serve only one sequence and attention. Give the other a copy.");
  if (inputs.size() != plan.inputs.size())
    fail("run: the program takes ", plan.inputs.size(), " inputs, not ", inputs.size(), ".");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].rows != rows || inputs[i].columns != plan.inputs[i].width) {
      fail("run: input ", i, " must be ", rows, " x ", plan.inputs[i].width, ", not ",
           inputs[i].rows, " x ", inputs[i].columns, ".");
    }
  }
  if (output.rows != outputs || output.columns != plan.output.width) {
    fail("run: the output must be ", outputs, " x ", plan.output.width, ", not ", output.rows,
         " x ", output.columns, ".");
  }
  return rows;
}

class Run {
 public:
  Run(const Plan& plan, std::span<const ConstMatrix> inputs, std::span<const Sequence> sequences,
      const Matrix& output, const RunOptions& options)
      : plan_(plan),
        inputs_(inputs),
        output_(output),
        options_(options),
        rows_(check_run(plan, inputs, sequences, output)),
        pieces_(sequences, plan.takes_whole_sequences()),
        no_bias_(output.columns + tile_rows) {}

  void run(const Executor& executor) {
    if (is_short()) return run_in_one_region(executor);
    const bool are_short = pieces_.most_rows() <= most_window_rows;
    if (plan_.takes_whole_sequences() && are_short) return run_side_by_side(executor);
    run_in_turn(executor);
  }

 private:
  /// Operators on so few rows take little longer than starting a parallel region.
  [[nodiscard]] bool is_short() const { return rows_ <= batch_invariant_rows; }

  [[nodiscard]] Frame new_frame() const {
    return {plan_, pieces_.most_rows(), std::min(pieces_.most_rows(), most_window_rows), options_};
  }

  void run_in_turn(const Executor& executor) {
    Frame frame = new_frame();
    for (std::int64_t i = 0; i < pieces_.count(); ++i) run_piece(frame, pieces_[i], executor);
  }

  void run_in_one_region(const Executor& executor) {
    Prefetcher& prefetcher = prefetcher_.emplace(*plan_.prefetch_lists, executor.threads(),
                                                 options_.backend.kernels().stream_tiles);
    in_one_region(
        executor, [&](const Executor& team) { run_in_turn(team); },
        [&](int thread) { return prefetcher.fetch_some(thread); });
    if (output_.rows > 0) plan_.prefetch_lists->fill(plan_);
  }

  /// Each thread takes a piece through the whole program, so its rows stay in that core's cache,
  /// and no thread waits for another until the last pieces.
  void run_side_by_side(const Executor& executor) {
    unfinished_ = pieces_.count();
    nested_for(executor, pieces_.count(), any_run, [&](std::int64_t i, const Executor& team) {
      try {
        Frame frame = new_frame();
        run_piece(frame, pieces_[i], team);
        --unfinished_;
      } catch (...) {
        has_failed_ = true;
        throw;
      }
    });
  }

  void run_piece(Frame& frame, Rows piece, const Executor& executor) {
    const std::span<const Operator> all = plan_.operators;
    for (std::size_t begin = 0; !has_failed_;) {
      const auto whole = std::ranges::find_if(all.subspan(begin), &Operator::takes_whole_sequences);
      const auto end = begin + static_cast<std::size_t>(whole - all.subspan(begin).begin());
      const std::int64_t step = even_rows(piece.count);
      for (std::int64_t first = 0; first < piece.count; first += step) {
        const Rows window{piece.first + first, std::min(step, piece.count - first)};
        show(frame, piece, window);
        if (begin == 0) load(frame, window.first, executor);
        if (end < all.size()) {
          run_operators(frame, all.subspan(begin, end - begin), executor);
        } else {
          finish(frame, begin, window.first, executor);
        }
      }
      if (end == all.size()) return;
      show(frame, piece, piece);
      run_operators(frame, all.subspan(end, 1), executor);
      begin = end + 1;
    }
  }

  void show(Frame& frame, Rows piece, Rows window) const {
    frame.window_start = window.first - piece.first;
    frame.rows = window.count;
    pieces_.list_segments(window, frame.segments);
  }

  void load(const Frame& frame, std::int64_t first, const Executor& executor) const {
    parallel_for(executor, frame.rows, output_.columns / 4, [&](std::int64_t row) {
      for (std::size_t i = 0; i < inputs_.size(); ++i) {
        frame.kernels.widen(part_of_row(inputs_[i], first + row, 0, inputs_[i].columns),
                            frame.at(plan_.inputs[i], row));
      }
    });
  }

  /// Runs the operators from `begin` on, and stores the outputs of a window that starts at `first`.
  void finish(Frame& frame, std::size_t begin, std::int64_t first, const Executor& executor) {
    const std::span<const Operator> all = plan_.operators;
    const std::size_t shared = plan_.operators_for_all_tokens;
    run_operators(frame, all.subspan(begin, shared - begin), executor);
    keep_rows_with_outputs(frame);
    if (frame.rows == 0) return;
    run_operators(frame, all.subspan(shared), executor);
    const std::int64_t stored = pieces_.outputs_before(first);
    parallel_for(executor, frame.rows, output_.columns / 4, [&](std::int64_t row) {
      frame.kernels.finish(frame.at(plan_.output, row), 1, no_bias_.data(),
                           {address_of(output_, stored + row, 0), static_cast<int>(output_.columns),
                            output_.type, output_.column_stride});
    });
  }

  void run_operators(Frame& frame, std::span<const Operator> operators, const Executor& team) {
    while (!operators.empty() && !has_failed_) {
      if (options_.poll && !is_short() && std::this_thread::get_id() == caller_) options_.poll();
      if (prefetcher_) prefetcher_->reach(operators.data() - plan_.operators.data());
      // While no thread is free to help, smaller tasks would only cost time.
      const Executor& executor = unfinished_ >= team.threads() ? alone_ : team;
      std::size_t count = 0;
      std::int64_t cycles = 0;
      for (; count < operators.size() && operators[count].on_row; ++count)
        cycles += operators[count].outputs[0].width / 2;
      if (count == 0) {
        operators[count++].on_all_rows(frame, executor);
      } else {
        parallel_for(executor, frame.rows, cycles, [&](std::int64_t row) {
          for (const Operator& it : operators.first(count)) it.on_row(frame, row);
        });
      }
      operators = operators.subspan(count);
    }
  }

  void keep_rows_with_outputs(Frame& frame) const {
    frame.rows = 0;
    for (Segment& it : frame.segments) {
      const std::int64_t end = it.first_row + it.rows;
      it = {it.sequence, frame.rows, it.outputs, it.outputs};
      for (std::int64_t row = end - it.outputs; row < end; ++row, ++frame.rows) {
        if (row == frame.rows) continue;
        for (const Node& node : plan_.carried)
          std::copy_n(frame.at(node, row), node.width, frame.at(node, frame.rows));
      }
    }
  }

  const Plan& plan_;
  std::span<const ConstMatrix> inputs_;
  const Matrix& output_;
  const RunOptions& options_;
  std::int64_t rows_;
  Pieces pieces_;
  std::optional<Prefetcher> prefetcher_;
  std::vector<float> no_bias_;
  const Threads alone_{1};
  std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<std::int64_t> unfinished_{0};  // of the pieces that run side by side
  std::atomic<bool> has_failed_{false};
};

}  // namespace

std::vector<KvCache> Program::new_caches(Precision precision, Backend backend) const {
  std::vector<KvCache> caches;
  caches.reserve(plan_->caches.size());
  for (const CacheShape& it : plan_->caches)
    caches.emplace_back(it.heads, it.head_size, precision, backend);
  return caches;
}

void Program::run(std::span<const ConstMatrix> inputs, std::span<const Sequence> sequences,
                  Matrix output, const RunOptions& options, const Executor& executor) const {
  Run run(*plan_, inputs, sequences, output, options);
  std::vector<std::pair<KvCache*, std::int64_t>> lengths;
  for (const Sequence& sequence : sequences) {
    for (std::size_t i = 0; i < sequence.caches.size(); ++i) {
      if (plan_->caches[i].is_only_read) continue;
      KvCache* cache = sequence.caches[i];
      lengths.emplace_back(cache, cache->tokens());
      cache->reserve(cache->tokens() + sequence.tokens);
    }
  }
  try {
    run.run(executor);
  } catch (...) {
    for (const auto& [cache, tokens] : lengths) cache->truncate(tokens);
    throw;
  }
}

}  // namespace packmul
