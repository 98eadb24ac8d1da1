// Cuts attention into tasks. A task has all the queries of some tokens that share a head of the
// cache, so each key is loaded once for all of them.

#include "operators/attention.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <vector>

#include "kernels/operators/interface.hpp"
#include "operators/rows.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

constexpr std::int64_t wanted_task_rows = 96;
/// With fewer tasks than this for each thread, the threads share out the blocks of keys too.
constexpr std::int64_t enough_tasks_a_thread = 8;
constexpr float log2_e = std::numbers::log2e_v<float>;

void check_queries(const Queries& it, const Queries& first, const AttentionOptions& options) {
  const KvCache& cache = it.cache;
  if (it.queries.columns != first.queries.columns || cache.heads() != first.cache.heads() ||
      cache.head_size() != first.cache.head_size() ||
      cache.precision() != first.cache.precision()) {
    fail("attention: all sequences must have the same heads and precision.");
  }
  const std::int64_t rows = it.queries.rows;
  if (it.results.rows != rows || it.results.columns != it.queries.columns) {
    fail("attention: the results must be ", rows, " x ", it.queries.columns, ", not ",
         it.results.rows, " x ", it.results.columns, ".");
  }
  if (rows < 0 || (rows > cache.tokens() && (options.is_causal || options.bias)))
    fail("attention: ", rows, " queries cannot be the last of ", cache.tokens(), " tokens.");
  if (!it.mask.empty() && std::ssize(it.mask) != cache.tokens()) {
    fail("attention: the mask has ", it.mask.size(), " tokens, and the cache ", cache.tokens(),
         ".");
  }
  const std::int64_t oldest = options.window > 0 ? cache.tokens() - rows + 1 - options.window : 0;
  if (rows > 0 && std::max<std::int64_t>(oldest, 0) < cache.first_token())
    fail("attention: the cache has forgotten the tokens before ", cache.first_token(), ".");
}

}  // namespace

class AttentionCall {
 public:
  AttentionCall(std::span<const Queries> sequences, const AttentionOptions& options)
      : sequences_(options.is_causal || options.bias
                       ? std::vector(sequences.begin(), sequences.end())
                       : joined(sequences)),
        options_(options),
        first_(sequences[0].cache),
        backend_(first_.backend_.kernels()),
        size_(static_cast<int>(round_up(first_.head_size(), step_columns))),
        group_(sequences[0].queries.columns / first_.head_size() / first_.heads()),
        scale_(options.scale.value_or(1 / std::sqrt(static_cast<float>(first_.head_size())))) {
    const std::int64_t most_tokens = std::max<std::int64_t>(1, wanted_task_rows / group_);
    for (const Queries& it : sequences_) {
      if (it.cache.kernels_ != first_.kernels_)
        fail("attention: all caches must have the same back end.");
      for (int head = 0; head < first_.heads(); ++head) {
        // Late tokens see the most keys, so they come first.
        for (std::int64_t end = it.queries.rows; end > 0; end -= most_tokens)
          add_task(it, head, std::max<std::int64_t>(0, end - most_tokens), end);
      }
    }
  }

  void run(const Executor& executor) const {
    const std::int64_t count = std::ssize(tasks_);
    if (count == 0) return;
    const std::int64_t block_cycles = (most_rows_ + 4) * size_ * 12;
    const bool is_few = count < enough_tasks_a_thread * executor.threads();
    if (!is_few || executor.threads() == 1 || blocks_ == count) {
      const auto whole = [&](std::int64_t i) { run_whole(tasks_[i]); };
      return parallel_for(executor, count, block_cycles * blocks_ / count, whole, 1);
    }
    thread_local Scratch scratch;
    auto* partials = scratch.take<float>(blocks_ * partial_floats());
    parallel_for(executor, blocks_, block_cycles, [&](std::int64_t i) {
      const Task& task = *(std::ranges::upper_bound(tasks_, i, {}, &Task::blocks_before) - 1);
      if (i == task.blocks_before) prefetch_first_keys(task);
      attend(task, prepare(task), i - task.blocks_before, partials + i * partial_floats());
    });
    parallel_for(executor, count, most_rows_ * size_ * blocks_ / count, [&](std::int64_t i) {
      const Task& task = tasks_[i];
      float* totals = partials + task.blocks_before * partial_floats();
      for (std::int64_t block = 1; block < task.blocks; ++block)
        backend_.operators->merge(totals + block * partial_floats(), task.rows, size_, totals);
      store(task, totals);
    });
  }

