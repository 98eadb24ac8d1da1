// Measures a weight's profile, with a pass for its norms and a few thin products.

#include "matmul/profiling.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <span>
#include <utility>

#include "matmul/coherence.hpp"
#include "matmul/pass.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

using Floats = std::vector<float>;

constexpr int probe_count = 4;
constexpr int span_probes = 8;
/// The dither is the sum of so many uniform ones, each a step wide. One would do for the coarsest
/// span, but the others' steps do not divide it.
constexpr int dither_terms = 3;
/// No norm counts as less than this share of the largest. Its square may have vanished.
constexpr float least_norm = 0x1p-20F;
/// Nor does the square of its rest count as less than this share of its own: it is a difference.
constexpr float least_rest = 0x1p-16F;

double dot(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                               [](double x, double y) { return x * y; });
}

double sum(const Floats& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

double energy(std::span<const float> values) { return dot(values, values); }

/// As many equal terms would be as concentrated as these.
double effective_count(const Floats& terms) {
  const double squares = energy(terms);
  return squares == 0 ? 1 : squared(sum(terms)) / squares;
}

std::span<const float> row_of(const Floats& rows, int index, int count = probe_count) {
  const std::size_t length = rows.size() / count;
  return std::span(rows).subspan(index * length, length);
}

std::span<const float> longest_row(const Floats& rows) {
  return row_of(rows,
                std::ranges::max({0, 1, 2, 3}, {}, [&](int i) { return energy(row_of(rows, i)); }));
}

std::uint32_t to_bfloat(float value) {
  return (std::bit_cast<std::uint32_t>(value) + 0x8000) >> 16;
}

Floats over(float unit, Floats values) {
  for (float& value : values) value /= unit;
  return values;
}

/// Rows of 1 and -1, with about half of each. They never change.
Floats random_signs(int rows, std::size_t length) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  Floats signs(rows * length);
  for (auto next = signs.begin(); next != signs.end();) {
    for (std::size_t left = length, negative = length / 2; left > 0; --left) {
      const bool is_negative = random() % left < negative;
      if (is_negative) --negative;
      *next++ = is_negative ? -1 : 1;
    }
  }
  return signs;
}

/// Hutchinson's estimate of the squared dot products between different inputs' weights, once their
/// parts `along` a direction are taken out. The probes agree unless the rank is low; then the worst
/// counts.
double squared_overlaps(const Floats& probes, const Floats& images, const Floats& along,
                        const Floats& left) {
  double worst = 0x1p-100;
  for (int i = 0; i < probe_count; ++i) {
    const std::span<const float> probe = row_of(probes, i);
    const std::span<const float> image = row_of(images, i);
    const double share = dot(along, probe);
    double squares = 0;
    for (std::size_t k = 0; k < probe.size(); ++k)
      squares += squared(image[k] - share * along[k] - left[k] * probe[k]);
    worst = std::max(worst, squares);
  }
  return worst;
}

/// Between the results of a span's probes. It is 1 / n for results that spread over n directions.
double mean_squared_cosine(const Floats& results) {
  std::array<double, span_probes> energies{};
  double total = 0;
  for (int i = 0; i < span_probes; ++i) {
    const auto result = row_of(results, i, span_probes);
    energies[i] = energy(result) + 0x1p-300;
    for (int j = 0; j < i; ++j)
      total += squared(dot(result, row_of(results, j, span_probes))) / (energies[i] * energies[j]);
  }
  return 2 * total / (span_probes * (span_probes - 1));
}

/// How far the weights of some inputs spread.
struct Spread {
  double outputs = max_dimension;
  /// One over their number of directions.
  double overlap = 0;
};

class Profiler {
 public:
  Profiler(const Call& call, const Weight& weight)
      : weight_(weight.format().is_sparse() ? weight.converted(Format("int8"), call.executor)
                                            : weight),
        options_{.precision = Precision::Exact, .backend = call.options.backend},
        call_(call) {}

