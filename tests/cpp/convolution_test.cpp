// Convolutions against their definition in float64.

#include <gmock/gmock.h>

#include <cmath>

#include "support/additions.hpp"
#include "support/errors.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;
using Values = std::vector<double>;

ONE_FORMAT_SUITE(Convolution, "q8_0");

std::int64_t pixels_in(const ImageAxes& sizes) { return sizes[2] * sizes[3] * sizes[4]; }

/// Images in exactly the memory that they span. Its values are in the order of channels first.
struct Batch {
  Batch(Random& random, const ImageAxes& sizes, DType type, bool is_last)
      : sizes(sizes),
        is_last(is_last),
        array(gaussian_array(random, 1, sizes[0] * sizes[1] * pixels_in(sizes), type)) {}

  [[nodiscard]] ImageAxes strides() const {
    return is_last ? channels_last(sizes) : channels_first(sizes);
  }
  [[nodiscard]] ConstImages input() const {
    return {array.input().data, sizes, array.type(), strides()};
  }
  [[nodiscard]] Images output() { return {array.output().data, sizes, array.type(), strides()}; }

  [[nodiscard]] Values values() const {
    const ImageAxes steps = strides();
    const std::int64_t pixels = pixels_in(sizes);
    Values all(array.columns());
    for (std::int64_t i = 0; i < std::ssize(all); ++i) {
      all[i] = array.get(0, i / pixels / sizes[1] * steps[0] + i / pixels % sizes[1] * steps[1] +
                                i % pixels * steps[4]);
    }
    return all;
  }

  ImageAxes sizes;
  bool is_last;
  Array array;
};

/// Calls `visit(input, weight, output)` with the three indices of each term of a convolution.
template <class Visit>
void for_each_term(const ImageAxes& from, const Window& window, const ImageAxes& to, Visit visit) {
  const std::int64_t taps = window.size[0] * window.size[1] * window.size[2];
  const std::int64_t inputs = from[1] / window.groups;
  for (std::int64_t output = 0; output < to[0] * to[1] * pixels_in(to); ++output) {
    const std::int64_t channel = output / pixels_in(to) % to[1];
    const std::int64_t first =
        output / pixels_in(to) / to[1] * from[1] + channel / (to[1] / window.groups) * inputs;
    const Axes place{output / to[4] / to[3] % to[2], output / to[4] % to[3], output % to[4]};
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      const Axes offset{tap / window.size[2] / window.size[1],
                        tap / window.size[2] % window.size[1], tap % window.size[2]};
      std::int64_t pixel = 0;
      bool is_inside = true;
      for (int i = 0; i < 3; ++i) {
        const std::int64_t at =
            place[i] * window.stride[i] - window.padding[i] + offset[i] * window.dilation[i];
        is_inside = is_inside && at >= 0 && at < from[2 + i];
        pixel = pixel * from[2 + i] + at;
      }
      for (std::int64_t i = 0; is_inside && i < inputs; ++i)
        visit((first + i) * pixels_in(from) + pixel, (channel * inputs + i) * taps + tap, output);
    }
  }
}

double error_of(const Values& found, const Values& wanted) {
  double errors = 0;
  double squares = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    errors += std::pow(found[i] - wanted[i], 2);
    squares += wanted[i] * wanted[i];
  }
  return std::sqrt(errors / squares);
}

double bound_for(Precision precision, DType type) {
  if (precision == Precision::Fast) return 0.02;
  return type == DType::Float32 ? 1e-5 : 0.006;
}

struct Case {
  ImageAxes input;
  std::int64_t outputs;
  Window window;
  /// So many filters share a row of the weight.
  std::int64_t side_by_side = 1;
  unsigned additions = 0;
};

constexpr std::array<Case, 8> cases{{
    {{2, 32, 1, 7, 6}, 70, {.size = {1, 3, 3}, .padding = {0, 1, 1}}},
    {{1, 32, 1, 9, 9}, 32, {.size = {1, 3, 3}, .stride = {1, 2, 1}}, 1, all_additions},
    {{1, 20, 1, 8, 5}, 48, {.size = {1, 3, 3}}, 8},
    {{1, 32, 1, 1, 70}, 20, {.size = {1, 1, 3}, .stride = {1, 1, 2}, .dilation = {1, 1, 3}}},
    {{2, 48, 1, 1, 20}, 36, {.size = {1, 1, 2}, .groups = 2}, 2},
    {{1, 3, 4, 6, 7}, 17, {.size = {2, 4, 4}, .stride = {1, 2, 1}, .padding = {1, 2, 0}}},
    {{1, 32, 1, 6, 6}, 16, {.size = {1, 1, 5}, .padding = {0, 1, 6}}},
    {{3, 64, 1, 5, 5}, 64, {}},
}};

