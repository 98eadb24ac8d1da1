#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "program/plan.hpp"
#include "tiles/geometry.hpp"

namespace packmul {

/// While one thread normalizes or prepares a few rows, memory would be idle. So the waiting threads
/// fetch the start of the tiles that they are likely to get in the next product.
class Prefetcher {
 public:
  /// A product reads a weight as so many `streams`, each of which the threads divide.
  Prefetcher(const Plan& plan, int threads, int streams)
      : plan_(plan), streams_(streams), threads_(threads) {}

  void reach(const Operator& it) {
    const Operator* end = plan_.operators.data() + plan_.operators.size();
    const Operator* found = std::find_if(&it, end, [](auto& one) { return !one.tiles.empty(); });
    if (found != end && found != published_)
      next_.store(published_ = found, std::memory_order_relaxed);
  }

  /// Returns false if there is nothing to fetch.
  bool fetch_some(int thread) {
    constexpr std::size_t most_bytes = 256 << 10;  // well within a second-level cache
    constexpr std::size_t turn_bytes = 8 * line_bytes;
    Progress& own = threads_[thread];
    if (const Operator* next = next_.load(std::memory_order_relaxed); next != own.of)
      own = {next, 0};
    if (own.of == nullptr) return false;
    // Each thread starts on a whole weight while there are any, as `nested_for` deals them out.
    const std::size_t weights = own.of->tiles.size();
    const std::span<const std::uint8_t> tiles = own.of->tiles[thread % weights];
    const std::size_t stream_bytes = tiles.size() / streams_;
    const std::size_t first = stream_bytes / threads_.size() * (thread / weights);
    const std::size_t share = weights > 1 ? stream_bytes - first : stream_bytes / threads_.size();
    if (own.done + turn_bytes > std::min(share, most_bytes / streams_)) return false;
    for (std::size_t stream = 0; stream < streams_; ++stream) {
      for (std::size_t byte = own.done; byte < own.done + turn_bytes; byte += line_bytes)
        __builtin_prefetch(&tiles[stream * stream_bytes + first + byte], 0, 2);
    }
    own.done += turn_bytes;
    return true;
  }

 private:
  struct alignas(line_bytes) Progress {
    const Operator* of = nullptr;
    std::size_t done = 0;  // in each stream
  };

  const Plan& plan_;
  std::size_t streams_;
  std::vector<Progress> threads_;
  alignas(line_bytes) std::atomic<const Operator*> next_{nullptr};
  alignas(line_bytes) const Operator* published_ = nullptr;
};

}  // namespace packmul
