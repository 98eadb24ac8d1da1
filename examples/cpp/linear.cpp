// Packs a weight, multiplies by it, and compares the fast mode with the exact one.

#include <cmath>
#include <iostream>
#include <packmul/packmul.hpp>
#include <random>
#include <vector>

namespace {

std::vector<float> gaussian(std::size_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  for (float& value : values) value = distribution(engine);
  return values;
}

}  // namespace

int main() try {
  constexpr std::int64_t rows = 4;
  constexpr std::int64_t inputs = 1024;
  constexpr std::int64_t outputs = 256;

  const std::vector<float> dense = gaussian(outputs * inputs, 1);
  const auto weight =
      packmul::Weight::quantize({dense.data(), outputs, inputs}, packmul::Format("q4_k"));

  const std::vector<float> x = gaussian(rows * inputs, 2);
  std::vector<float> fast(rows * outputs);
  std::vector<float> exact(rows * outputs);
  packmul::linear({x.data(), rows, inputs}, weight, {fast.data(), rows, outputs});
  packmul::linear({x.data(), rows, inputs}, weight, {exact.data(), rows, outputs},
                  {.precision = packmul::Precision::Exact});

  float error = 0;
  float norm = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    error = std::hypot(error, fast[i] - exact[i]);
    norm = std::hypot(norm, exact[i]);
  }
  std::cout << dense.size() * sizeof(float) << " bytes packed into " << weight.tiles().size()
            << ". On " << packmul::Backend().name() << ", fast is within " << 100 * error / norm
            << "% of exact.\n";
  return error / norm < 0.012F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
