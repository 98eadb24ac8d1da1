// The weights of an output fall into classes that are rounded alike, but for their sign. Averaged
// over the outputs, that gives the matrix of correlations between the inputs' errors. It is nearly
// the identity for trained weights, and far from it for a Fourier basis, or for outputs that repeat
// one pattern. Hutchinson's probes measure it without forming it.

#include "matmul/coherence.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

constexpr std::int64_t sampled_outputs = 32;
/// Classes are a quarter of a step wide. Class 0 is for weights that rounding leaves as they are.
constexpr int run_classes = 512;

/// A value for each probe. The last probe is all ones, and the others are random signs.
using Probes [[gnu::vector_size(16)]] = float;
constexpr int random_probes = 3;

double mean_of_random(const Probes& values) {
  return (double{values[0]} + values[1] + values[2]) / random_probes;
}

/// Sorts an output's weights into classes.
using Classify = std::function<void(std::span<const float> weights, std::span<int> classes)>;

void by_mantissa(std::span<const float> weights, std::span<int> classes) {
  std::ranges::transform(weights, classes.begin(), [](float weight) {
    const auto bits = std::bit_cast<std::uint32_t>(weight);
    return (bits & 0xFFFF) == 0 ? 0 : 1 + static_cast<int>(bits >> 14 & (run_classes - 1));
  });
}

/// For levels up to 127 under a scale for each `run` of inputs, of which `before` are missing. With
/// `jitter`, only the smallest levels are rounded alike in different runs.
Classify by_level(std::int64_t run, std::int64_t before, bool jitter) {
  return [=](std::span<const float> weights, std::span<int> classes) {
    int own = 0;
    for (std::int64_t first = -(before % run); first < std::ssize(weights); first += run) {
      const std::int64_t begin = std::max<std::int64_t>(first, 0);
      const auto part = weights.subspan(begin, std::min(first + run, std::ssize(weights)) - begin);
      std::uint32_t bits = 0;
      for (const float weight : part)
        bits = std::max(bits, std::bit_cast<std::uint32_t>(weight) & 0x7FFFFFFFU);
      const auto amax = std::bit_cast<float>(bits);
      const float factor = amax > 0x1p-100F ? 4 * 127 / amax : 0;
      std::ranges::transform(part, classes.begin() + begin, [=](float weight) {
        const float size = std::abs(weight);
        // All that rounds to zero is one class.
        const int quarters = std::max(static_cast<int>(size * factor), 1);
        const bool is_exact = size == 0 || (size == amax && !jitter);
        return is_exact ? 0 : quarters + (quarters < 4 * 8 ? 0 : own);
      });
      if (jitter) own += run_classes;
    }
  };
}

class Sample {
 public:
  Sample(const Call& call, const Weight& weight, double outputs)
      : inputs_(call.inputs),
        count_(std::min(sampled_outputs, call.y.columns)),
        outputs_(outputs),
        weights_(count_ * inputs_),
        probes_(inputs_) {
    if (call.transposed) {
      // Columns are decoded in whole records, so they come in two runs.
      for (const std::int64_t part : {0, 1}) {
        const std::int64_t done = count_ * part / 2;
        const std::int64_t count = count_ * (part + 1) / 2 - done;
        const std::int64_t first = done + (weight.columns() - count_) * (1 + 2 * part) / 4;
        weight.slice_columns(first, first + count)
            .dequantize({&weights_[done * inputs_], inputs_, count, DType::Float32, 1, inputs_},
                        call.executor);
      }
    } else {
      std::vector<std::int64_t> rows(count_);
      for (std::int64_t i = 0; i < count_; ++i)
        rows[i] = (weight.rows() * i + weight.rows() * (i * 13 % count_) / count_) / count_;
      weight.dequantize_rows(rows, {weights_.data(), count_, inputs_}, call.executor);
    }
    make_probes();
    by_scales_ = runs_of(call.rounding.scale_group, call.columns_before);
    by_short_runs_ = runs_of(Coherence::short_run, call.columns_before);
  }

  [[nodiscard]] Coherence measure(const Classify& classify) const {
    std::vector<Probes> images(inputs_);
    std::vector<int> classes(inputs_);
    Sums sums;
    for (std::int64_t output = 0; output < count_; ++output) {
      const auto weights = std::span(weights_).subspan(output * inputs_, inputs_);
      classify(weights, classes);
      add_image(weights, classes, images, sums);
    }
    if (sums.outputs == 0) return {};
    return {correlations(images, sums, by_scales_), correlations(images, sums, by_short_runs_)};
  }

 private:
  struct Sums {
    double outputs = 0;
    double rounded = 0;  // weights
    double pairs = 0;    // of weights in one class
    double squares = 0;  // of the outputs' own images
  };

  struct Runs {
    std::int64_t length = 0;
    std::vector<Probes> neighbours;  // the sums of the other probes in an input's run
  };