 private:
  struct Task {
    const Queries* sequence;
    int head;
    std::int64_t first_row;  // of the queries
    int rows;                // a row for each token and head of the group
    std::int64_t first_block;
    std::int64_t blocks;
    std::int64_t blocks_before;  // in all earlier tasks
  };

  struct PreparedQueries {
    const float* words;
    const QueryRow* rows;
  };

  /// Beams attend to copies of one source. As one sequence, they read it only once.
  static std::vector<Queries> joined(std::span<const Queries> sequences) {
    const auto follows = [](const ConstMatrix& a, const ConstMatrix& b) {
      return b.data == part_of_row(a, a.rows, 0, 0).data && a.type == b.type &&
             a.row_stride == b.row_stride && a.column_stride == b.column_stride;
    };
    std::vector<Queries> result{sequences[0]};
    for (const Queries& it : sequences.subspan(1)) {
      Queries& last = result.back();
      if (it.cache.pages_ == last.cache.pages_ && it.cache.tokens() == last.cache.tokens() &&
          it.cache.kernels_ == last.cache.kernels_ && std::ranges::equal(it.mask, last.mask) &&
          follows(last.queries, it.queries) &&
          follows(as_input(last.results), as_input(it.results))) {
        last.results.rows = last.queries.rows += it.queries.rows;
      } else {
        result.push_back(it);
      }
    }
    return result;
  }

  [[nodiscard]] QueryRow keys_of(const Queries& it, std::int64_t row) const {
    if (!options_.is_causal) {
      std::int64_t end = it.cache.tokens();
      while (!it.mask.empty() && end > 0 && it.mask[end - 1] == 0) --end;
      return {0, 0, end};
    }
    return window_to(it.cache.tokens() - it.queries.rows + row + 1);
  }

  [[nodiscard]] QueryRow window_to(std::int64_t end) const {
    return {0, options_.window > 0 ? std::max<std::int64_t>(0, end - options_.window) : 0, end};
  }

  void add_task(const Queries& it, int head, std::int64_t first, std::int64_t end) {
    const std::int64_t first_block = keys_of(it, first).begin / block_tokens;
    // Without any key, one empty block gives the zeros.
    const std::int64_t end_key = std::max<std::int64_t>(keys_of(it, end - 1).end, 1);
    const std::int64_t blocks = divide_up(end_key, block_tokens) - first_block;
    const auto rows = static_cast<int>((end - first) * group_);
    tasks_.push_back({&it, head, first, rows, first_block, blocks, blocks_});
    blocks_ += blocks;
    most_rows_ = std::max<std::int64_t>(most_rows_, rows);
  }

  [[nodiscard]] std::int64_t partial_floats() const { return most_rows_ * (size_ + tile_rows); }

  [[nodiscard]] PreparedQueries prepare(const Task& task) const {
    thread_local Scratch word_scratch;
    thread_local Scratch row_scratch;
    auto* words = word_scratch.take<float>(task.rows * query_stride);
    auto* rows = row_scratch.take<QueryRow>(task.rows);
    thread_local Scratch query_scratch;
    const auto tokens = static_cast<int>(task.rows / group_);
    const ConstMatrix queries = rows_of(task.sequence->queries, task.first_row, tokens);
    for (int i = 0; i < group_; ++i) {
      first_.kernels_->prepare_queries(
          read_head(backend_, queries, task.head * group_ + i, first_.head_size(), query_scratch),
          tokens, size_, static_cast<int>(group_), words + i * query_stride, rows + i);
    }
    QueryRow keys = keys_of(*task.sequence, task.first_row);
    for (QueryRow* row = rows; row < rows + task.rows; row += group_) {
      for (QueryRow& it : std::span(row, group_)) {
        // Never zero, which would turn the infinite scores of hidden keys into NaN.
        it = {std::max(it.scale * scale_ * log2_e, std::numeric_limits<float>::min()), keys.begin,
              keys.end};
      }
      if (options_.is_causal) keys = window_to(keys.end + 1);
    }
    return {words, rows};
  }

