#include "support/graph.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

namespace packmul::test {
namespace {

using Row = std::vector<double>;

/// Rows of the same size that hold `value(row, column)`.
template <class Function>
Rows like(Rows rows, Function value) {
  for (std::size_t row = 0; row < rows.size(); ++row) {
    for (std::size_t i = 0; i < rows[row].size(); ++i) rows[row][i] = value(row, i);
  }
  return rows;
}

Rows product(const Rows& x, const Array& weight) {
  const Rows outputs = to_rows(weight);
  return like(Rows(x.size(), Row(outputs.size())), [&](auto row, auto i) {
    return std::inner_product(x[row].begin(), x[row].end(), outputs[i].begin(), 0.0);
  });
}

double activated(double x, Activation activation) {
  const double root = std::sqrt(2 / std::numbers::pi);
  switch (activation) {
    case Activation::Silu:
      return x / (1 + std::exp(-x));
    case Activation::Gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::GeluTanh:
      return x * (1 + std::tanh(root * (x + 0.044715 * x * x * x))) / 2;
    case Activation::Relu:
      return x < 0 ? 0 : x;
    case Activation::QuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::Identity:
      return x;
    case Activation::Sigmoid:
      break;
  }
  return 1 / (1 + std::exp(-x));
}

/// The softmax of a row's logits, with zeros for the experts that are not chosen.
Row shares_of(const Row& logits, const Mixture& mixture) {
  std::vector<std::size_t> ranking(logits.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::sort(ranking, {}, [&](auto expert) { return std::pair(-logits[expert], expert); });
  Row shares(logits.size());
  double sum = 0;
  for (int rank = 0; rank < std::ssize(logits); ++rank) {
    const double weight = std::exp(logits[ranking[rank]] - logits[ranking[0]]);
    if (rank < mixture.chosen) shares[ranking[rank]] = weight;
    if (rank < mixture.chosen || !mixture.renormalizes) sum += weight;
  }
  for (double& share : shares) share /= sum;
  return shares;
}

}  // namespace

Graph::Graph(std::vector<std::int64_t> lengths, std::vector<Bytes> masks)
    : lengths_(std::move(lengths)), masks_(std::move(masks)) {
  masks_.resize(lengths_.size());
}

std::int64_t Graph::rows() const { return std::reduce(lengths_.begin(), lengths_.end()); }

std::vector<ConstMatrix> Graph::inputs(std::int64_t begin, std::int64_t end) const {
  std::vector<ConstMatrix> all;
  all.reserve(inputs_.size());
  for (const Array& input : inputs_) all.push_back(row_range(input, begin, end));
  return all;
}

const Array& Graph::parameter(std::int64_t rows, std::int64_t columns, float size) {
  const auto value = [&](auto, auto) { return size * random_.gaussian(); };
  return parameters_.emplace_back(make_array(rows, columns, value, type, order));
}

std::optional<ConstVector> Graph::add_bias(bool has_bias, std::int64_t size, Rows& rows) {
  if (!has_bias) return std::nullopt;
  const Array& bias = parameter(1, size);
  rows = like(rows, [&](auto row, auto i) { return rows[row][i] + bias.get(0, i % size); });
  return bias.first_row();
}

Value Graph::input(Array values) {
  const Array& kept = inputs_.emplace_back(std::move(values));
  return {builder_.input(kept.columns()), to_rows(kept)};
}

Value Graph::input(std::int64_t width) { return input(gaussian_array(random_, rows(), width)); }

Value Graph::linear(const Value& x, const Weight& weight, bool has_bias) {
  Rows y = product(x.rows, dequantized(weight));
  const auto bias = add_bias(has_bias, weight.rows(), y);
  return {builder_.linear(x.node, weight, bias), y};
}

Value Graph::dense(const Value& x, std::int64_t outputs, bool has_bias) {
  const Array& weight = parameter(outputs, x.node.width, 1 / std::sqrt(x.node.width));
  Rows y = product(x.rows, weight);
  const auto bias = add_bias(has_bias, outputs, y);
  return {builder_.linear(x.node, weight.input(), bias), y};
}

Value Graph::mixture(const Value& x, const Value& logits, const Mixture& mixture) {
  const std::int64_t hidden = mixture.down.columns();
  Rows shares;
  for (const Row& row : logits.rows) shares.push_back(shares_of(row, mixture));
  Rows y(x.rows.size(), Row(mixture.down.rows()));
  for (std::int64_t expert = 0; expert < logits.node.width; ++expert) {
    const Rows both = product(x.rows, dequantized(mixture.gate_up.expert(expert)));
    const Rows gated = like(Rows(both.size(), Row(hidden)), [&](auto row, auto i) {
      return activated(both[row][i], mixture.activation) * both[row][hidden + i];
    });
    const Rows down = product(gated, dequantized(mixture.down.expert(expert)));
    y = like(y, [&](auto row, auto i) { return y[row][i] + shares[row][expert] * down[row][i]; });
  }
  return {builder_.mixture(x.node, logits.node, mixture), y};
}

Value Graph::norm(const Value& x, std::int64_t size, Norm settings, bool has_bias) {
  const Array& weight = parameter(1, size);
  Rows y = like(x.rows, [&](auto row, auto i) {
    const std::span run(&x.rows[row][i / size * size], size);
    const double mean = settings.centers ? std::reduce(run.begin(), run.end()) / size : 0;
    double variance = 0;
    for (const double value : run) variance += (value - mean) * (value - mean) / size;
    const double gain = double{weight.get(0, i % size)} + settings.offset;
    return (x.rows[row][i] - mean) / std::sqrt(variance + settings.epsilon) * gain;
  });
  settings.weight = weight.first_row();
  settings.bias = add_bias(has_bias, size, y);
  return {builder_.norm(x.node, settings), y};
}

Value Graph::activate(const Value& x, Activation activation, const Value* factor) {
  const auto value = [&](auto row, auto i) {
    return activated(x.rows[row][i], activation) * (factor != nullptr ? factor->rows[row][i] : 1);
  };
  const auto node = factor != nullptr ? std::optional(factor->node) : std::nullopt;
  return {builder_.activate(x.node, activation, node), like(x.rows, value)};
}

Value Graph::add(const Value& a, const Value& b, float scale) {
  return {builder_.add(a.node, b.node, scale),
          like(a.rows, [&](auto row, auto i) { return a.rows[row][i] + b.rows[row][i] * scale; })};
}

Value Graph::scale_rows(const Value& x, const Value& factor) {
  return {builder_.scale_rows(x.node, factor.node),
          like(x.rows, [&](auto row, auto i) { return x.rows[row][i] * factor.rows[row][0]; })};
}

Value Graph::scale_columns(const Value& x) {
  const Array& factors = parameter(1, x.node.width);
  return {builder_.scale_columns(x.node, factors.first_row()),
          like(x.rows, [&](auto row, auto i) { return x.rows[row][i] * factors.get(0, i); })};
}

Value Graph::concatenate(const Value& a, const Value& b) {
  Rows y = a.rows;
  for (std::size_t row = 0; row < y.size(); ++row)
    y[row].insert(y[row].end(), b.rows[row].begin(), b.rows[row].end());
  return {builder_.concatenate(a.node, b.node), y};
}

Value Graph::rotary(const Value& x, int head_size, const Value& cosines, const Value& sines,
                    RotaryPairs pairs) {
  const std::int64_t count = cosines.node.width;
  const bool in_halves = pairs == RotaryPairs::Halves;
  const auto value = [&](std::size_t row, std::int64_t i) {
    const std::int64_t place = i % head_size;
    if (place >= 2 * count) return x.rows[row][i];
    const std::int64_t pair = in_halves ? place % count : place / 2;
    const std::int64_t apart = in_halves ? count : 1;
    const double other = place / apart % 2 == 0 ? -x.rows[row][i + apart] : x.rows[row][i - apart];
    return x.rows[row][i] * cosines.rows[row][pair] + other * sines.rows[row][pair];
  };
  return {builder_.rotary(x.node, head_size, cosines.node, sines.node, pairs), like(x.rows, value)};
}

Value Graph::attention(const Value& queries, const Value& keys, const Value& values, int head_size,
                       AttentionOptions options, bool has_sinks) {
  std::vector<float> sinks;
  if (has_sinks) {
    const Array& array = parameter(1, queries.node.width / head_size);
    options.sinks = array.first_row();
    sinks = array.values();
  }
  Rows y;
  for (std::size_t i = 0; i < lengths_.size(); ++i) {
    const auto own = [&](const Value& it) {
      const auto first = it.rows.begin() + std::ssize(y);
      return Rows(first, first + lengths_[i]);
    };
    const Rows results = reference_attention(own(queries), own(keys), own(values), head_size,
                                             options, masks_[i], sinks);
    y.insert(y.end(), results.begin(), results.end());
  }
  return {builder_.attention(queries.node, keys.node, values.node, head_size, options), y};
}

}  // namespace packmul::test