  [[nodiscard]] Profile measure() const {
    auto [norms, of_outputs] = squared_norms();
    if (call_.transposed) norms.swap(of_outputs);
    Profile profile;
    const auto is_in_range = [](float square) { return square < 0x1p100F; };
    if (norms.empty() || !std::ranges::all_of(norms, is_in_range)) return {};
    profile.unit = std::sqrt(std::ranges::max(norms));
    if (profile.unit < 0x1p-30F) return {};
    for (float& norm : norms) norm = std::max(std::sqrt(norm), least_norm * profile.unit);
    profile.effective_outputs = static_cast<float>(effective_count(of_outputs));
    const auto [direction, dominant] = split(norms, std::move(of_outputs), profile);
    measure_spans(norms, direction, profile);
    profile.norms.resize(call_.steps * step_columns);
    for (std::size_t k = 0; k < norms.size(); ++k) {
      profile.norms[call_.columns_before + k] =
          to_bfloat(norms[k] / profile.unit) << 16 | to_bfloat(dominant[k]);
    }
    measure_coherence(call_, weight_, profile);
    if (call_.rounding.group == 0 || call_.transposed || call_.kernels.prepare_int8 == nullptr)
      return profile;
    // Levels are measured without a dither, whose noise would hide theirs.
    profile.dither = std::reinterpret_pointer_cast<std::uint32_t>(
        allocate_zeroed(sizeof(std::uint32_t) * profile.norms.size()));
    profile.dither_offsets.resize(call_.tile_count * tile_rows);
    profile.span_norms.resize(2 * divide_up(call_.steps, span_steps));
    if (call_.rounding.level_error > 0) measure_levels(profile);
    add_dither(norms, profile);
    return profile;
  }

 private:
  /// Of each column, and of each row.
  [[nodiscard]] std::pair<Floats, Floats> squared_norms() const {
    const ConstMatrix x{nullptr, 0, weight_.rows()};
    const Matrix y{nullptr, 0, weight_.columns()};
    const Call call(x, weight_, true, y, options_, call_.executor);
    const std::int64_t rows = call.columns_before + weight_.rows();
    const std::int64_t columns = round_up(call.outputs_before + weight_.columns(), step_columns);
    // The parts do not depend on the threads, so neither do the sums.
    const std::int64_t part_rows = round_up(divide_up(rows, 32), span_columns / 2);
    const std::int64_t parts = divide_up(rows, part_rows);
    Floats of_rows(parts * part_rows);
    Floats of_columns(parts * columns);
    parallel_for(call_.executor, parts, part_rows * columns / 4, [&](std::int64_t part) {
      TransposedTask task = call.transposed_task(0, columns / step_columns, nullptr, 0, nullptr);
      task.tiles += part * part_rows / tile_rows * task.tile_stride;
      if (part > 0) task.first_row = 0;
      task.end_row = std::min(part_rows, rows - part * part_rows);
      call.kernels.add_squares(task, &of_rows[part * part_rows], &of_columns[part * columns]);
    });
    Floats sums(weight_.columns());
    for (std::int64_t part = 0; part < parts; ++part) {
      const float* own = &of_columns[part * columns + call.outputs_before];
      for (float& total : sums) total += *own++;
    }
    return {sums, {of_rows.begin() + call.columns_before, of_rows.begin() + rows}};
  }

  /// Rows of inputs to rows of outputs, or `back`. With a profile, in 8 bits.
  [[nodiscard]] Floats multiply(const Weight& weight, std::span<const float> rows, bool back,
                                const Executor& executor, const Profile* in_int8 = nullptr) const {
    const bool transposed = back != call_.transposed;
    const std::int64_t from = transposed ? weight.rows() : weight.columns();
    const std::int64_t to = transposed ? weight.columns() : weight.rows();
    const ConstMatrix x{rows.data(), std::ssize(rows) / from, from};
    Floats result(x.rows * to);
    const Matrix y{result.data(), x.rows, to};
    Call call(x, weight, transposed, y, options_, executor);
    call.scale = 1;
    if (in_int8 == nullptr) {
      run_pass(call, Arithmetic::Float32, {.count = x.rows});
    } else {
      RoundingNoise unread(call, *in_int8, x.rows);
      run_pass(call, Arithmetic::Int8, {.count = x.rows}, &unread);
    }
    return result;
  }