  /// Those of a later block are prefetched by the kernel, during the block before.
  void prefetch_first_keys(const Task& task) const {
    const KvCache& cache = task.sequence->cache;
    if (task.sequence->queries.rows > batch_invariant_rows) return;
    const auto pages = std::span(cache.pages_).subspan(task.first_block * block_pages);
    for (const auto& page : pages.first(std::min<std::size_t>(pages.size(), block_pages))) {
      for (std::size_t byte = 0; page && byte < cache.head_bytes_ / 2; byte += line_bytes)
        __builtin_prefetch(page.get() + task.head * cache.head_bytes_ + byte, 0, 2);
    }
  }

  /// A head's rows are shifted views of one line of biases, so a task looks up few.
  const float* const* biases_of(const Task& task, std::int64_t block,
                                const RelativeBias& bias) const {
    thread_local Scratch line_scratch;
    thread_local Scratch row_scratch;
    const Queries& it = *task.sequence;
    const std::int64_t tokens = task.rows / group_;
    const std::int64_t keys = round_up(it.cache.tokens(), page_tokens) - block * block_tokens;
    const std::int64_t length = std::min<std::int64_t>(keys, block_tokens) + tokens - 1;
    const std::int64_t last_query =
        it.cache.tokens() - it.queries.rows + task.first_row + tokens - 1;
    const std::int64_t reach = std::ssize(bias.buckets) / 2;
    auto* lines = line_scratch.take<float>(group_ * length + bias.table.rows);
    auto* rows = row_scratch.take<const float*>(task.rows);
    float* learnt = lines + group_ * length;
    for (std::int64_t head = 0; head < group_; ++head) {
      backend_.widen(
          part_of_row(transposed(bias.table), task.head * group_ + head, 0, bias.table.rows),
          learnt);
      for (std::int64_t i = 0; i < length; ++i) {
        const std::int64_t distance =
            std::clamp(block * block_tokens + i - last_query, -reach, reach);
        lines[head * length + i] = learnt[bias.buckets[reach + distance]] * log2_e;
      }
    }
    for (int i = 0; i < task.rows; ++i)
      rows[i] = lines + i % group_ * length + tokens - 1 - i / group_;
    return rows;
  }

  [[nodiscard]] Upcoming heads_of(const Task& task, const ConstMatrix& matrix) const {
    const std::int64_t width = group_ * first_.head_size();
    const std::int64_t size = size_of(matrix.type);
    return {part_of_row(matrix, task.first_row, task.head * width, width).data,
            matrix.row_stride * size, static_cast<int>(width * size),
            static_cast<int>(task.rows / group_)};
  }

  void attend(const Task& task, PreparedQueries queries, std::int64_t index,
              float* partials) const {
    const KvCache& cache = task.sequence->cache;
    const std::int64_t block = task.first_block + index;
    AttentionTask job{.pages = {},
                      .first_key = block * block_tokens,
                      .mask = nullptr,
                      .size = size_,
                      .queries = queries.words,
                      .rows = queries.rows,
                      .row_count = task.rows,
                      .soft_cap = options_.soft_cap * log2_e,
                      .biases = options_.bias ? biases_of(task, block, *options_.bias) : nullptr,
                      .partials = partials,
                      .upcoming = {}};
    if (index == 0) job.upcoming[0] = heads_of(task, as_input(task.sequence->results));
    if (const Task* next = &task + 1; index == 0 && next != tasks_.data() + tasks_.size())
      job.upcoming[1] = heads_of(*next, next->sequence->queries);
    const auto pages = std::span(cache.pages_).subspan(block * block_pages);
    for (std::size_t i = 0; i < std::min(pages.size(), std::size(job.pages)); ++i) {
      if (pages[i]) job.pages[i] = pages[i].get() + task.head * cache.head_bytes_;
    }
    std::array<std::uint8_t, block_tokens> padded;
    if (!task.sequence->mask.empty()) {
      const auto rest =
          task.sequence->mask.first(queries.rows[task.rows - 1].end).subspan(job.first_key);
      const auto mask = rest.first(std::min(rest.size(), padded.size()));
      if (std::ranges::find(mask, 0) != mask.end()) {
        std::fill(std::ranges::copy(mask, padded.begin()).out, padded.end(), 0);
        job.mask = padded.data();
      }
    }
    first_.kernels_->attend(job);
  }

