#pragma once

// The two kinds of page in a cache, and the dot products that read them.

#include "kernels/convert.hpp"
#include "kernels/operators/interface.hpp"
#include "kernels/simd/transpose.hpp"
#if PACKMUL_HAS_INT8
#include "kernels/floats/short_panel.hpp"
#endif

namespace packmul::PACKMUL_ISA {

/// A dot takes a stored word in so many `parts`, each with one shared word of the other factor.
struct FloatDot {
  static constexpr int parts = 1;
  static constexpr int shared_pack = 1;
  PACKMUL_INLINE static F32 unpack(F32 words, int /*part*/) { return words; }
  PACKMUL_INLINE static F32 add(F32 words, const float* shared, F32 sums) {
    return multiply_add_shared(words, shared_word<F32>(shared), sums);
  }
};

struct FloatPages {
  static constexpr int pack = 1;
  static constexpr int exp_degree = 6;
  using KeyDot = FloatDot;
  using ValueDot = FloatDot;

  PACKMUL_INLINE static float to_words(const float* key, int size, void* words) {
    __builtin_memcpy(words, key, size * sizeof(float));
    return 1;
  }
  static void from_words(const float* words, int size, float /*scale*/, float* key) {
    to_words(words, size, key);
  }
  PACKMUL_INLINE static F32 scores(F32 sums, F32 /*scales*/) { return sums; }
  PACKMUL_INLINE static F32 with_value(F32 /*words*/, F32 values, int /*part*/) { return values; }
  PACKMUL_INLINE static F32 value_in(F32 words, int /*part*/) { return words; }
};

#if PACKMUL_HAS_INT8
struct ShortDot : FloatDot {
  PACKMUL_INLINE static F32 add(F32 words, const float* shared, F32 sums) {
    return add_dot_short_bits(words, as<F32>(broadcast_word(shared)), sums);
  }
};

struct WidenedBFloatDot : FloatDot {
  static constexpr int parts = 2;
  PACKMUL_INLINE static F32 unpack(F32 words, int part) {
    return as<F32>(part == 0 ? as<U32>(words) << 16 : as<U32>(words) & 0xFFFF0000U);
  }
};

#if PACKMUL_HAS_BF16
struct BFloatDot : FloatDot {
  static constexpr int shared_pack = 2;
  PACKMUL_INLINE static F32 add(F32 words, const float* shared, F32 sums) {
    return add_dot_bfloats(words, shared_word<F32>(shared), sums);
  }
};
#endif

/// Keys are int16, since an exponential magnifies their error and some models give them a large
/// mean. Values are bfloat16.
template <class Dot>
struct ShortPages {
  static constexpr int pack = 2;
  static constexpr int exp_degree = 3;
  using KeyDot = ShortDot;
  using ValueDot = Dot;

  PACKMUL_INLINE static float to_words(const float* key, int size, void* words) {
    return round_to_shorts(key, size, words);
  }
  static void from_words(const float* words, int size, float scale, float* key) {
    for (int i = 0; i < size; ++i) {
      const auto word = as<std::uint32_t>(words[i / step_columns * tile_rows + i % tile_rows]);
      const auto code = static_cast<std::int16_t>(word >> (i / tile_rows % 2 * 16));
      key[i] = static_cast<float>(code) * scale;
    }
  }
  PACKMUL_INLINE static F32 scores(F32 sums, F32 scales) {
    return to_floats(as<U32>(sums)) * scales;
  }
  /// The first token of a pair clears the second, which a dot reads too.
  PACKMUL_INLINE static F32 with_value(F32 words, F32 values, int part) {
    const U32 rounded = round_to_high_halves(as<U32>(values));
    return as<F32>(part == 0 ? rounded >> 16
                             : (as<U32>(words) & 0xFFFFU) | (rounded & 0xFFFF0000U));
  }
  PACKMUL_INLINE static F32 value_in(F32 words, int part) {
    return WidenedBFloatDot::unpack(words, part);
  }
};
#endif

/// Byte offsets in one head of a page.
template <class Pages>
struct PageLayout {
  int size;

