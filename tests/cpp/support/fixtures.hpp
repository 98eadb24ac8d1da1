#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <ostream>
#include <string>
#include <tuple>
#include <vector>

#include "support/problem.hpp"
#include "support/random.hpp"
#include "support/weights.hpp"

namespace packmul {

// GoogleTest finds these by name.
inline void PrintTo(Format format, std::ostream* out) { *out << format.name(); }
inline void PrintTo(Backend backend, std::ostream* out) { *out << backend.name(); }

}  // namespace packmul

namespace packmul::test {

inline constexpr std::array precisions{Precision::Fast, Precision::Exact};

/// Kernels switch paths by the number of rows. These few reach each path.
inline constexpr std::array<std::int64_t, 5> path_rows{1, 3, 8, 21, 70};

/// All, and some options that reach each path of the grouped ones.
std::vector<Format> tested_formats();
std::vector<Format> formats_that(bool (*holds)(Format));

/// Runs for each format, as `Suite.Test/q4_k`.
class FormatTest : public testing::TestWithParam<Format> {
 protected:
  const Format format = GetParam();
  Random random;
};

/// Runs for each format on each back end, as `Suite.Test/q4_k_avx2`.
class LinearTest : public testing::TestWithParam<std::tuple<Format, Backend>> {
 protected:
  using Problems = std::vector<Problem>;

  /// What `make` adds. It runs once for a test and format: back ends share the references.
  const Problems& shared(const std::function<void(Problems&)>& make);

  /// In both precisions.
  void expect_accurate(const Problem& problem, DType output, Order order = Order::Contiguous) const;
  /// Each of the shared problems, with outputs of the activations' type.
  void expect_all_accurate(const std::function<void(Problems&)>& make);

  const Format format = std::get<Format>(GetParam());
  const Backend backend = std::get<Backend>(GetParam());
  Random random;
};

std::string format_and_backend_name(const testing::TestParamInfo<LinearTest::ParamType>& info);

}  // namespace packmul::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define FORMAT_SUITE(Name)                                              \
  class Name : public FormatTest {};                                    \
  INSTANTIATE_TEST_SUITE_P(, Name, testing::ValuesIn(tested_formats()), \
                           testing::PrintToStringParamName())

#define LINEAR_SUITE(Name)                                                                  \
  class Name : public LinearTest {};                                                        \
  INSTANTIATE_TEST_SUITE_P(                                                                 \
      , Name,                                                                               \
      testing::Combine(testing::ValuesIn(tested_formats()), testing::ValuesIn(backends())), \
      format_and_backend_name)

/// For code that all formats share.
#define ONE_FORMAT_SUITE(Name, format)                                                          \
  class Name : public LinearTest {};                                                            \
  INSTANTIATE_TEST_SUITE_P(                                                                     \
      , Name, testing::Combine(testing::Values(Format(format)), testing::ValuesIn(backends())), \
      format_and_backend_name)
// NOLINTEND(bugprone-macro-parentheses)
