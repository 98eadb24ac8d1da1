#pragma once

// Finds the nearest entry of a codebook exactly, for eight scales at once.
//
// An entry's error is the sum of its two halves' errors, and a half has at most 81 values. So two
// small tables, with a lane for each scale, leave one minimum for each entry.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "formats/codebook_codec.hpp"

namespace packmul::quantizer {

inline constexpr int trial_lanes = 8;
using TrialValues = std::array<float, trial_lanes>;

template <CodebookLayout C>
class EntrySearch {
 public:
  static constexpr int level_count = C.entry_values == 8 ? 3 : 8;
  /// What each code stands for in each lane.
  using Levels = std::array<TrialValues, level_count>;

  void run(const float* values, const float* weights, const Levels& levels) {
    Halves first;
    Halves second;
    fill(values, weights, levels, first);
    fill(values + half_values, weights + half_values, levels, second);
    Errors least_first = worst;
    Errors least_second = worst;
    for (int half = 0; half < half_count; ++half) {
      second[half] = tagged(second[half], half);
      least_second = lesser_of(least_second, second[half]);
      least_first = lesser_of(least_first, tagged(first[half], half));
    }
    // The likeliest first halves give a bound that rules out most others. Listing the rest takes
    // no branch that depends on the values.
    best_ = worst;
    for (const int lane : {1, trial_lanes - 2}) try_half(tag_of(least_first, lane), first, second);
    std::array<std::uint8_t, half_count> open;
    int count = 0;
    for (const std::uint8_t half : std::span(book.firsts).first(book.first_count)) {
      open[count] = half;
      count += is_ever_less(sum_of(first[half], least_second), best_) ? 1 : 0;
    }
    for (int i = 0; i < count; ++i) try_half(open[i], first, second);
  }

  [[nodiscard]] float error(int lane) const { return best_.part[lane / 4][lane % 4]; }

  [[nodiscard]] int entry(int lane) const {
    const int first = tag_of(best_, lane);
    return book.entries[first][tag_of(partners_[first], lane)];
  }

 private:
  static constexpr int half_values = C.entry_values / 2;
  static constexpr int entry_count = 1 << C.index_bits;
  static constexpr int half_count = C.entry_values == 8 ? 81 : 64;

  using Four [[gnu::vector_size(16)]] = float;
  using FourBits [[gnu::vector_size(16)]] = std::uint32_t;
  struct Errors {
    Four part[2];
  };
  using Halves = std::array<Errors, half_count>;

  /// Finite, so that a tag leaves it a number.
  static constexpr Errors worst{{Four{} + 0x1p100F, Four{} + 0x1p100F}};

  static constexpr int run_entries = 4;

  struct Book {
    std::array<std::uint8_t, half_count> firsts{};  // those that some entry has
    int first_count = 0;
    /// Where each first half's second ones start. They repeat to fill whole runs.
    std::array<std::uint16_t, half_count + 1> starts{};
    /// As offsets into Halves.
    std::array<std::uint16_t, entry_count + run_entries * half_count> seconds{};
    std::array<std::array<std::uint16_t, half_count>, half_count> entries{};
  };

  static constexpr int half_of(int entry, int first_value) {
    int half = 0;
    for (int i = 0; i < half_values; ++i)
      half = half * level_count + codebook_code<C>(entry, first_value + i);
    return half;
  }

  static constexpr Book book = [] {
    Book result;
    std::array<std::array<bool, half_count>, half_count> exists{};
    for (int entry = 0; entry < entry_count; ++entry) {
      exists[half_of(entry, 0)][half_of(entry, half_values)] = true;
      result.entries[half_of(entry, 0)][half_of(entry, half_values)] = entry;
    }
    for (int first = 0, next = 0; first < half_count; ++first) {
      const int start = next;
      for (int second = 0; second < half_count; ++second) {
        if (exists[first][second]) result.seconds[next++] = second * sizeof(Errors);
      }
      for (; next % run_entries != 0; ++next) result.seconds[next] = result.seconds[start];
      result.starts[first + 1] = next;
      if (next > start) result.firsts[result.first_count++] = first;
    }
    return result;
  }();

  void try_half(int half, const Halves& first, const Halves& second) {
    const auto* bytes = reinterpret_cast<const char*>(&second);
    Errors least = worst;
    for (int next = book.starts[half]; next != book.starts[half + 1]; next += run_entries) {
#pragma GCC unroll 4
      for (int i = 0; i < run_entries; ++i)
        least = lesser_of(least, *reinterpret_cast<const Errors*>(bytes + book.seconds[next + i]));
    }
    partners_[half] = least;
    best_ = lesser_of(best_, tagged(sum_of(first[half], least), half));
  }

  static bool is_ever_less(const Errors& a, const Errors& b) {
    const auto less = std::bit_cast<std::array<std::uint64_t, 2>>((a.part[0] < b.part[0]) |
                                                                  (a.part[1] < b.part[1]));
    return (less[0] | less[1]) != 0;
  }

  static Errors sum_of(const Errors& a, const Errors& b) {
    return {{a.part[0] + b.part[0], a.part[1] + b.part[1]}};
  }

  static Errors lesser_of(const Errors& a, const Errors& b) {
    return {{a.part[0] < b.part[0] ? a.part[0] : b.part[0],
             a.part[1] < b.part[1] ? a.part[1] : b.part[1]}};
  }

  /// The lowest bits of an error say whose it is, so that a minimum also finds its place.
  static Errors tagged(const Errors& errors, std::uint32_t tag) {
    const auto tag_part = [=](Four part) {
      return std::bit_cast<Four>((std::bit_cast<FourBits>(part) & ~0x7FU) | tag);
    };
    return {{tag_part(errors.part[0]), tag_part(errors.part[1])}};
  }

  static int tag_of(const Errors& errors, int lane) {
    return std::bit_cast<FourBits>(errors.part[lane / 4])[lane % 4] & 0x7F;
  }

  static void fill(const float* values, const float* weights, const Levels& levels,
                   Halves& halves) {
    // A floor keeps tagged errors clear of subnormals, which are slow.
    halves[0] = {{Four{} + 0x1p-60F, Four{} + 0x1p-60F}};
#pragma GCC unroll 4
    for (int i = 0, count = 1; i < half_values; ++i, count *= level_count) {
      std::array<Errors, level_count> own;
      for (int code = 0; code < level_count; ++code) {
        own[code] = std::bit_cast<Errors>(levels[code]);
        for (Four& part : own[code].part)
          part = (part - values[i]) * (part - values[i]) * weights[i];
      }
      for (int half = count - 1; half >= 0; --half) {
        const Errors before = halves[half];
        for (int code = 0; code < level_count; ++code)
          halves[half * level_count + code] = sum_of(before, own[code]);
      }
    }
  }

  Halves partners_;  // the best second half for each first one
  Errors best_;
};

}  // namespace packmul::quantizer
