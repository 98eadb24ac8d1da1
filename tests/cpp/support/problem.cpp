#include "support/problem.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "support/weights.hpp"

namespace packmul::test {
namespace {

/// One output's error may be this many times the bound on the root mean square.
constexpr double single_output_margin = 6;

double square(double value) { return value * value; }

// Sanitizers would make the reference slower than the code under test.
__attribute__((no_sanitize("address", "undefined"))) double dot(const float* a, const float* b,
                                                                std::int64_t count) {
  constexpr int lanes = 8;
  double partial[lanes]{};
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    for (int lane = 0; lane < lanes; ++lane) partial[lane] += double{a[i + lane]} * b[i + lane];
  }
  double sum = 0;
  for (; i < count; ++i) sum += double{a[i]} * b[i];
  for (const double part : partial) sum += part;
  return sum;
}

std::vector<double> row_norms(const std::vector<float>& values, std::int64_t rows,
                              std::int64_t columns) {
  std::vector<double> norms(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    const float* first = values.data() + row * columns;
    norms[row] = std::sqrt(dot(first, first, columns));
  }
  return norms;
}

DType coarser(DType a, DType b) { return a == DType::Float32 || b == DType::BFloat16 ? b : a; }

/// For 16-bit types, twice the average error of rounding to them.
double usual_exact_bound(DType type) {
  if (type == DType::Float32) return exact_bound;
  return 2 * 0.425 * (type == DType::BFloat16 ? 0x1p-8 : 0x1p-11);
}

/// Sums of squares over some outputs.
struct Sums {
  double error = 0;
  double rounding = 0;
  double value = 0;
  double typical = 0;
  double count = 0;
};

}  // namespace

Adapters gaussian_adapters(Random& random, const Weight& weight, std::int64_t rank, DType type,
                           Order order) {
  const auto gain = [&](auto, auto) {
    return weight_size * random.gaussian() / std::sqrt(static_cast<float>(rank));
  };
  return {gaussian_array(random, rank, weight.columns(), type, order),
          gaussian_array(random, weight.rows(), rank, type, order),
          make_array(1, rank, gain, type, order)};
}

Problem::Problem(Array x, Weight weight, Tolerance tolerance, std::optional<Array> bias,
                 Variant variant)
    : x_(std::move(x)),
      weight_(std::move(weight)),
      tolerance_(tolerance),
      bias_(std::move(bias)),
      variant_(std::move(variant)) {
  const std::int64_t inputs = x_.columns();
  std::vector<float> activations = x_.values();
  for (std::int64_t i = 0; variant_.input_scale && i < std::ssize(activations); ++i)
    activations[i] /= variant_.input_scale->get(0, i % inputs);
  const std::vector<float> weights = dense_weights();
  const std::vector<double> activation_norms = row_norms(activations, x_.rows(), inputs);
  const std::vector<double> weight_norms = row_norms(weights, outputs(), inputs);
  const std::vector<float> biases = bias_ ? bias_->values() : std::vector<float>(outputs());
  const double per_term = 1 / std::sqrt(std::max(static_cast<double>(inputs), 1.0));
  std::vector<float> narrowed(x_.type() == DType::BFloat16 ? weights.size() : 0);
  for (std::size_t i = 0; i < narrowed.size(); ++i) narrowed[i] = rounded(weights[i], x_.type());
  expected_.reserve(x_.rows() * outputs());
  for (std::int64_t row = 0; row < x_.rows(); ++row) {
    for (std::int64_t out = 0; out < outputs(); ++out) {
      const auto with = [&](const std::vector<float>& some) {
        return dot(activations.data() + row * inputs, some.data() + out * inputs, inputs) +
               biases[out];
      };
      const double value = with(weights);
      expected_.push_back({value, activation_norms[row] * weight_norms[out] * per_term,
                           narrowed.empty() ? value : with(narrowed)});
    }
  }
}

std::int64_t Problem::outputs() const {
  return variant_.transposed ? weight_.columns() : weight_.rows();
}