AddedWeight weight_for(Random& random, Format format, const Case& it) {
  const auto [depth, height, width] = it.window.size;
  const std::int64_t length = it.input[1] / it.window.groups * depth * height * width;
  const Weight base =
      gaussian_weight(random, format, it.outputs / it.side_by_side, length * it.side_by_side);
  return with_random_additions(random, base, it.additions);
}

TEST_P(Convolution, BothWaysInAnyLayoutAndType) {
  int turn = 0;
  for (const Case& it : cases) {
    const AddedWeight added = weight_for(random, format, it);
    const ImageAxes sizes = convolved_sizes(it.input, it.outputs, it.window);
    for (const bool is_last : {false, true}) {
      const DType type = all_types.at(++turn % 3);
      const Batch x(random, it.input, type, is_last);
      const Batch gradient(random, sizes, type, is_last);
      const Values inputs = x.values();
      const Values gradients = gradient.values();
      Values forward(gradients.size());
      Values back(inputs.size());
      for_each_term(it.input, it.window, sizes, [&](auto input, auto weight, auto output) {
        forward[output] += inputs[input] * added.values[weight];
        back[input] += gradients[output] * added.values[weight];
      });
      for (const Precision precision : precisions) {
        const ConvolutionOptions options{
            .precision = precision, .backend = backend, .least_int8_channels = 0};
        Batch y(random, sizes, type, is_last == (precision == Precision::Fast));
        convolution(x.input(), added.weight, it.window, y.output(), options, Threads(3));
        EXPECT_LT(error_of(y.values(), forward), bound_for(precision, type)) << turn;
        Batch of_x(random, it.input, type, y.is_last);
        transposed_convolution(gradient.input(), added.weight, it.window, of_x.output(), options);
        EXPECT_LT(error_of(of_x.values(), back), bound_for(precision, type)) << turn;
      }
    }
  }
}

TEST_P(Convolution, ANormAResidualAndAnActivationFollowTheBias) {
  int turn = 0;
  for (const Case& it : {cases[0], cases[2], cases[7]}) {
    const AddedWeight added = weight_for(random, format, it);
    const ImageAxes sizes = convolved_sizes(it.input, it.outputs, it.window);
    const Batch x(random, it.input, DType::Float32, true);
    const Values inputs = x.values();
    Values sums(sizes[0] * sizes[1] * pixels_in(sizes));
    for_each_term(it.input, it.window, sizes, [&](auto input, auto weight, auto output) {
      sums[output] += inputs[input] * added.values[weight];
    });
    const Array vectors = make_array(5, it.outputs, [&](auto, auto) { return random.uniform(); });
    const auto vector = [&](std::int64_t row) {
      return ConstVector{static_cast<const float*>(vectors.input().data) + row * it.outputs,
                         it.outputs};
    };
    for (const DType type : all_types) {
      for (const Activation activation : {Activation::Relu, Activation::Silu}) {
        const Batch residual(random, sizes, type, ++turn % 4 != 3);
        Batch y(random, sizes, type, turn % 5 != 0);
        convolution(x.input(), added.weight, it.window, y.output(),
                    {vector(0), Precision::Exact, backend,
                     BatchNorm{vector(1), vector(2), 0.25F, vector(3), vector(4)}, residual.input(),
                     activation});
        Values wanted = residual.values();
        for (std::int64_t i = 0; i < std::ssize(wanted); ++i) {
          const auto own = [&](int row) {
            return vectors.get(row, i / pixels_in(sizes) % sizes[1]);
          };
          const double sum =
              wanted[i] + (sums[i] + own(0) - own(1)) / std::sqrt(own(2) + 0.25) * own(3) + own(4);
          wanted[i] =
              activation == Activation::Relu ? std::max(sum, 0.0) : sum / (1 + std::exp(-sum));
        }
        EXPECT_LT(error_of(y.values(), wanted), bound_for(Precision::Exact, type)) << turn;
      }
    }
  }
}

