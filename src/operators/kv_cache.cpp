#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/interface.hpp"
#include "kernels/operators/interface.hpp"
#include "operators/rows.hpp"
#include "packmul/attention.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"

namespace packmul {

KvCache::KvCache(int heads, int head_size, Precision precision, Backend backend)
    : heads_(heads), head_size_(head_size), precision_(precision), backend_(backend) {
  if (heads < 1 || head_size < 1 || head_size > max_head_size) {
    fail("KvCache: it takes at least one head of 1 to ", max_head_size, " values, not ", heads,
         " of ", head_size, ".");
  }
  const OperatorKernels& kernels = *backend.kernels().operators;
  kernels_ = precision == Precision::Fast ? &kernels.fast : &kernels.exact;
  head_bytes_ = (2 * round_up(head_size, step_columns) / kernels_->pack + 1) * page_row_bytes;
}

std::size_t KvCache::bytes() const noexcept {
  return (pages_.size() - first_token_ / page_tokens) * page_bytes();
}

void KvCache::check_rows(const char* operation, const ConstMatrix& keys,
                         const ConstMatrix& values) const {
  const std::int64_t width = std::int64_t{heads_} * head_size_;
  if (keys.rows < 0 || keys.rows != values.rows || keys.columns != width ||
      values.columns != width) {
    fail(operation, ": keys and values must have equally many rows of ", width, ", not ", keys.rows,
         " x ", keys.columns, " and ", values.rows, " x ", values.columns, ".");
  }
}

void KvCache::reserve(std::int64_t tokens) {
  // A long cache is read faster from slabs that fill a huge page.
  const std::int64_t most = divide_up(huge_page_bytes, static_cast<std::int64_t>(page_bytes()));
  std::int64_t missing =
      divide_up(tokens, page_tokens) - std::ssize(pages_) - std::ssize(reserve_.pages);
  std::vector<Page> fresh;
  while (missing > 0) {
    // Spare pages take memory too, so they are at most an eighth of the cache.
    const std::int64_t held = std::min(reserve_.taken, (tokens_ - first_token_) / page_tokens);
    const std::int64_t count = std::min(most, std::max(missing, held / 8));
    const Page slab = allocate_zeroed(count * page_bytes());
    // Each page counts its own users, and holds on to the slab.
    for (std::int64_t i = 0; i < count; ++i)
      fresh.emplace_back(slab.get() + i * page_bytes(), [slab](std::uint8_t*) {});
    missing -= count;
  }
  reserve_.pages.insert(reserve_.pages.begin(), fresh.rbegin(), fresh.rend());
}

void KvCache::make_room(std::int64_t tokens) {
  if (tokens_ % page_tokens != 0 && pages_.back().use_count() > 1) {
    Page own = allocate_zeroed(page_bytes());
    std::memcpy(own.get(), pages_.back().get(), page_bytes());
    pages_.back() = std::move(own);
  }
  const std::int64_t missing = divide_up(tokens, page_tokens) - std::ssize(pages_);
  reserve(tokens);
  pages_.reserve(pages_.size() + missing);
  for (std::int64_t i = 0; i < missing; ++i, ++reserve_.taken) {
    pages_.push_back(std::move(reserve_.pages.back()));
    reserve_.pages.pop_back();
  }
}

void KvCache::append(ConstMatrix keys, ConstMatrix values, const Executor& executor) {
  check_rows("append", keys, values);
  if (keys.rows == 0) return;
  const std::int64_t end = tokens_ + keys.rows;
  make_room(end);
  const std::int64_t first_page = tokens_ / page_tokens;
  const auto size = static_cast<int>(round_up(head_size_, step_columns));
  const std::int64_t cycles = std::min<std::int64_t>(keys.rows, page_tokens) * size * 2;
  parallel_for(executor, (std::ssize(pages_) - first_page) * heads_, cycles, [&](std::int64_t i) {
    const std::int64_t page = first_page + i / heads_;
    const std::int64_t head = i % heads_;
    const std::int64_t first = std::max(tokens_, page * page_tokens);
    const std::int64_t count = std::min(end, (page + 1) * page_tokens) - first;
    thread_local std::array<Scratch, 2> scratches;
    const auto read = [&](const ConstMatrix& all, Scratch& scratch) {
      return read_head(backend_.kernels(), rows_of(all, first - tokens_, count), head, head_size_,
                       scratch);
    };
    kernels_->store({.keys = read(keys, scratches[0]),
                     .values = read(values, scratches[1]),
                     .size = size,
                     .first_token = static_cast<int>(first % page_tokens),
                     .tokens = static_cast<int>(count),
                     .page = pages_[page].get() + head * head_bytes_,
                     .ahead = size * static_cast<int>(sizeof(float))});
  });
  tokens_ = end;
}

void KvCache::read(std::int64_t first, Matrix keys, Matrix values) const {
  check_rows("read", as_input(keys), as_input(values));
  if (first < first_token_ || keys.rows > tokens_ - first) {
    fail("read: the cache holds tokens ", first_token_, " up to ", tokens_, ", not ", keys.rows,
         " from ", first, " on.");
  }
  std::array<float, max_head_size + tile_rows> key{};
  std::array<float, max_head_size + tile_rows> value{};
  for (std::int64_t row = 0; row < keys.rows; ++row) {
    const std::int64_t token = first + row;
    for (int head = 0; head < heads_; ++head) {
      kernels_->load(pages_[token / page_tokens].get() + head * head_bytes_,
                     static_cast<int>(round_up(head_size_, step_columns)),
                     static_cast<int>(token % page_tokens), key.data(), value.data());
      write_head(backend_.kernels(), key.data(), 1, head_size_, keys, row, head);
      write_head(backend_.kernels(), value.data(), 1, head_size_, values, row, head);
    }
  }
}

void KvCache::truncate(std::int64_t tokens) {
  if (tokens < first_token_ || tokens > tokens_) {
    fail("truncate: the cache holds tokens ", first_token_, " up to ", tokens_,
         ", so it cannot end at ", tokens, ".");
  }
  pages_.resize(divide_up(tokens, page_tokens));
  tokens_ = tokens;
}

void KvCache::clear() {
  for (Page& page : pages_) {
    if (page.use_count() == 1) reserve_.pages.push_back(std::move(page));
  }
  pages_.clear();
  tokens_ = first_token_ = reserve_.taken = 0;
}

void KvCache::forget_before(std::int64_t token) {
  if (token <= first_token_) return;
  if (tokens_ == 0) {
    pages_.resize(token / page_tokens);
    make_room(token);
    tokens_ = token;
  }
  token = std::min(token, tokens_);
  for (std::int64_t page = first_token_ / page_tokens; page < token / page_tokens; ++page)
    pages_[page].reset();
  first_token_ = token;
}

}  // namespace packmul