  [[nodiscard]] Correlations correlations(std::span<const Probes> images, const Sums& sums,
                                          const Runs& runs) const {
    Probes squares{};
    Probes along{};
    Probes norm{};
    double of_ones = 0;
    for (std::int64_t k = 0; k < inputs_; ++k) {
      squares += images[k] * images[k];
      along += images[k] * runs.neighbours[k];
      norm += runs.neighbours[k] * runs.neighbours[k];
      of_ones += images[k][random_probes];
    }
    const auto inputs = static_cast<double>(inputs_);
    const double count = sums.outputs;
    const double others = sums.pairs / sums.rounded;  // in a weight's class
    const double reach = std::max(mean_of_random(norm), 1.0);
    const double shared = mean_of_random(along) / (count * reach);
    // What different outputs have in common, less three standard deviations of its estimate.
    const double pairs = std::max(count * (count - 1), 1.0);
    const double estimate =
        ((mean_of_random(squares) - sums.squares) / pairs - squared(shared) * reach) / inputs -
        3 * others * std::sqrt(2 / (pairs * random_probes) * (1 + others) / inputs);
    // The more the outputs agree, the fewer directions that lies in, down to one for each class.
    double common = std::max(estimate, 0.0);
    common *= 1 + std::sqrt(others * common) / (1 + common);
    const double of_means = of_ones / (count * inputs * static_cast<double>(runs.length));
    return {.shared = static_cast<float>(std::max({shared, of_means, 0.0})),
            .rest = static_cast<float>(others / outputs_ + common)};
  }

  /// Half of the random signs are negative, so that they have no mean.
  void make_probes() {
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
    for (std::int64_t k = 0; k < inputs_; ++k) {
      const float sign = k % 2 == 0 ? 1 : -1;
      probes_[k] = Probes{sign, sign, sign, 1};
      for (int i = 0; i < random_probes; ++i) {
        Probes& other = probes_[random() % (k + 1)];
        probes_[k][i] = other[i];
        other[i] = sign;
      }
    }
  }

  [[nodiscard]] Runs runs_of(std::int64_t length, std::int64_t before) const {
    std::vector<Probes> totals(divide_up(before + inputs_, length));
    for (std::int64_t k = 0; k < inputs_; ++k) totals[(before + k) / length] += probes_[k];
    Runs runs{length, std::vector<Probes>(inputs_)};
    for (std::int64_t k = 0; k < inputs_; ++k)
      runs.neighbours[k] = totals[(before + k) / length] - probes_[k];
    return runs;
  }

  /// Adds the probes times an output's correlations, without their diagonal.
  void add_image(std::span<const float> weights, std::span<const int> classes,
                 std::span<Probes> images, Sums& sums) const {
    const int count = std::ranges::max(classes) + 1;
    if (count == 1) return;
    std::vector<Probes> totals(count);
    std::vector<float> sizes(count);
    for (std::int64_t k = 0; k < inputs_; ++k) {
      totals[classes[k]] += probes_[k] * std::copysign(1.0F, weights[k]);
      ++sizes[classes[k]];
    }
    totals[0] = Probes{};
    for (std::int64_t k = 0; k < inputs_; ++k) {
      const auto is_rounded = static_cast<float>(classes[k] != 0);
      images[k] += totals[classes[k]] * std::copysign(1.0F, weights[k]) - probes_[k] * is_rounded;
    }
    Probes squares{};
    float pairs = 0;
    for (int i = 1; i < count; ++i) {
      pairs += sizes[i] * (sizes[i] - 1);
      squares += (sizes[i] - 2) * totals[i] * totals[i] + sizes[i];
    }
    sums.rounded += static_cast<double>(inputs_) - sizes[0];
    sums.pairs += pairs;
    sums.squares += mean_of_random(squares);
    ++sums.outputs;
  }

  std::int64_t inputs_;
  std::int64_t count_;
  double outputs_;
  std::vector<float> weights_;  // [output][input]
  std::vector<Probes> probes_;
  Runs by_scales_;
  Runs by_short_runs_;
};

}  // namespace

void measure_coherence(const Call& call, const Weight& weight, Profile& profile) {
  const Sample sample(call, weight.unscaled(), profile.effective_outputs);
  if (call.kernels.prepare_bfloats != nullptr) profile.of_bfloats = sample.measure(by_mantissa);
  if (call.transposed || call.rounding.group == 0) return;
  // int8's tiles have one scale a row, and enter a panel as they are.
  if (!call.has_row_scales) {
    profile.of_panels =
        sample.measure(by_level(span_columns, call.columns_before, call.rounding.jitters_steps));
  }
  if (call.rounding.level_error > 0) {
    profile.of_levels =
        sample.measure(by_level(weight.format().group_values(), weight.first_column(), false));
  }
}

}  // namespace packmul
