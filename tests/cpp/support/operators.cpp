#include "support/operators.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace packmul::test {

Rows to_rows(const Array& array) {
  const std::vector<float> values = array.values();
  Rows rows;
  for (auto first = values.begin(); first != values.end(); first += array.columns())
    rows.emplace_back(first, first + array.columns());
  return rows;
}

ConstMatrix row_range(const Array& array, std::int64_t begin, std::int64_t end) {
  ConstMatrix range = array.input();
  const int bytes = range.type == DType::Float32 ? 4 : 2;
  range.data = static_cast<const char*>(range.data) + begin * range.row_stride * bytes;
  range.rows = end - begin;
  return range;
}

Array copy_of_rows(const Array& array, std::int64_t begin, std::int64_t end) {
  const auto value = [&](auto row, auto column) { return array.get(begin + row, column); };
  return make_array(end - begin, array.columns(), value, array.type());
}

testing::AssertionResult is_near(const Array& actual, const Rows& expected, double tolerance) {
  const Rows rows = to_rows(actual);
  if (rows.size() != expected.size()) return testing::AssertionFailure() << rows.size() << " rows";
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (rows[row].size() != expected[row].size())
      return testing::AssertionFailure() << rows[row].size() << " columns";
    double error = 0;
    double energy = 0;
    for (std::size_t i = 0; i < rows[row].size(); ++i) {
      const double wanted = expected[row][i];
      if (std::isnan(wanted) && std::isnan(rows[row][i])) continue;
      error += (rows[row][i] - wanted) * (rows[row][i] - wanted);
      energy += wanted * wanted;
    }
    if (!(error <= tolerance * tolerance * energy)) {
      return testing::AssertionFailure() << "row " << row << " has an error of " << std::sqrt(error)
                                         << " and a norm of " << std::sqrt(energy);
    }
  }
  return testing::AssertionSuccess();
}

Rows reference_attention(const Rows& queries, const Rows& keys, const Rows& values, int head_size,
                         const AttentionOptions& options, std::span<const std::uint8_t> mask,
                         std::span<const float> sinks) {
  const double scale = options.scale ? *options.scale : 1 / std::sqrt(head_size);
  const double cap = options.soft_cap;
  Rows results;
  std::int64_t own_token = std::ssize(keys) - std::ssize(queries);
  for (const std::vector<double>& query : queries) {
    std::vector<double>& result = results.emplace_back(query.size());
    const std::size_t group = query.size() / keys[0].size();
    for (std::size_t head = 0; head < query.size() / head_size; ++head) {
      const double* own = &query[head * head_size];
      const std::size_t shared = head / group * head_size;
      const double sink = sinks.empty() ? std::numeric_limits<double>::lowest() : sinks[head];
      std::vector<std::pair<std::int64_t, double>> scores;
      double largest = sink;
      for (std::int64_t token = 0; token < std::ssize(keys); ++token) {
        if (options.is_causal && token > own_token) break;
        if (options.window > 0 && own_token - token >= options.window) continue;
        if (!mask.empty() && mask[token] == 0) continue;
        double score = scale * std::inner_product(own, own + head_size, &keys[token][shared], 0.0);
        if (cap > 0) score = cap * std::tanh(score / cap);
        if (options.bias) {
          const auto& [table, buckets] = *options.bias;
          const std::int64_t reach = std::ssize(buckets) / 2;
          const int bucket = buckets[reach + std::clamp(token - own_token, -reach, reach)];
          score += static_cast<const float*>(
              table.data)[bucket * table.row_stride + std::int64_t(head) * table.column_stride];
        }
        scores.emplace_back(token, score);
        largest = std::max(largest, score);
      }
      double sum = std::exp(sink - largest);
      for (auto& [token, score] : scores) sum += score = std::exp(score - largest);
      for (const auto& [token, weight] : scores) {
        for (int i = 0; i < head_size; ++i)
          result[head * head_size + i] += weight / sum * values[token][shared + i];
      }
    }
    ++own_token;
  }
  return results;
}

std::string precision_and_backend_name(
    const testing::TestParamInfo<OperatorTest::ParamType>& info) {
  const auto& [precision, backend] = info.param;
  return std::string(precision == Precision::Fast ? "fast_" : "exact_").append(backend.name());
}

}  // namespace packmul::test