  void run_whole(const Task& task) const {
    thread_local Scratch scratch;
    auto* totals = scratch.take<float>(2 * partial_floats());
    float* partials = totals + partial_floats();
    prefetch_first_keys(task);
    const PreparedQueries queries = prepare(task);
    for (std::int64_t block = 0; block < task.blocks; ++block) {
      attend(task, queries, block, block == 0 ? totals : partials);
      if (block > 0) backend_.operators->merge(partials, task.rows, size_, totals);
    }
    store(task, totals);
  }

  /// A sink is one more partial result, without values.
  void add_sink(std::int64_t head, const ConstVector& sinks, float* total) const {
    std::array<float, max_head_size + tile_rows> partial{};
    SoftmaxState state{0, 1};
    backend_.widen(part_of(sinks, head, 1), &state.largest);
    state.largest *= log2_e;
    std::memcpy(&partial[size_], &state, sizeof state);
    backend_.operators->merge(partial.data(), 1, size_, total);
  }

  void store(const Task& task, float* totals) const {
    for (std::int64_t row = task.first_row; row < task.first_row + task.rows / group_; ++row) {
      for (std::int64_t head = task.head * group_; head < (task.head + 1) * group_; ++head) {
        if (options_.sinks) add_sink(head, *options_.sinks, totals);
        SoftmaxState state;
        std::memcpy(&state, totals + size_, sizeof state);
        write_head(backend_, totals, state.sum == 0 ? 0 : 1 / state.sum, first_.head_size(),
                   task.sequence->results, row, head);
        totals += size_ + tile_rows;
      }
    }
  }

  std::vector<Queries> sequences_;
  const AttentionOptions& options_;
  const KvCache& first_;
  const BackendKernels& backend_;
  int size_;
  std::int64_t group_;
  float scale_;
  std::vector<Task> tasks_;
  std::int64_t blocks_ = 0;
  std::int64_t most_rows_ = 0;
};

void check_attention(std::int64_t width, const KvCache& cache, const AttentionOptions& options) {
  if (width < 1 || width % (std::int64_t{cache.heads()} * cache.head_size()) != 0) {
    fail("attention: queries of ", width, " values do not divide evenly among ", cache.heads(),
         " heads of ", cache.head_size(), ".");
  }
  if (options.scale && (!std::isfinite(*options.scale) || *options.scale <= 0))
    fail("attention: the scale must be positive, not ", *options.scale, ".");
  if (options.window < 0 || !std::isfinite(options.soft_cap) || options.soft_cap < 0)
    fail("attention: the window and the soft cap must each be positive, or 0 for none.");
  if (options.window > 0 && !options.is_causal) fail("attention: only a causal one has a window.");
  const std::int64_t heads = width / cache.head_size();
  if (options.sinks && options.sinks->size != heads)
    fail("attention: ", heads, " heads need as many sinks, not ", options.sinks->size, ".");
  if (!options.bias) return;
  const auto& [table, buckets] = *options.bias;
  if (options.soft_cap > 0) fail("attention: a bias cannot go with a soft cap.");
  if (table.columns != heads)
    fail("attention: ", heads, " heads need as many columns of biases, not ", table.columns, ".");
  const auto is_row = [rows = table.rows](std::int32_t it) { return it >= 0 && it < rows; };
  if (buckets.size() % 2 == 0 || !std::ranges::all_of(buckets, is_row))
    fail("attention: a bias needs an odd number of buckets, each a row of its table.");
}

void attention(std::span<const Queries> sequences, const AttentionOptions& options,
               const Executor& executor) {
  if (sequences.empty()) return;
  check_attention(sequences[0].queries.columns, sequences[0].cache, options);
  for (const Queries& it : sequences) check_queries(it, sequences[0], options);
  AttentionCall(sequences, options).run(executor);
}

}  // namespace packmul