  [[nodiscard]] PACKMUL_INLINE int key_words() const { return size / Pages::pack; }
  [[nodiscard]] PACKMUL_INLINE std::ptrdiff_t values() const {
    return key_words() * page_row_bytes;
  }
  [[nodiscard]] PACKMUL_INLINE std::ptrdiff_t scales() const { return 2 * values(); }
  /// From the start of the values.
  [[nodiscard]] PACKMUL_INLINE std::ptrdiff_t value(int token, int index) const {
    const int row = (index / page_tokens * page_tokens + token) / Pages::pack;
    return row * page_row_bytes + index % page_tokens * 4;
  }
};

/// Returns the scale of the key, whose `words` the caller stores.
///
/// A weight of zero would not hide a value that is NaN or infinite from a sum. So that is stored as
/// zero, and its key as NaN, which reaches only the rows that see the token.
template <class Pages>
PACKMUL_INLINE float store_value(const StoreTask& task, int index, float* words) {
  const PageLayout<Pages> layout{task.size};
  const int token = task.first_token + index;
  const float* key = task.keys.first + index * task.keys.stride;
  const float* value = task.values.first + index * task.values.stride;
  constexpr float largest_bfloat = 0x1.FEp127F;
  Floats dropped{};
  for (int i = 0; i < task.size; i += lanes) {
    if (i % tile_rows == 0) {
      prefetch<line_bytes, Cache::Second>(key + i, task.ahead);
      prefetch<line_bytes, Cache::Second>(value + i, task.ahead);
    }
    const auto given = read<F32>(value + i);
    const F32 kept = magnitude(given) <= largest_bfloat ? given : F32{};
    dropped.part[0] += magnitude(given - kept);
    std::uint8_t* to = task.page + layout.values() + layout.value(token, i);
    const int part = token % Pages::pack;
    write(to, Pages::with_value(part == 0 ? F32{} : read<F32>(to), kept, part));
  }
  const float scale = Pages::to_words(key, task.size, words);
  return sum_of_lanes(dropped) == 0 ? scale : words[0] = __builtin_nanf("");
}

template <class Pages>
[[gnu::flatten]] void store_tokens(const StoreTask& given) {
  const StoreTask task = given;  // stores could otherwise change it
  const PageLayout<Pages> layout{task.size};
  alignas(line_bytes) float words[lanes * query_stride];
  for (int done = 0; done < task.tokens; done += lanes) {
    const int count = smaller(lanes, task.tokens - done);
    std::uint8_t* const keys = task.page + 4 * (task.first_token + done);
    for (int i = 0; i < count; ++i) {
      write(keys + layout.scales() + 4 * i,
            store_value<Pages>(task, done + i, words + i * query_stride));
    }
    for (int word = 0; count == lanes && word < layout.key_words(); word += 4) {
      F32 columns[4];
      read_four_columns(words, query_stride, word, columns);
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) write(keys + (word + i) * page_row_bytes, columns[i]);
    }
    for (int i = 0; count < lanes && i < count; ++i) {
      for (int word = 0; word < layout.key_words(); ++word)
        write(keys + word * page_row_bytes + 4 * i, words[i * query_stride + word]);
    }
  }
}

template <class Pages>
[[gnu::flatten]] void prepare_queries(HeadRows queries, int count, int size, int step, float* words,
                                      QueryRow* rows) {
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    rows[i * step].scale =
        Pages::to_words(queries.first + i * queries.stride, size, words + i * step * query_stride);
  }
}

template <class Pages>
void load_token(const std::uint8_t* page, int size, int token, float* key, float* value) {
  const PageLayout<Pages> layout{size};
  float words[max_head_size];
  for (int i = 0; i < layout.key_words(); ++i)
    words[i] = read<float>(page + i * page_row_bytes + 4 * token);
  Pages::from_words(words, size, read<float>(page + layout.scales() + 4 * token), key);
  for (int i = 0; i < size; i += lanes) {
    const auto stored = read<F32>(page + layout.values() + layout.value(token, i));
    write(value + i, Pages::value_in(stored, token % Pages::pack));
  }
}

}  // namespace packmul::PACKMUL_ISA
