// The transposed product gives a patch for each pixel, and the patches are added up where they lie.

#include "matmul/product.hpp"
#include "operators/images.hpp"
#include "packmul/convolution.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

/// Patches exist only in slabs of about so many values.
constexpr std::int64_t slab_values = 1 << 20;
constexpr std::int64_t least_slab_rows = 128;

/// `sums` are float32 with their channels last. Threads share out the channels, since patches
/// overlap.
void add_patches(const Matrix& patches, std::int64_t first_pixel, const ImageAxes& sizes,
                 const Window& window, const Images& sums, const Executor& executor) {
  const std::int64_t taps = volume_of(window.size);
  const std::int64_t channels = sums.sizes[channel_axis];
  const std::int64_t width = round_up(divide_up(channels, executor.threads()), tile_rows);
  parallel_for(executor, divide_up(channels, width), patches.rows * width * taps, [&](auto part) {
    const std::int64_t first = part * width;
    const std::int64_t count = std::min(width, channels - first);
    for (std::int64_t row = 0; row < patches.rows; ++row) {
      const auto* tap = static_cast<const float*>(address_of(patches, row, first * taps));
      for_each_tap(sums, window, place_of(first_pixel + row, sizes), [&](auto offset) {
        if (offset) {
          float* pixel = static_cast<float*>(sums.data) + *offset + first;
          for (std::int64_t i = 0; i < count; ++i) pixel[i] += tap[i * taps];
        }
        ++tap;
      });
    }
  });
}

}  // namespace

void transposed_convolution(const ConstImages& x, std::span<const Weight> weights,
                            const Window& window, const Images& y,
                            const ConvolutionOptions& options, const Executor& executor) {
  constexpr const char* name = "transposed_convolution";
  const auto all_filters = checked_filters(name, y.sizes, weights, window, x.sizes);
  if (options.bias || options.norm || options.residual || options.activation)
    fail(name, ": it takes no bias, norm, residual or activation.");
  const BackendKernels& kernels = options.backend.kernels();
  const std::int64_t pixels = pixels_of(x.sizes);
  const std::int64_t length = weights[0].columns();
  const std::int64_t slab = std::min(pixels, std::max(least_slab_rows, slab_values / length));
  // The check of a product cannot see what a sum of patches cancels, nor what their padding drops.
  const bool only_moves =
      volume_of(window.size) == 1 && weights.size() == 1 && window.padding == Axes{0, 0, 0};
  LinearOptions linear{.precision = only_moves ? options.precision : Precision::Exact,
                       .backend = options.backend};
  // Then `Fast` rounds only the weights, and those as a dense convolution in that type does.
  if (x.type == DType::BFloat16 && y.type == x.type && weights[0].additions() == nullptr)
    linear.precision = Precision::Fast;

  const std::int64_t channels = y.sizes[channel_axis];
  const std::int64_t of_group = channels / window.groups;
  std::vector<float> totals(pixels_of(y.sizes) * channels);
  const Images sums{totals.data(), y.sizes, DType::Float32, channels_last(y.sizes)};
  std::vector<float> room(slab * (length + weights[0].rows()));
  for (const Filters& filters : all_filters) {
    for (std::int64_t first = 0; !totals.empty() && first < pixels; first += slab) {
      const Matrix patches{room.data(), std::min(slab, pixels - first), length};
      const Matrix rows{&room[slab * length], patches.rows, filters.weight.rows()};
      read_pixels(kernels, filters.outputs(x), first, rows, executor);
      multiply_transposed(as_input(rows), filters.weight, patches, linear, executor);
      add_patches(patches, first, x.sizes, window,
                  narrowed(sums, channel_axis, filters.group * of_group, of_group), executor);
    }
  }
  write_pixels(kernels, {totals.data(), pixels_of(y.sizes), channels}, y, executor);
}

void transposed_convolution(const ConstImages& x, const Weight& weight, const Window& window,
                            const Images& y, const ConvolutionOptions& options,
                            const Executor& executor) {
  transposed_convolution(x, side_by_side(weight, x.sizes[channel_axis]), window, y, options,
                         executor);
}

}  // namespace packmul
