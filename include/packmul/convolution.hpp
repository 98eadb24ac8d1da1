#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "packmul/linear.hpp"
#include "packmul/operators.hpp"

namespace packmul {

/// Depth, height and width. With fewer dimensions, the first ones have a size of 1.
using Axes = std::array<std::int64_t, 3>;
/// The batch, the channels, and then those three.
using ImageAxes = std::array<std::int64_t, 5>;

constexpr ImageAxes channels_first(const ImageAxes& sizes) {
  const auto [batch, channels, depth, height, width] = sizes;
  return {channels * depth * height * width, depth * height * width, height * width, width, 1};
}

constexpr ImageAxes channels_last(const ImageAxes& sizes) {
  const auto [batch, channels, depth, height, width] = sizes;
  return {depth * height * width * channels, 1, height * width * channels, width * channels,
          channels};
}

/// A batch of signals, images or volumes. Strides follow the rules of `ConstMatrix` and `Matrix`.
template <class Void>
struct BasicImages {
  Void* data = nullptr;
  ImageAxes sizes{};
  DType type = DType::Float32;
  ImageAxes strides = channels_first(sizes);
};

using ConstImages = BasicImages<const void>;
using Images = BasicImages<void>;

/// These mean what they mean in PyTorch. The padding is zeros, at both ends of an axis.
struct Window {
  Axes size{1, 1, 1};
  Axes stride{1, 1, 1};
  Axes padding{0, 0, 0};
  Axes dilation{1, 1, 1};
  std::int64_t groups = 1;
};

/// `(y - mean) / sqrt(variance + epsilon) * weight + bias`, with a value of each for each channel.
struct BatchNorm {
  ConstVector mean;
  ConstVector variance;
  float epsilon = 1e-5F;
  std::optional<ConstVector> weight = std::nullopt;
  std::optional<ConstVector> bias = std::nullopt;
};

struct ConvolutionOptions {
  std::optional<ConstVector> bias = std::nullopt;
  Precision precision = Precision::Fast;
  Backend backend = Backend();
  /// These three follow in this order, as the result is stored. The error contract is that of the
  /// convolution before them, with a pixel for a row.
  std::optional<BatchNorm> norm = std::nullopt;
  std::optional<ConstImages> residual = std::nullopt;
  std::optional<Activation> activation = std::nullopt;
  /// With fewer output channels, `Fast` computes in bfloat16 or float32. In a UNet or a VAE, such
  /// layers lie near the picture, and in 8 bits their errors add up to several percent of it.
  std::int64_t least_int8_channels = 640;
};

/// The sizes of a convolution's result with so many channels. Throws an Error if the window is not
/// valid, or does not fit into the padded input.
ImageAxes convolved_sizes(const ImageAxes& input, std::int64_t channels, const Window& window);

/// Each output channel has a *filter*: for each input channel of its group, the window's values. A
/// row of the weight is one filter, or several side by side, as where a file's blocks span filters.
///
/// Any strides work, and channels last are quickest. y must not overlap the others. Throws an Error
/// if the sizes do not match.
void convolution(const ConstImages& x, const Weight& weight, const Window& window, const Images& y,
                 const ConvolutionOptions& options = {}, const Executor& executor = Threads());

/// The same for n weights, of which the i-th has filters i, i + n and so on, one in each row.
void convolution(const ConstImages& x, std::span<const Weight> weights, const Window& window,
                 const Images& y, const ConvolutionOptions& options = {},
                 const Executor& executor = Threads());

/// Carries gradients back through a convolution: x has the sizes of its output, and y those of its
/// input. Of the options, it takes the precision and the back end.
void transposed_convolution(const ConstImages& x, const Weight& weight, const Window& window,
                            const Images& y, const ConvolutionOptions& options = {},
                            const Executor& executor = Threads());
void transposed_convolution(const ConstImages& x, std::span<const Weight> weights,
                            const Window& window, const Images& y,
                            const ConvolutionOptions& options = {},
                            const Executor& executor = Threads());

/// One of several convolutions that feed each other, as in a ResNet.
struct ConvolutionLayer {
  std::vector<Weight> weights;  // with one filter in each row
  Window window;
  /// Results count from 1, and 0 is the input of them all.
  std::size_t input = 0;
  std::optional<std::size_t> residual = std::nullopt;
  std::optional<ConstVector> bias = std::nullopt;
  std::optional<BatchNorm> norm = std::nullopt;
  std::optional<Activation> activation = std::nullopt;
};

struct ChainOptions {
  Precision precision = Precision::Fast;
  Backend backend = Backend();
  /// The type of all results but the last. bfloat16 is quickest.
  DType between = DType::Float32;
};

/// Runs the layers in order, on a few images at a time. y gets the last one's result. A classifier
/// bears more error than a picture, so `Fast` uses int8 for any number of channels.
void convolutions(const ConstImages& x, std::span<const ConvolutionLayer> layers, const Images& y,
                  const ChainOptions& options = {}, const Executor& executor = Threads());

}  // namespace packmul
