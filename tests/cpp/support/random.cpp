#include "support/random.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace packmul::test {

std::uint32_t Random::next() {
  state_ += 0x9E3779B97F4A7C15;  // SplitMix64
  const std::uint64_t mixed = (state_ ^ (state_ >> 30)) * 0xBF58476D1CE4E5B9;
  return static_cast<std::uint32_t>(((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) >> 32);
}

std::int64_t Random::below(std::int64_t limit) {
  return static_cast<std::int64_t>((next() * static_cast<std::uint64_t>(limit)) >> 32);
}

std::vector<std::uint8_t> Random::bytes(std::size_t count) {
  std::vector<std::uint8_t> all(count);
  for (std::uint8_t& byte : all) byte = static_cast<std::uint8_t>(next());
  return all;
}

float Random::sign() { return below(2) == 0 ? 1.0F : -1.0F; }

float Random::uniform() { return (static_cast<float>(next() >> 9) + 0.5F) * 0x1p-23F; }

float Random::gaussian() {
  static const std::vector<float> samples = [] {
    Random source(0);
    std::vector<float> all(1 << 15);
    for (float& sample : all) {
      const float radius = std::sqrt(-2 * std::log(source.uniform()));
      sample = radius * std::cos(2 * std::numbers::pi_v<float> * source.uniform());
    }
    return all;
  }();
  return samples[below(std::ssize(samples))];
}

float Random::student() {
  float squares = 0;
  for (int degree = 0; degree < 3; ++degree) {
    const float sample = gaussian();
    squares += sample * sample;
  }
  return gaussian() / std::sqrt(squares / 3);
}

float Random::relu() { return std::max(gaussian(), 0.0F); }

float Random::gated() {
  const float gate = gaussian();
  return gate / (1 + std::exp(-gate)) * gaussian();
}

Array gaussian_array(Random& random, std::int64_t rows, std::int64_t columns, DType type,
                     Order order) {
  return make_array(
      rows, columns, [&](auto, auto) { return random.gaussian(); }, type, order);
}

}  // namespace packmul::test