  /// Finds the dominant direction by a step of power iteration. It need not converge: the split is
  /// exact along any direction. Returns it and each norm's part along it, in the profile's unit,
  /// and leaves the rest.
  std::pair<Floats, Floats> split(Floats& norms, Floats of_outputs, Profile& profile) const {
    const auto apply = [&](std::span<const float> rows, bool back) {
      return over(profile.unit, multiply(weight_, rows, back, call_.executor));
    };
    const Floats probes = random_signs(probe_count, norms.size());
    const Floats images = apply(apply(probes, false), true);
    Floats direction = apply(longest_row(images), false);
    const double length = std::sqrt(energy(direction));
    for (float& value : direction) value = length > 0 ? static_cast<float>(value / length) : 0;
    Floats dominant = apply(direction, true);

    Floats left(norms.size());  // of each input's squared norm
    for (std::size_t k = 0; k < norms.size(); ++k) {
      const auto square = static_cast<float>(squared(norms[k] / profile.unit));
      left[k] = std::max(square - dominant[k] * dominant[k], least_rest * square);
      norms[k] = std::sqrt(left[k]) * profile.unit;
    }
    // Inputs with like weights leave the rest few directions, and so do outputs that outweigh
    // others.
    const double its_energy = energy(dominant) * squared(profile.unit);
    for (std::size_t n = 0; n < of_outputs.size(); ++n) {
      of_outputs[n] =
          std::abs(of_outputs[n] - static_cast<float>(squared(direction[n]) * its_energy));
    }
    const double rank =
        std::min(squared(sum(left)) / squared_overlaps(probes, images, dominant, left),
                 effective_count(of_outputs));
    profile.effective_rank = static_cast<float>(std::max(rank, 1.0));
    profile.second_share = static_cast<float>(
        second_gain(probes, images, direction, dominant, profile.unit) / sum(left));
    return {std::move(direction), std::move(dominant)};
  }

  /// The square of the second singular value, from below, by the same step of power iteration.
  [[nodiscard]] double second_gain(const Floats& probes, Floats images, const Floats& direction,
                                   const Floats& dominant, float unit) const {
    const std::size_t inputs = dominant.size();
    for (int i = 0; i < probe_count; ++i) {
      const auto share = static_cast<float>(dot(dominant, row_of(probes, i)));
      for (std::size_t k = 0; k < inputs; ++k) images[i * inputs + k] -= share * dominant[k];
    }
    const auto rest = longest_row(images);
    Floats result = over(unit, multiply(weight_, rest, false, call_.executor));
    const auto along = static_cast<float>(dot(direction, result));
    for (std::size_t n = 0; n < result.size(); ++n) result[n] -= along * direction[n];
    return energy(result) / (energy(rest) + 0x1p-300);
  }

  /// All of a row's noise may lie in one span, whose weights may reach fewer directions and outputs
  /// than the whole, as in a block-diagonal matrix.
  void measure_spans(const Floats& rests, const Floats& direction, Profile& profile) const {
    const std::int64_t spans = divide_up(call_.steps, span_steps);
    if (spans == 1) return;
    std::vector<Spread> spreads(spans);
    parallel_for(call_.executor, spans, 100 * std::ssize(direction), [&](std::int64_t span) {
      const std::int64_t first = span * span_columns - call_.columns_before;
      const std::int64_t begin = std::max<std::int64_t>(first, 0);
      const std::int64_t count = std::min(first + span_columns, std::ssize(rests)) - begin;
      if (count <= 0) return;
      spreads[span] =
          spread_of(begin, std::span(rests).subspan(begin, count), direction, profile.unit);
    });
    for (const auto& [outputs, overlap] : spreads) {
      profile.effective_outputs = std::min(profile.effective_outputs, static_cast<float>(outputs));
      if (overlap * profile.effective_rank > 1)
        profile.effective_rank = static_cast<float>(1 / overlap);
    }
  }

  /// Of the inputs from `begin` on, on the calling thread.
  [[nodiscard]] Spread spread_of(std::int64_t begin, std::span<const float> rests,
                                 const Floats& direction, float unit) const {
    const std::int64_t end = begin + std::ssize(rests);
    const Weight part =
        call_.transposed ? weight_.slice_rows(begin, end) : weight_.slice_columns(begin, end);
    Floats results =
        multiply(part, over(unit, random_signs(span_probes, rests.size())), false, Threads(1));
    const std::size_t outputs = direction.size();
    Floats of_outputs(outputs);
    for (int i = 0; i < span_probes; ++i) {
      const auto along = static_cast<float>(dot(direction, row_of(results, i, span_probes)));
      for (std::size_t n = 0; n < outputs; ++n) {
        float& result = results[i * outputs + n];
        of_outputs[n] += result * result;
        result -= along * direction[n];
      }
    }
    if (sum(of_outputs) == 0) return {};
    Floats squares(rests.size());
    std::ranges::transform(rests, squares.begin(), [](float rest) { return rest * rest; });
    // These factors allow for the chance in so few probes.
    return {1.5 * effective_count(of_outputs),
            mean_squared_cosine(results) / 1.5 - 1.2 / effective_count(squares)};
  }