std::vector<float> Problem::dense_weights() const {
  const std::int64_t inputs = x_.columns();
  std::vector<float> weights(outputs() * inputs);
  Matrix target{weights.data(), weight_.rows(), weight_.columns()};
  if (variant_.transposed) {
    target.row_stride = 1;
    target.column_stride = inputs;
  }
  weight_.dequantize(target);
  if (!variant_.adapters) return weights;

  const Adapters& adapters = *variant_.adapters;
  const std::int64_t rank = adapters.gains.columns();
  const auto gained = [&](auto column, auto i) {
    return adapters.gains.get(0, i) * adapters.down.get(i, column);
  };
  const std::vector<float> columns = make_array(target.columns, rank, gained).values();
  const std::vector<float> rows = adapters.up.values();
  for (std::int64_t row = 0; row < target.rows; ++row) {
    for (std::int64_t column = 0; column < target.columns; ++column) {
      weights[row * target.row_stride + column * target.column_stride] +=
          dot(rows.data() + row * rank, columns.data() + column * rank, rank);
    }
  }
  return weights;
}

Array Problem::run(Backend backend, Precision precision, DType type, Order order,
                   const Executor& executor) const {
  Array y(x_.rows(), outputs(), type, order);
  LinearOptions options{.precision = precision, .backend = backend};
  if (bias_) options.bias = bias_->first_row();
  if (const auto& it = variant_.adapters)
    options.low_rank = {it->down.input(), it->up.input(), it->gains.first_row()};
  if (variant_.input_scale) options.input_scale = variant_.input_scale->first_row();
  (variant_.transposed ? transposed_linear : linear)(x_.input(), weight_, y.output(), options,
                                                     executor);
  return y;
}

testing::AssertionResult Problem::failure(const Array& y, Precision precision) const {
  auto result = testing::AssertionFailure();
  result << (precision == Precision::Fast ? "fast" : "exact") << ", " << x_.rows() << " rows, "
         << weight_.rows() << " x " << weight_.columns() << " weights from (" << weight_.first_row()
         << ", " << weight_.first_column() << "), x " << name_of(x_.type()) << " "
         << name_of(x_.order()) << ", y " << name_of(y.type()) << " " << name_of(y.order());
  if (bias_) result << ", bias " << name_of(bias_->type()) << " " << name_of(bias_->order());
  if (variant_.transposed) result << ", transposed";
  if (variant_.adapters) result << ", rank " << variant_.adapters->gains.columns();
  return result << ": ";
}

testing::AssertionResult Problem::accepts(const Array& y, Precision precision) const {
  if (!y.gaps_untouched()) return failure(y, precision) << "wrote between the outputs";
  const Scope scope = tolerance_.scope;
  const bool fast = precision == Precision::Fast;
  const DType type = coarser(x_.type(), y.type());
  const double bound = fast ? tolerance_.fast_bound : usual_exact_bound(type);
  const double output_bound = scope == Scope::Output ? bound : single_output_margin * bound;
  const bool measures_rounding = !fast && type != DType::Float32;

  Sums sums;
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    for (std::int64_t out = 0; out < y.columns(); ++out) {
      const auto [value, typical, dense] = expected_[row * y.columns() + out];
      const double found = y.get(row, out);
      if (!std::isfinite(value) && !std::isfinite(found)) continue;
      const double size = std::max(std::abs(value), typical);
      if (!std::isfinite(value) || !std::isfinite(found) ||
          std::abs(found - value) > output_bound * size + std::abs(dense - value)) {
        return failure(y, precision) << "y[" << row << "][" << out << "] is " << found << ", not "
                                     << value << " (typically " << typical << ")";
      }
      sums.error += square(found - value);
      sums.value += square(value);
      sums.typical += square(typical);
      sums.count += 1;
      if (measures_rounding)
        sums.rounding += square(rounded(static_cast<float>(dense), type) - value);
    }
    if (sums.count == 0 || (scope != Scope::Row && row + 1 < y.rows())) continue;

    const double norm = std::sqrt(sums.value);
    double allowed = measures_rounding ? 2 * std::sqrt(sums.rounding) : bound * norm;
    if (scope == Scope::AnySize || scope == Scope::Output) {
      allowed = bound * std::max(norm, std::sqrt(sums.typical)) * (1 + 4 / std::sqrt(sums.count));
      allowed = std::max(allowed, 2 * std::sqrt(sums.rounding));
    }
    if (std::sqrt(sums.error) > allowed) {
      return failure(y, precision)
             << "error " << std::sqrt(sums.error) / norm << " is above " << allowed / norm
             << (scope == Scope::Row ? " in" : " up to") << " row " << row;
    }
    sums = {};
  }
  return testing::AssertionSuccess();
}

}  // namespace packmul::test