TEST_P(Convolution, ManyPixelsGetTheSameBitsFromAnyThreads) {
  const Case it{{1, 16, 1, 25, 27}, 16, {.size = {1, 2, 1}}};
  const AddedWeight added = weight_for(random, format, it);
  const Batch x(random, it.input, DType::Float32, false);
  Batch alone(random, convolved_sizes(it.input, it.outputs, it.window), DType::Float32, false);
  const Values inputs = x.values();
  Values wanted(alone.array.columns());
  for_each_term(it.input, it.window, alone.sizes, [&](auto input, auto weight, auto output) {
    wanted[output] += inputs[input] * added.values[weight];
  });
  const Batch unwritten = alone;
  convolution(x.input(), added.weight, it.window, alone.output(), {.backend = backend}, Threads(1));
  EXPECT_LT(error_of(alone.values(), wanted), 0.02);
  for (const int threads : {2, 3}) {
    Batch y = unwritten;
    convolution(x.input(), added.weight, it.window, y.output(), {.backend = backend},
                Threads(threads));
    EXPECT_TRUE(y.array == alone.array) << threads;
  }
}

TEST_P(Convolution, AChainGivesTheBitsOfItsLayers) {
  const Weight wide = gaussian_weight(random, format, 32, 96);
  const Weight narrow = gaussian_weight(random, format, 32, 32);
  const Window window{.size = {1, 1, 3}, .padding = {0, 0, 1}};
  const std::vector<ConvolutionLayer> layers{{{narrow}, {}, 0},
                                             {{wide}, window, 0},
                                             {{wide}, window, 2, 1},
                                             {{narrow}, {}, 3},
                                             {{wide}, window, 4, 3}};
  const Batch x(random, {1, 32, 1, 1, 50}, DType::Float32, false);
  std::vector<Batch> results{x};
  for (const ConvolutionLayer& layer : layers) {
    Batch y = x;
    ConvolutionOptions options{.backend = backend, .least_int8_channels = 0};
    if (layer.residual) options.residual = results[*layer.residual].input();
    convolution(results[layer.input].input(), layer.weights, layer.window, y.output(), options);
    results.push_back(y);
  }
  Batch y = x;
  convolutions(x.input(), layers, y.output(), {.backend = backend}, Threads(3));
  EXPECT_TRUE(y.array == results.back().array);
}

TEST(ConvolutionErrors, NameTheCause) {
  Random random;
  const Weight weight = gaussian_weight(random, Format("q8_0"), 16, 96);
  const ConstImages x{nullptr, {1, 32, 1, 1, 10}};
  const Images y{nullptr, {1, 16, 1, 1, 8}};
  const Window window{.size = {1, 1, 3}};
  EXPECT_THAT(ERROR_OF(convolution(x, weight, {}, y)), HasSubstr("into [1, 16, 1, 1, 10], not"));
  EXPECT_THAT(ERROR_OF(convolution(x, weight, {.size = {1, 3, 1}}, y)),
              HasSubstr("reaches over 3"));
  EXPECT_THAT(ERROR_OF(convolution(x, weight, {.stride = {1, 1, 0}}, y)), HasSubstr("the stride"));
  EXPECT_THAT(ERROR_OF(convolution(x, weight, {.size = {1, 1, 3}, .groups = 3}, y)),
              HasSubstr("3 groups do not divide"));
  EXPECT_THAT(ERROR_OF(convolution(x, weight.slice_columns(0, 64), window, y)),
              HasSubstr("16 x 64 weight does not hold 16 filters"));
  EXPECT_THAT(ERROR_OF(convolution(x, weight, window, y, {.bias = ConstVector{nullptr, 3}})),
              HasSubstr("the bias has 3 values"));
  EXPECT_THAT(ERROR_OF(convolution(x, weight, window, y, {.residual = x})), HasSubstr("residual"));
  const std::vector<ConvolutionLayer> layers{{{weight}, window, 1}};
  EXPECT_THAT(ERROR_OF(convolutions(x, layers, y)), HasSubstr("layer 1 reads a result"));
}

}  // namespace
}  // namespace packmul::test
