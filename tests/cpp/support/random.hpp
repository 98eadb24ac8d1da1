#pragma once

#include <cstdint>
#include <vector>

#include "support/array.hpp"

namespace packmul::test {

/// The same numbers with any standard library, and cheap enough for an emulator.
class Random {
 public:
  explicit Random(std::uint64_t seed = 1) : state_(seed) {}

  std::int64_t below(std::int64_t limit);
  std::vector<std::uint8_t> bytes(std::size_t count);
  float sign();
  /// Between 0 and 1, and neither.
  float uniform();

  float gaussian();
  /// With 3 degrees of freedom.
  float student();
  float relu();
  /// `silu(a) * b`, as a gated feed-forward layer gives.
  float gated();

 private:
  std::uint32_t next();

  std::uint64_t state_;
};

using Distribution = float (Random::*)();

Array gaussian_array(Random& random, std::int64_t rows, std::int64_t columns,
                     DType type = DType::Float32, Order order = Order::Contiguous);

}  // namespace packmul::test
