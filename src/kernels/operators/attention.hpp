#pragma once

// Attention to one block of keys. Tokens lie across the lanes for the scores, and a head's values
// do for the weighted sum, so both are the same broadcast-and-multiply as a product's.

#include "kernels/operators/math.hpp"
#include "kernels/operators/pages.hpp"

namespace packmul::PACKMUL_ISA {

static_assert(query_stride >= block_tokens, "rows of scores lie as far apart as queries");

/// The sums of some rows with `float_tile.tiles` of a page's two lines.
template <int Rows>
struct AttentionSums {
  static constexpr int tiles = float_tile.tiles;
  Floats lines[Rows][tiles];

  PACKMUL_INLINE AttentionSums() {
    for_each([](int, int, Floats& line) PACKMUL_INLINE_LAMBDA { line = {}; });
  }

  template <class Body>
  PACKMUL_INLINE void for_each(Body body) {
    PACKMUL_UNROLL
    for (int i = 0; i < Rows * tiles; ++i)
      body(i / tiles, i % tiles * tile_rows, lines[i / tiles][i % tiles]);
  }

  /// Asks for as many bytes `ahead` as it reads, which keeps memory busy at an even rate.
  template <class Dot>
  PACKMUL_INLINE void add(const std::uint8_t* words, int depth, const float* shared,
                          const std::uint8_t* ahead) {
    for (std::ptrdiff_t i = 0; i < depth; ++i) {
      prefetch<tiles * line_bytes, Cache::Second>(ahead, i * page_row_bytes);
      PACKMUL_UNROLL
      for (int part = 0; part < Dot::parts; ++part) {
        Floats stored[tiles];
        PACKMUL_UNROLL
        for (int tile = 0; tile < tiles; ++tile) {
          const Floats line = read_line<F32>(words + i * page_row_bytes + tile * line_bytes);
          stored[tile] = each<Dot::unpack>(line, part);
        }
        for_each([&](int row, int lane, Floats& line) PACKMUL_INLINE_LAMBDA {
          const float* word = shared + row * query_stride + i * Dot::parts + part;
          line = each<Dot::add>(stored[lane / tile_rows], word, line);
        });
        for_each([](int, int, Floats& line) PACKMUL_INLINE_LAMBDA { pin_line(line); });
      }
    }
  }
};

/// The tokens of a block that any of some rows sees, from the start of a page.
struct KeyRange {
  int begin;
  int end;
};

template <class Pages, int Rows>
[[gnu::noinline]] void score_keys(const AttentionTask& task, KeyRange keys, const float* queries,
                                  float* scores) {
  const PageLayout<Pages> layout{task.size};
  for (int key = keys.begin; key < keys.end; key += float_tile.tiles * tile_rows) {
    const std::uint8_t* words = task.pages[key / page_tokens] + key % page_tokens * 4;
    prefetch<float_tile.tiles * line_bytes>(words, layout.scales());
    AttentionSums<Rows> sums;
    sums.template add<typename Pages::KeyDot>(words, layout.key_words(), queries,
                                              words + layout.values());
    sums.for_each([&](int row, int lane, const Floats& line) PACKMUL_INLINE_LAMBDA {
      write_line(scores + row * query_stride + key + lane,
                 each<Pages::scores>(line, read_line<F32>(words + layout.scales() + 4 * lane)));
    });
  }
}

template <class Pages, int Rows>
[[gnu::noinline]] void weigh_values(const AttentionTask& task, KeyRange keys, const float* weights,
                                    float* partials) {
  using Dot = typename Pages::ValueDot;
  const PageLayout<Pages> layout{task.size};
  for (int index = 0; index < task.size; index += float_tile.tiles * tile_rows) {
    const std::ptrdiff_t place = layout.value(0, index);
    AttentionSums<Rows> sums;
    for (int key = keys.begin; key < keys.end; key += page_tokens) {
      const int depth = (smaller(page_tokens, keys.end - key) + Pages::pack - 1) / Pages::pack;
      const std::uint8_t* words = task.pages[key / page_tokens] + layout.values() + place;
      const std::uint8_t* next = task.pages[key / page_tokens + block_pages];
      sums.template add<Dot>(words, depth, weights + key / Dot::shared_pack,
                             next != nullptr ? next + place : words);
    }
    sums.for_each([&](int row, int lane, const Floats& line) PACKMUL_INLINE_LAMBDA {
      write_line(partials + row * (task.size + tile_rows) + index + lane, line);
    });
  }
}

PACKMUL_INLINE int place_in_block(const AttentionTask& task, std::int64_t key) {
  return static_cast<int>(
      smaller<std::int64_t>(larger<std::int64_t>(key - task.first_key, 0), block_tokens));
}

/// Gives the keys that a row does not see a score of minus infinity.
PACKMUL_INLINE void hide_keys(const AttentionTask& task, const QueryRow& row, KeyRange keys,
                              float* scores) {
  const int begin = place_in_block(task, row.begin);
  const int end = place_in_block(task, row.end);
  const auto hide = [&](int first, int last) PACKMUL_INLINE_LAMBDA {
    for (int key = first / lanes * lanes; key < last; key += lanes) {
      const I32 places = as<I32>(lane_indices()) + key;
      I32 is_seen = (places >= begin) & (places < end);
      if (task.mask != nullptr) is_seen &= as<I32>(read_bytes(task.mask + key)) != 0;
      write(scores + key, is_seen ? read<F32>(scores + key) : splat(-__builtin_inff()));
    }
  };
  if (task.mask != nullptr) return hide(keys.begin, keys.end);
  hide(keys.begin, smaller(begin, keys.end));
  hide(larger(end, keys.begin), keys.end);
}

/// Turns a row's scores into the weights of the values, in place. The keys are whole pages.
template <class Pages>
PACKMUL_INLINE SoftmaxState soften(const AttentionTask& task, int index, KeyRange keys,
                                   float* scores) {
  const QueryRow& row = task.rows[index];
  float scale = row.scale;
  if (task.soft_cap > 0) {
    for (int key = keys.begin; key < keys.end; key += lanes)
      write(scores + key, hyperbolic_tangent(read<F32>(scores + key) * (scale / task.soft_cap)));
    scale = task.soft_cap;
  } else if (task.biases != nullptr) {
    const float* bias = task.biases[index];
    for (int key = keys.begin; key < keys.end; key += lanes) {
      write(scores + key,
            multiply_add(read<F32>(scores + key), splat(scale), read<F32>(bias + key)));
    }
    scale = 1;
  }
  hide_keys(task, row, keys, scores);
  Floats peaks = filled(splat(-__builtin_inff()));
  for (int key = keys.begin; key < keys.end; key += page_tokens) {
    const Floats first = read_line<F32>(scores + key);
    peaks = each<larger<F32>>(each<larger<F32>>(first, read_line<F32>(scores + key + tile_rows)),
                              peaks);
  }
  const float largest = larger(lowest_score, largest_lane(peaks) * scale);
  Floats sums{};
  for (int key = keys.begin; key < keys.end; key += page_tokens) {
    const auto weights = [&](int first) PACKMUL_INLINE_LAMBDA {
      // Not fused, so that the largest score gives exactly 0 however large it is.
      return each<power_of_two<Pages::exp_degree>>(read_line<F32>(scores + first) * scale -
                                                   largest);
    };
    const Floats low = weights(key);
    const Floats high = weights(key + tile_rows);
    sums = sums + (low + high);
#if PACKMUL_HAS_BF16
    if constexpr (Pages::ValueDot::shared_pack == 2) {
      write_line(scores + key / 2, each<narrow_to_bfloats>(low, high));
      continue;
    }
#endif
    write_line(scores + key, low);
    write_line(scores + key + tile_rows, high);
  }
  return {largest, sum_of_lanes(sums)};
}

template <class Pages>
[[gnu::noinline]] void soften_rows(const AttentionTask& task, int first, int count, KeyRange keys,
                                   float* scores) {
  for (int i = 0; i < count; ++i) {
    for (const Upcoming& it : task.upcoming) {
      for (int byte = 0; first + i < it.rows && byte < it.bytes; byte += line_bytes)
        prefetch<line_bytes, Cache::Second>(it.first, (first + i) * it.stride + byte);
    }
    write(task.partials + (first + i) * (task.size + tile_rows) + task.size,
          soften<Pages>(task, first + i, keys, scores + i * query_stride));
  }
}

template <class Pages>
void attend(const AttentionTask& task) {
  alignas(line_bytes) float scores[float_tile.rows * query_stride];
  for_row_groups<float_tile.rows>(task.row_count, [&]<int Rows>(int first) {
    const int begin = place_in_block(task, task.rows[first].begin) / page_tokens * page_tokens;
    const int end = larger(begin, place_in_block(task, task.rows[first + Rows - 1].end));
    const KeyRange whole{begin, (end + page_tokens - 1) / page_tokens * page_tokens};
    score_keys<Pages, Rows>(task, whole, task.queries + first * query_stride, scores);
    soften_rows<Pages>(task, first, Rows, whole, scores);
    weigh_values<Pages, Rows>(task, {begin, end}, scores,
                              task.partials + first * (task.size + tile_rows));
  });
}

inline void merge_partials(const float* partials, int rows, int size, float* totals) {
  for (int row = 0; row < rows; ++row, partials += size + tile_rows, totals += size + tile_rows) {
    const auto added = read<SoftmaxState>(partials + size);
    const auto before = read<SoftmaxState>(totals + size);
    const float largest = larger(added.largest, before.largest);
    const F32 old_share = power_of_two(splat(before.largest - largest));
    const F32 new_share = power_of_two(splat(added.largest - largest));
    for (int i = 0; i < size; i += lanes) {
      write(totals + i,
            multiply_add(read<F32>(partials + i), new_share, read<F32>(totals + i) * old_share));
    }
    write(totals + size,
          SoftmaxState{largest, before.sum * old_share[0] + added.sum * new_share[0]});
  }
}

}  // namespace packmul::PACKMUL_ISA
