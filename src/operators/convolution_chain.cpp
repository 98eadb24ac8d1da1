// Convolutions that feed each other, in one parallel region and in buffers that are used again.

#include <algorithm>

#include "operators/images.hpp"
#include "packmul/convolution.hpp"
#include "runtime/message.hpp"
#include "runtime/nested.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

/// A piece has as many images as have so many pixels, so that its results stay in the cache.
constexpr std::int64_t piece_pixels = 4096;

/// The sizes of the input, and then of each layer's result.
std::vector<ImageAxes> all_sizes(const ImageAxes& input, std::span<const ConvolutionLayer> layers) {
  if (layers.empty()) fail("convolutions: it needs at least one layer.");
  std::vector<ImageAxes> sizes{input};
  for (const ConvolutionLayer& layer : layers) {
    if (std::max(layer.input, layer.residual.value_or(0)) >= sizes.size())
      fail("convolutions: layer ", sizes.size(), " reads a result that comes no earlier.");
    std::int64_t channels = 0;
    for (const Weight& weight : layer.weights) channels += weight.rows();
    sizes.push_back(convolved_sizes(sizes[layer.input], channels, layer.window));
  }
  return sizes;
}

/// The buffer of each result but the last. One is free again once nothing reads it.
std::vector<std::size_t> assign_buffers(std::span<const ConvolutionLayer> layers) {
  std::vector<std::size_t> last_reader(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i)
    last_reader[layers[i].input] = last_reader[layers[i].residual.value_or(0)] = i;
  std::vector<std::size_t> buffers(layers.size());
  std::vector<std::size_t> busy_until;
  for (std::size_t i = 0; i + 1 < layers.size(); ++i) {
    const auto free = std::ranges::find_if(busy_until, [&](std::size_t it) { return it < i; });
    buffers[i] = free - busy_until.begin();
    busy_until.resize(std::max(busy_until.size(), buffers[i] + 1));
    busy_until[buffers[i]] = last_reader[i + 1];
  }
  return buffers;
}

void run_piece(const ConstImages& x, std::span<const ConvolutionLayer> layers, const Images& y,
               const ChainOptions& options, const Executor& executor) {
  const std::vector<ImageAxes> sizes = all_sizes(x.sizes, layers);
  const std::vector<std::size_t> buffers = assign_buffers(layers);
  std::int64_t most = 0;
  for (std::size_t i = 1; i < layers.size(); ++i)
    most = std::max(most, pixels_of(sizes[i]) * sizes[i][channel_axis]);
  const std::int64_t bytes = round_up(most * size_of(options.between), line_bytes);
  thread_local Scratch scratch;
  auto* memory = scratch.take<std::uint8_t>(bytes * (std::ranges::max(buffers) + 1));

  std::vector<ConstImages> results{x};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const ConvolutionLayer& layer = layers[i];
    const Images result = i + 1 == layers.size()
                              ? y
                              : Images{memory + buffers[i] * bytes, sizes[i + 1], options.between,
                                       channels_last(sizes[i + 1])};
    convolution(
        results[layer.input], layer.weights, layer.window, result,
        {.bias = layer.bias,
         .precision = options.precision,
         .backend = options.backend,
         .norm = layer.norm,
         .residual = layer.residual ? std::optional(results[*layer.residual]) : std::nullopt,
         .activation = layer.activation,
         .least_int8_channels = 0},
        executor);
    results.push_back({result.data, result.sizes, result.type, result.strides});
  }
}

}  // namespace

void convolutions(const ConstImages& x, std::span<const ConvolutionLayer> layers, const Images& y,
                  const ChainOptions& options, const Executor& executor) {
  if (all_sizes(x.sizes, layers).back() != y.sizes)
    fail("convolutions: the output must have the sizes of the last layer's result.");
  const std::int64_t batch = x.sizes[batch_axis];
  const std::int64_t count = std::max<std::int64_t>(
      1, piece_pixels * batch / std::max<std::int64_t>(1, pixels_of(x.sizes)));
  const auto run = [&](std::int64_t piece, const Executor& team) {
    const std::int64_t first = piece * count;
    const std::int64_t images = std::min(count, batch - first);
    run_piece(narrowed(x, batch_axis, first, images), layers,
              narrowed(y, batch_axis, first, images), options, team);
  };
  if (batch > count) return nested_for(executor, divide_up(batch, count), any_run, run);
  in_one_region(
      executor, [&](const Executor& team) { run(0, team); }, nullptr);
}

}  // namespace packmul
