#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "support/array.hpp"
#include "support/random.hpp"

namespace packmul::test {

// The error contract.
inline constexpr double exact_bound = 1e-5;
inline constexpr double gaussian_bound = 0.012;
inline constexpr double general_bound = 0.02;

/// Which outputs must together meet a bound.
enum class Scope : std::uint8_t {
  Call,     // all: the contract to the letter, which needs hundreds of outputs to be stable
  Row,      // those of each row, to the letter
  AnySize,  // all, allowing for the luck of a small sample
  Output,   // each alone, for inputs whose errors are not random
};

struct Tolerance {
  Scope scope = Scope::AnySize;
  double fast_bound = general_bound;
};

/// What a `LowRank` views. The gains are one row.
struct Adapters {
  Array down;
  Array up;
  Array gains;
};

/// Their product is about as large as the weight.
Adapters gaussian_adapters(Random& random, const Weight& weight, std::int64_t rank,
                           DType type = DType::Float32, Order order = Order::Contiguous);

/// Which product a problem asks for.
struct Variant {
  bool transposed = false;
  std::optional<Adapters> adapters = std::nullopt;
  std::optional<Array> input_scale = std::nullopt;
};

/// The inputs of `linear` or `transposed_linear`, and their product in float64.
class Problem {
 public:
  Problem(Array x, Weight weight, Tolerance tolerance = {}, std::optional<Array> bias = {},
          Variant variant = {});

  [[nodiscard]] DType input_type() const { return x_.type(); }

  [[nodiscard]] Array run(Backend backend, Precision precision, DType type,
                          Order order = Order::Contiguous,
                          const Executor& executor = Threads()) const;

  /// Besides the tolerance: no one output is far off, which a norm would hide; outputs are finite
  /// exactly where the true ones are; and gaps between them are untouched.
  [[nodiscard]] testing::AssertionResult accepts(const Array& y, Precision precision) const;

 private:
  struct Output {
    double value = 0;
    /// The size that it would have on average, were the signs of its terms random.
    double typical = 0;
    /// With the weights in the activations' type, as a dense product has them.
    double dense = 0;
  };

  [[nodiscard]] std::int64_t outputs() const;
  /// A row for each output, with the adapters merged.
  [[nodiscard]] std::vector<float> dense_weights() const;
  [[nodiscard]] testing::AssertionResult failure(const Array& y, Precision precision) const;

  Array x_;
  Weight weight_;
  Tolerance tolerance_;
  std::optional<Array> bias_;
  Variant variant_;
  std::vector<Output> expected_;
};

}  // namespace packmul::test