  /// It never changes, and is zero beside the view.
  void add_dither(const Floats& rests, Profile& profile) const {
    std::mt19937 random;  // NOLINT(bugprone-random-generator-seed)
    Floats dither(rests.size());
    for (std::size_t k = 0; k < rests.size(); ++k) {
      float value = 0;
      for (int i = 0; i < dither_terms; ++i)
        value += static_cast<float>(random()) * 0x1p-32F - 0.5F;
      const std::size_t column = call_.columns_before + k;
      const std::uint32_t word = to_bfloat(0.99F * value) << 16 | (profile.norms[column] & 0xFFFF);
      dither[k] = std::bit_cast<float>(word & 0xFFFF0000);
      profile.dither.get()[column] = word;
      const auto square = static_cast<float>(squared(rests[k] / profile.unit));
      profile.span_norms[column / span_columns * 2] += square;
      profile.span_norms[column / span_columns * 2 + 1] += square * square;
    }
    profile.dither_amax = 0.5F * dither_terms;
    std::int64_t lane = call_.outputs_before;
    for (const float product : multiply(weight_, dither, false, call_.executor)) {
      // A row's scale is applied to the sums afterwards.
      const float scale =
          call_.has_row_scales ? call_.head(lane / tile_rows).scales[lane % tile_rows] : 1;
      profile.dither_offsets[lane++] = scale == 0 ? 0 : -product / scale;
    }
  }

  void measure_levels(Profile& profile) const {
    const auto inputs = static_cast<double>(weight_.columns());
    Floats probes = random_signs(probe_count, weight_.columns());
    std::fill(probes.end() - weight_.columns(), probes.end(), 1.0F);
    // Such neighbours round to bytes without an error of their own, also where pairs are limited.
    for (std::size_t i = 0; i < probes.size(); ++i) probes[i] *= (i % 2 == 0 ? 63 : 64) / 63.5F;
    Floats errors = multiply(weight_, probes, false, call_.executor, &profile);
    std::ranges::transform(errors, multiply(weight_, probes, false, call_.executor), errors.begin(),
                           std::minus());
    const auto noise = [&](int i) { return energy(row_of(errors, i)) / squared(profile.unit); };
    profile.level_noise = (noise(0) + noise(1) + noise(2)) / (3 * inputs);
    profile.level_bias = noise(3) / squared(inputs);
  }

  Weight weight_;
  LinearOptions options_;
  const Call& call_;
};

/// Its words lie in the view's first tile, which a product is about to read anyway.
std::uint64_t fingerprint(const Weight& weight) {
  constexpr std::size_t words = 8;
  const std::uint8_t* tile =
      weight.tiles().data() + weight.first_row() / tile_rows * weight.tile_stride();
  std::uint64_t hash = 0;
  for (std::size_t i = 0; i < words; ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, tile + (weight.tile_stride() - sizeof word) * i / words, sizeof word);
    hash = std::rotl(hash, 7) ^ word;
  }
  return hash;
}

}  // namespace

std::shared_ptr<const Profile> profile_of(const Call& call, const Weight& weight) {
  const ProfileCache::Key key{weight.first_row(),        weight.rows(),       weight.first_column(),
                              weight.columns(),          call.columns_before, call.columns_after,
                              call.transposed,           &call.kernels,       fingerprint(weight),
                              weight.profiles().writes()};
  if (auto known = weight.profiles().find(key)) return known;
  const auto profile = std::make_shared<Profile>(Profiler(call, weight).measure());
  // Each expert of a stack is a view. Only a window that slides over a weight comes to this limit.
  weight.profiles().add(key, profile, weight.tiles().size() / 2 + (1 << 20));
  return profile;
}

}  // namespace packmul
