#include <algorithm>
#include <bit>
#include <cmath>
#include <compare>
#include <functional>
#include <limits>

#include "kernels/operators/interface.hpp"
#include "operators/rows.hpp"
#include "packmul/operators.hpp"
#include "runtime/message.hpp"

namespace packmul {
namespace {

using std::int64_t;
using std::uint64_t;

/// Of equal scores the later token ranks higher, as after a stable sort.
struct Rank {
  float score;
  int64_t token;

  auto operator<=>(const Rank&) const = default;
};

/// The output of the generator SplitMix64 at any place, without the ones before.
uint64_t split_mix(uint64_t state, uint64_t place) {
  uint64_t bits = state + (place + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

/// The tokens that the filters keep, which are those from some rank upwards. Each run of tokens
/// has its largest score noted, so that most are never looked at again.
class KeptTokens {
 public:
  KeptTokens(const OperatorKernels& kernels, std::span<const float> logits, const Sampling& how)
      : kernels_(kernels), logits_(logits), temperature_(how.temperature) {
    // Top-k needs several times as many runs as it keeps tokens.
    run_ = std::clamp<int64_t>(size() / 4 / std::max<int64_t>(how.top_k, 1), 16, 256);
    find_peaks();
    std::vector<Rank> best;
    if (how.top_k > 0 && how.top_k < size()) best = best_with_ties(how.top_k);
    if (!best.empty()) lowest_ = best.front();

    Rank cut = lowest_;
    if (how.top_p < 1) cut = top_p_cut(best, static_cast<float>(1 - how.top_p));
    cut = std::max(cut, {static_cast<float>(peak_ + std::log(how.min_p)), 0});
    if (cut <= lowest_) return;
    if (std::ssize(best) < how.min_kept) best = best_with_ties(how.min_kept);
    const Rank safe = best.end()[-std::min(how.min_kept, std::ssize(best))];
    lowest_ = std::max(lowest_, std::min(cut, safe));
  }

  void write_scores(float* scores) const {
    std::fill_n(scores, size(), -INFINITY);
    for_ranks_from(lowest_, [=](Rank it) { scores[it.token] = it.score; });
  }

  /// Each token takes a random, exponential time over its weight, and the first to arrive wins.
  int64_t race(uint64_t key) const {
    // With fewer bits, some unlikely token among so many would too often take no time at all.
    constexpr double unit = 0x1p-53;
    double best_time = INFINITY;
    int64_t winner = 0;
    for_runs_from(lowest_.score, [&](int64_t first, int64_t end, float run_peak) {
      // -log(1 - u) is at least u, so a token with more noise than this cannot win.
      const double bound = std::min(1.0, best_time * weight(run_peak));
      const auto most_noise = static_cast<uint64_t>(bound / unit);
      for (int64_t token = first; token < end; ++token) {
        const uint64_t noise = split_mix(key, token) >> 11;
        if (noise > most_noise || rank(token) < lowest_) continue;
        const double uniform = static_cast<double>(noise | 1) * unit;
        const double share = weight(rank(token).score);
        if (uniform >= best_time * share) continue;
        if (const double time = -std::log1p(-uniform) / share; time < best_time) {
          best_time = time;
          winner = token;
        }
      }
    });
    return winner;
  }

 private:
  int64_t size() const { return std::ssize(logits_); }
  Rank rank(int64_t token) const { return {logits_[token] / temperature_, token}; }
  double weight(float score) const { return std::exp(static_cast<double>(score) - peak_); }

  void find_peaks() {
    peaks_.reserve(size() / run_ + 1);
    for (int64_t first = 0; first < size(); first += run_) {
      const float largest = kernels_.largest(&logits_[first], std::min(run_, size() - first));
      if (std::isnan(largest)) fail("sample: the logits hold NaN.");
      peak_ = std::max(peak_, peaks_.emplace_back(largest / temperature_));
    }
    if (peak_ == -INFINITY) fail("sample: every score is -inf, so no token is left to draw.");
    if (peak_ == INFINITY)
      fail("sample: a logit over the temperature of ", temperature_, " is infinite.");
  }

  template <class Visit>
  void for_runs_from(float score, Visit visit) const {
    for (int64_t i = 0; i < std::ssize(peaks_); ++i) {
      if (peaks_[i] >= score) visit(i * run_, std::min(size(), (i + 1) * run_), peaks_[i]);
    }
  }

  template <class Visit>
  void for_ranks_from(Rank lowest, Visit visit) const {
    for_runs_from(lowest.score, [&](int64_t first, int64_t end, float /*run_peak*/) {
      for (int64_t token = first; token < end; ++token) {
        if (const Rank it = rank(token); it >= lowest) visit(it);
      }
    });
  }

  /// In rising order. There are fewer if the rest are -inf.
  std::vector<Rank> best_with_ties(int64_t count) const {
    float floor = finite;
    if (count <= std::ssize(peaks_)) {
      std::vector<float> peaks = peaks_;
      std::ranges::nth_element(peaks, peaks.end() - count);
      floor = std::max(floor, peaks.end()[-count]);
    }
    std::vector<Rank> best;
    for_ranks_from({floor, 0}, [&](Rank it) { best.push_back(it); });
    if (count < std::ssize(best)) {
      std::ranges::nth_element(best, best.end() - count, {}, &Rank::score);
      std::erase_if(best, [last = best.end()[-count].score](Rank it) { return it.score < last; });
    }
    std::ranges::sort(best, std::less());
    return best;
  }

  /// The rank below which the tokens have at most the `share` of all weight. `doubtful` has what
  /// top-k left, in rising order, or nothing if that is all.
  Rank top_p_cut(std::vector<Rank> doubtful, float share) const {
    double total = 0;
    double below = 0;
    const auto is_dropped = [&](double sum) { return static_cast<float>(sum / total) <= share; };
    for (const Rank& it : doubtful) total += weight(it.score);
    if (doubtful.empty()) {
      thread_local Scratch scratch;
      auto* weights = scratch.take<float>(size());
      kernels_.exponentiate(logits_.data(), temperature_, peak_, weights, size());
      total = kernels_.sum_below(weights, size(), INFINITY);
      // Bisects the bits of a weight, which rise with it. Only the last 0.2% need sorting.
      std::uint32_t low = 0;
      std::uint32_t width = 1U << 30;
      while (width > 1U << 14) {
        width /= 2;
        const auto limit = std::bit_cast<float>(low + width);
        if (limit > 1) continue;
        if (const double sum = kernels_.sum_below(weights, size(), limit); is_dropped(sum)) {
          low += width;
          below = sum;
        }
      }
      for (int64_t token = 0; token < size(); ++token) {
        if (std::bit_cast<std::uint32_t>(weights[token]) - low < width)
          doubtful.push_back(rank(token));
      }
      std::ranges::sort(doubtful, std::less());
    }
    for (const Rank& it : doubtful) {
      below += weight(it.score);
      if (!is_dropped(below)) return it;
    }
    return {doubtful.back().score, doubtful.back().token + 1};
  }

  static constexpr float finite = std::numeric_limits<float>::lowest();

  const OperatorKernels& kernels_;
  std::span<const float> logits_;
  float temperature_;
  int64_t run_;
  std::vector<float> peaks_;
  float peak_ = -INFINITY;
  Rank lowest_{finite, 0};
};

void check(const Sampling& how, int64_t columns) {
  const auto require = [](bool holds, const char* rule, auto value) {
    if (!holds) fail("sample: ", rule, ", but is ", value, ".");
  };
  require(how.temperature >= 0 && std::isfinite(how.temperature),
          "temperature must be finite and not negative", how.temperature);
  require(how.top_k >= 0, "top_k must not be negative", how.top_k);
  require(how.top_p >= 0 && how.top_p <= 1, "top_p must be from 0 to 1", how.top_p);
  require(how.min_p >= 0 && how.min_p <= 1, "min_p must be from 0 to 1", how.min_p);
  require(how.min_kept >= 1, "min_kept must be at least 1", how.min_kept);
  require(how.repetition_penalty > 0, "repetition_penalty must be positive",
          how.repetition_penalty);
  for (const float it : {how.frequency_penalty, how.presence_penalty})
    require(std::isfinite(it), "a frequency or presence penalty must be finite", it);
  for (const auto& [token, bias] : how.biases) {
    if (token < 0 || token >= columns)
      fail("sample: token ", token, " has a bias, but there are ", columns, " logits.");
  }
}

void penalize(const Sampling& how, std::span<float> logits) {
  const auto for_each_in = [&](std::span<const int64_t> tokens, auto change) {
    std::vector<bool> is_seen(logits.size());
    for (const int64_t token : tokens) {
      if (token < 0 || token >= std::ssize(logits)) continue;  // such as padding
      change(logits[token], !is_seen[token]);
      is_seen[token] = true;
    }
  };
  for_each_in(how.text, [penalty = how.repetition_penalty](float& logit, bool is_first) {
    if (is_first) logit = logit < 0 ? logit * penalty : logit / penalty;
  });
  const auto answer = how.text.last(std::min<uint64_t>(how.position, how.text.size()));
  for_each_in(answer, [&](float& logit, bool is_first) {
    logit -= how.frequency_penalty + (is_first ? how.presence_penalty : 0);
  });
}

/// In float32, with biases and penalties.
std::span<const float> adjusted(const BackendKernels& kernels, const ConstVector& row,
                                const Sampling& how) {
  thread_local Scratch scratch;
  const auto size = static_cast<std::size_t>(row.size);
  if (how.biases.empty() && how.text.empty()) return {as_floats(kernels, row, scratch), size};
  const std::span logits(scratch.take<float>(row.size), size);
  kernels.widen(row, logits.data());
  for (const auto& [token, bias] : how.biases)
    logits[token] = bias == -INFINITY ? bias : logits[token] + bias;
  if (!how.text.empty()) penalize(how, logits);
  return logits;
}

}  // namespace

std::vector<int64_t> sample(ConstMatrix logits, std::span<const Sampling> rows,
                            std::span<float> scores, Backend backend) {
  const int64_t columns = logits.columns;
  if (logits.rows != std::ssize(rows) || columns < 1) {
    fail("sample: the logits are ", logits.rows, " x ", columns, ", but must be ", rows.size(),
         " rows of at least one, as the settings are.");
  }
  if (!scores.empty() && std::ssize(scores) != logits.rows * columns)
    fail("sample: ", scores.size(), " scores cannot hold ", logits.rows, " x ", columns, ".");
  const BackendKernels& kernels = backend.kernels();
  std::vector<int64_t> tokens(rows.size());
  for (int64_t i = 0; i < logits.rows; ++i) {
    const Sampling& how = rows[i];
    check(how, columns);
    const auto row = adjusted(kernels, part_of_row(logits, i, 0, columns), how);
    if (how.temperature == 0) {
      tokens[i] = argmax({row.data(), 1, columns}, backend)[0];
      if (!scores.empty()) std::ranges::copy(row, &scores[i * columns]);
    } else {
      const KeptTokens kept(*kernels.operators, row, how);
      tokens[i] = kept.race(split_mix(split_mix(0, how.seed), how.position));
      if (!scores.empty()) kept.write_scores(&scores[i * columns]);
    }
  }
  return tokens;
}

}  // namespace packmul
