// Takes the rows through a program, piece by piece.

#include <algorithm>
#include <utility>
#include <vector>

#include "program/frame.hpp"
#include "program/prefetcher.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/nested.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

/// Enough to repay the decoding of the weights. More would only leave the cache.
constexpr std::int64_t most_piece_rows = 512;

std::int64_t outputs_of(const Sequence& sequence) {
  return sequence.outputs.value_or(sequence.tokens);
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
    if (!it.mask.empty() && std::ssize(it.mask) != cache.tokens() + it.tokens) {
      fail("run: the mask has ", it.mask.size(), " tokens, but ", cache.tokens(),
           " are cached and ", it.tokens, " are new.");
    }
  }
}

/// Returns the number of rows.
std::int64_t check_run(const Plan& plan, std::span<const ConstMatrix> inputs,
                       std::span<const Sequence> sequences, const Matrix& output) {
  std::int64_t rows = 0;
  std::int64_t outputs = 0;
  std::vector<const KvCache*> caches;
  for (const Sequence& it : sequences) {
    check_sequence(plan, it);
    caches.insert(caches.end(), it.caches.begin(), it.caches.end());
    rows += it.tokens;
    outputs += outputs_of(it);
  }
  std::ranges::sort(caches);
  if (std::ranges::adjacent_find(caches) != caches.end())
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
        sequences_(sequences),
        output_(output),
        options_(options),
        rows_(check_run(plan, inputs, sequences, output)),
        piece_rows_(rows_ == 0 ? 0 : divide_up(rows_, divide_up(rows_, most_piece_rows))),
        frame_(plan, piece_rows_, options),
        no_bias_(output.columns + tile_rows) {}

  void run(const Executor& executor) {
    if (!is_short()) return run_pieces(executor);
    Prefetcher& prefetcher =
        prefetcher_.emplace(*plan_.prefetch_lists, executor.threads(), frame_.kernels.stream_tiles);
    in_one_region(
        executor, [&](const Executor& team) { run_pieces(team); },
        [&](int thread) { return prefetcher.fetch_some(thread); });
    if (stored_ > 0) plan_.prefetch_lists->fill(plan_);
  }

 private:
  /// Operators on so few rows take little longer than starting a parallel region.
  [[nodiscard]] bool is_short() const { return rows_ <= batch_invariant_rows; }

  void run_pieces(const Executor& executor) {
    const std::span<const Operator> all = plan_.operators;
    const std::size_t shared = plan_.caches.empty() ? 0 : plan_.caches.back().operator_index + 1;
    for (std::int64_t first = 0; first < rows_; first += piece_rows_) {
      load(first, executor);
      run_operators(all.first(shared), executor);
      keep_rows_with_outputs(plan_.caches.empty() ? plan_.inputs : plan_.carried);
      if (frame_.rows == 0) continue;
      run_operators(all.subspan(shared), executor);
      store(executor);
    }
  }

  void load(std::int64_t first, const Executor& executor) {
    frame_.rows = std::min(piece_rows_, rows_ - first);
    frame_.segments.clear();
    std::int64_t end = -first;  // of each sequence in turn, as a row of the frame
    for (const Sequence& it : sequences_) {
      end += it.tokens;
      const std::int64_t from = std::max<std::int64_t>(0, end - it.tokens);
      const std::int64_t to = std::min(end, frame_.rows);
      if (from >= to) continue;
      const std::int64_t outputs =
          std::clamp<std::int64_t>(to - end + outputs_of(it), 0, to - from);
      frame_.segments.push_back({&it, from, to - from, outputs});
    }
    parallel_for(executor, frame_.rows, output_.columns / 4, [&](std::int64_t row) {
      for (std::size_t i = 0; i < inputs_.size(); ++i) {
        frame_.kernels.widen(part_of_row(inputs_[i], first + row, 0, inputs_[i].columns),
                             frame_.at(plan_.inputs[i], row));
      }
    });
  }

  void run_operators(std::span<const Operator> operators, const Executor& executor) {
    while (!operators.empty()) {
      if (options_.poll && !is_short()) options_.poll();
      if (prefetcher_) prefetcher_->reach(operators.data() - plan_.operators.data());
      std::size_t count = 0;
      std::int64_t cycles = 0;
      for (; count < operators.size() && operators[count].on_row; ++count)
        cycles += operators[count].outputs[0].width / 2;
      if (count == 0) {
        operators[count++].on_all_rows(frame_, executor);
      } else {
        parallel_for(executor, frame_.rows, cycles, [&](std::int64_t row) {
          for (const Operator& it : operators.first(count)) it.on_row(frame_, row);
        });
      }
      operators = operators.subspan(count);
    }
  }

  void keep_rows_with_outputs(std::span<const Node> nodes) {
    frame_.rows = 0;
    for (const Segment& it : frame_.segments) {
      const std::int64_t end = it.first_row + it.rows;
      for (std::int64_t row = end - it.outputs; row < end; ++row, ++frame_.rows) {
        if (row == frame_.rows) continue;
        for (const Node& node : nodes)
          std::copy_n(frame_.at(node, row), node.width, frame_.at(node, frame_.rows));
      }
    }
  }

  void store(const Executor& executor) {
    parallel_for(executor, frame_.rows, output_.columns / 4, [&](std::int64_t row) {
      frame_.kernels.finish(
          frame_.at(plan_.output, row), 1, no_bias_.data(),
          {address_of(output_, stored_ + row, 0), static_cast<int>(output_.columns), output_.type,
           output_.column_stride});
    });
    stored_ += frame_.rows;
  }

  const Plan& plan_;
  std::span<const ConstMatrix> inputs_;
  std::span<const Sequence> sequences_;
  const Matrix& output_;
  const RunOptions& options_;
  std::int64_t rows_;
  std::int64_t piece_rows_;
  Frame frame_;
  std::optional<Prefetcher> prefetcher_;
  std::vector<float> no_bias_;
  std::int64_t stored_ = 0;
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
    for (KvCache* cache : sequence.caches) {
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
