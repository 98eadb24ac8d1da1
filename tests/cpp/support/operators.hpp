#pragma once

// What the tests of attention and of programs share. References are in float64.

#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "support/fixtures.hpp"

namespace packmul::test {

using Rows = std::vector<std::vector<double>>;

Rows to_rows(const Array& array);
ConstMatrix row_range(const Array& array, std::int64_t begin, std::int64_t end);
Array copy_of_rows(const Array& array, std::int64_t begin, std::int64_t end);

/// Each row's error is at most that part of its norm, and NaN lies just where it is expected.
testing::AssertionResult is_near(const Array& actual, const Rows& expected, double tolerance);

/// Attention by its definition. The queries are those of the last tokens. `sinks` has the numbers
/// of `options.sinks`. A bias must be in float32.
Rows reference_attention(const Rows& queries, const Rows& keys, const Rows& values, int head_size,
                         const AttentionOptions& options = {},
                         std::span<const std::uint8_t> mask = {},
                         std::span<const float> sinks = {});

/// Runs in each precision on each back end, as `Suite.Test/fast_avx2`.
class OperatorTest : public testing::TestWithParam<std::tuple<Precision, Backend>> {
 protected:
  const Precision precision = std::get<Precision>(GetParam());
  const Backend backend = std::get<Backend>(GetParam());
  const bool is_exact = precision == Precision::Exact;
  /// `Fast` rounds the values and their weights to bfloat16, each by up to 2^-8.
  const double attention_tolerance = is_exact ? 1e-5 : 0x1p-7;
  Random random;
};

std::string precision_and_backend_name(const testing::TestParamInfo<OperatorTest::ParamType>& info);

}  // namespace packmul::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define FOR_EACH_PRECISION_AND_BACKEND(Suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(                                                                    \
      , Suite, testing::Combine(testing::ValuesIn(precisions), testing::ValuesIn(backends())), \
      precision_and_backend_name)
// NOLINTEND(bugprone-macro-parentheses)
