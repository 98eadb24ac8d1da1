#pragma once

// A step of generation streams all weights through the cache, so all else that it reads comes from
// memory too, one miss after another, and memory is idle between products. Prefetching hides both.

#include <atomic>
#include <cstddef>
#include <span>
#include <vector>

#include "tiles/geometry.hpp"

namespace packmul {

struct Plan;

/// What the operators up to each product read. The addresses may be stale, which only costs time.
class PrefetchLists {
 public:
  struct Stage {
    std::size_t product;  // the index of its last operator
    std::vector<const std::byte*> lines;
    std::vector<std::span<const std::byte>> tiles;
  };

  /// Only the first call counts. It comes after a run, which has measured the weights' profiles.
  void fill(const Plan& plan);
  [[nodiscard]] std::span<const Stage> stages() const;

 private:
  std::vector<Stage> stages_;
  std::atomic<bool> is_taken_{false};
  std::atomic<bool> is_filled_{false};
};

/// For one run of few rows.
class Prefetcher {
 public:
  /// A product reads a weight as so many `streams`, each of which the threads divide.
  Prefetcher(const PrefetchLists& lists, int threads, int streams)
      : stages_(lists.stages()), streams_(streams), threads_(threads) {}

  /// The leading thread asks for all but the tiles, one product ahead.
  void reach(std::size_t operator_index);
  /// A waiting thread asks for some of the tiles that it is likely to get in the next two products.
  /// Returns false if there are no more.
  bool fetch_some(int thread);

 private:
  using Stage = PrefetchLists::Stage;

  struct alignas(line_bytes) Progress {
    const Stage* of = nullptr;
    std::size_t more_weights = 0;  // beyond its first in that stage
    std::size_t done = 0;          // in each stream of the present weight
    /// The bytes that are fetched and unused, of this stage and of the one before.
    std::size_t of_stage = 0;
    std::size_t of_earlier = 0;
  };

  std::span<const Stage> stages_;
  std::size_t streams_;
  std::vector<Progress> threads_;
  alignas(line_bytes) std::atomic<const Stage*> next_{nullptr};
  alignas(line_bytes) std::size_t reached_ = 0;  // stages
};

}  // namespace packmul
