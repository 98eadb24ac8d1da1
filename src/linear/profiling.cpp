// Measures a weight's profile, with a pass for its norms and four thin products.

#include "linear/profiling.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <span>
#include <utility>

#include "linear/pass.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

using Floats = std::vector<float>;

constexpr int probe_count = 4;
constexpr double tiny = 0x1p-40;
/// No norm counts as less than this share of the largest. Its square may have vanished.
constexpr float least_norm = 0x1p-20F;
/// Nor does the square of its rest count as less than this share of its own: it is a difference.
constexpr float least_rest = 0x1p-16F;

double dot(std::span<const float> a, std::span<const float> b) {
  double total = 0;
  for (std::size_t i = 0; i < a.size(); ++i) total += double{a[i]} * b[i];
  return total;
}

double sum(const Floats& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

double energy(std::span<const float> values) { return dot(values, values); }

/// As many equal terms would be as concentrated as these.
double effective_count(const Floats& terms) {
  const double squares = energy(terms);
  return squares == 0 ? 1 : squared(sum(terms)) / squares;
}

std::span<const float> row_of(const Floats& rows, int index) {
  const std::size_t length = rows.size() / probe_count;
  return std::span(rows).subspan(index * length, length);
}

/// Each row over the norms.
Floats over(const Floats& norms, Floats rows) {
  for (auto row = rows.begin(); row != rows.end(); row += std::ssize(norms))
    std::transform(row, row + std::ssize(norms), norms.begin(), row, std::divides());
  return rows;
}

/// Rows of 1 and -1, each in runs of its own length and about half of each. They never change.
Floats random_signs(std::size_t length, const std::array<std::size_t, probe_count>& runs) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  Floats signs(probe_count * length);
  auto next = signs.begin();
  for (const std::size_t run : runs) {
    std::size_t left = (length + run - 1) / run;
    for (std::size_t done = 0, negative = left / 2; done < length; done += run, --left) {
      const bool is_negative = random() % left < negative;
      if (is_negative) --negative;
      next = std::fill_n(next, std::min(run, length - done), is_negative ? -1 : 1);
    }
  }
  return signs;
}

/// Hutchinson's estimate of the squared cosines between different inputs' weights, once their parts
/// `along` a direction are taken out. The probes agree unless the rank is low; then the worst
/// counts.
double squared_cosines(const Floats& probes, const Floats& images, const Floats& along,
                       const Floats& left) {
  double worst = tiny;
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
    const Floats dominant = split(norms, std::move(of_outputs), profile);
    profile.norms.resize(call_.steps * step_columns);
    const auto bfloat = [&](float norm) {
      return (std::bit_cast<std::uint32_t>(norm / profile.unit) + 0x8000) >> 16;
    };
    for (std::size_t k = 0; k < norms.size(); ++k)
      profile.norms[call_.columns_before + k] = bfloat(norms[k]) << 16 | bfloat(dominant[k]);
    if (call_.rounding.level_error > 0 && call_.rounding.group > 0 && !call_.transposed)
      measure_levels(profile);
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
  [[nodiscard]] Floats multiply(std::span<const float> rows, bool back,
                                const Profile* in_int8 = nullptr) const {
    const bool transposed = back != call_.transposed;
    const std::int64_t from = transposed ? weight_.rows() : weight_.columns();
    const std::int64_t to = transposed ? weight_.columns() : weight_.rows();
    const ConstMatrix x{rows.data(), std::ssize(rows) / from, from};
    Floats result(x.rows * to);
    const Matrix y{result.data(), x.rows, to};
    Call call(x, weight_, transposed, y, options_, call_.executor);
    call.scale = 1;
    if (in_int8 == nullptr) {
      run_pass(call, Arithmetic::Float32, {.count = x.rows});
    } else {
      RoundingNoise unread(call, *in_int8, x.rows);
      run_pass(call, Arithmetic::Int8, {.count = x.rows}, &unread);
    }
    return result;
  }

  /// Finds the dominant direction by a step of power iteration, with each input's weights scaled to
  /// a norm of 1. It need not converge: the split is exact along any direction.
  /// Returns each norm's part along it, and leaves the rest.
  Floats split(Floats& norms, Floats of_outputs, Profile& profile) const {
    const std::size_t inputs = norms.size();
    const Floats probes = random_signs(inputs, {1, 1, 1, 1});
    const Floats images = over(norms, multiply(multiply(over(norms, probes), false), true));
    const auto longest =
        std::ranges::max({0, 1, 2, 3}, {}, [&](int i) { return energy(row_of(images, i)); });

    // Three probes with long runs of one sign share the pass with the one that gives the direction.
    Floats runs = random_signs(inputs, {1, 32, 128, max_dimension});
    std::ranges::copy(row_of(images, longest), runs.begin());
    const Floats results = multiply(over(norms, runs), false);
    Floats direction(row_of(results, 0).begin(), row_of(results, 0).end());
    const double length = std::sqrt(energy(direction));
    for (float& value : direction) value = length > 0 ? static_cast<float>(value / length) : 0;
    Floats dominant = multiply(direction, true);

    const Floats along = over(norms, dominant);
    Floats left(inputs);  // of each input's squared norm
    for (std::size_t k = 0; k < inputs; ++k) {
      if (norms[k] <= least_norm * profile.unit) continue;
      left[k] = std::max(1 - along[k] * along[k], least_rest);
      norms[k] *= std::sqrt(left[k]);
    }
    const auto gain = [&](int run) {
      const auto result = row_of(results, run);
      return std::max(1.0, (energy(result) - squared(dot(direction, result))) / sum(left));
    };
    profile.mean_gain = static_cast<float>(std::max({gain(1), gain(2), gain(3)}));

    // Three things leave the rest few directions: inputs with like weights, a few outputs that
    // outweigh the others, and runs of like neighbours, of which a row may reach only a few.
    const double its_energy = energy(dominant);
    for (std::size_t n = 0; n < of_outputs.size(); ++n) {
      of_outputs[n] =
          std::abs(of_outputs[n] - static_cast<float>(squared(direction[n]) * its_energy));
    }
    const double rank = std::min({squared(sum(left)) / squared_cosines(probes, images, along, left),
                                  effective_count(of_outputs), 16 / (squared(gain(1) - 1) + tiny)});
    profile.effective_rank = static_cast<float>(std::max(rank, 1.0));
    return dominant;
  }

  void measure_levels(Profile& profile) const {
    const auto inputs = static_cast<double>(weight_.columns());
    Floats probes = random_signs(weight_.columns(), {1, 1, 1, max_dimension});
    // Such neighbours round to bytes without an error of their own, also where pairs are limited.
    for (std::size_t i = 0; i < probes.size(); ++i) probes[i] *= (i % 2 == 0 ? 63 : 64) / 63.5F;
    Floats errors = multiply(probes, false, &profile);
    std::ranges::transform(errors, multiply(probes, false), errors.begin(), std::minus());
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
  const ProfileCache::Key key{weight.first_row(), weight.rows(),       weight.first_column(),
                              weight.columns(),   call.columns_before, call.columns_after,
                              call.transposed,    fingerprint(weight)};
  if (auto known = weight.profiles().find(key)) return known;
  const auto profile = std::make_shared<Profile>(Profiler(call, weight).measure());
  // Each expert of a stack is a view. Only a window that slides over a weight comes to this limit.
  weight.profiles().add(key, profile, weight.tiles().size() / 2 + (1 << 20));
  return profile;
}

}  // namespace packmul
