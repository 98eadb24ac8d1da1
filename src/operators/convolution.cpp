// A convolution is a product with a row for each output pixel. That row is the pixel's patch, which
// is gathered only as the product prepares it.

#include "packmul/convolution.hpp"

#include <bit>
#include <cmath>

#include "kernels/operators/interface.hpp"
#include "matmul/product.hpp"
#include "operators/images.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/nested.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

/// An input that must be laid out anew goes through in bands of about so many values.
constexpr std::int64_t band_values = 1 << 20;
/// Each band reads all weights, and the pixels beside it.
constexpr std::int64_t least_band_pixels = 1024;

/// The input has its channels last.
class Patches final : public RowSource {
 public:
  Patches(const BackendKernels& kernels, const ConstImages& x, const Window& window,
          const ImageAxes& output)
      : kernels_(kernels), x_(x), window_(window), output_(output), zeros_(x.sizes[channel_axis]) {
    for (std::int64_t tap = 0; tap < volume_of(window.size); ++tap) {
      const auto place = place_of(tap, {1, 1, window.size[0], window.size[1], window.size[2]});
      std::int64_t& offset = offsets_.emplace_back();
      for (int i = 0; i < 3; ++i)
        offset += place[1 + i] * window.dilation[i] * x.strides[first_axis + i];
    }
  }

  void read(std::int64_t row, float* values) const override {
    thread_local Scratch scratch;
    const std::int64_t count = std::ssize(offsets_);
    const void** const taps = scratch.take<const void*>(count);
    const auto address = [data = static_cast<const char*>(x_.data), size = size_of(x_.type)](
                             std::int64_t offset) -> const void* { return data + offset * size; };
    const auto place = place_of(row, output_);
    if (const auto corner = inner_corner(place)) {
      std::ranges::transform(offsets_, taps,
                             [&](auto offset) { return address(*corner + offset); });
    } else {
      const void** next = taps;
      for_each_tap(x_, window_, place,
                   [&](auto offset) { *next++ = offset ? address(*offset) : zeros_.data(); });
    }
    if (count == 1) return kernels_.widen({taps[0], std::ssize(zeros_), x_.type}, values);
    kernels_.operators->gather_patch(taps, x_.type, count, std::ssize(zeros_), values);
  }

 private:
  /// The offset of the window's first pixel, unless the window meets the padding.
  [[nodiscard]] std::optional<std::int64_t> inner_corner(
      const std::array<std::int64_t, 4>& place) const {
    std::int64_t offset = place[0] * x_.strides[batch_axis];
    for (int i = 0; i < 3; ++i) {
      const std::int64_t first = place[1 + i] * window_.stride[i] - window_.padding[i];
      const std::int64_t last = first + (window_.size[i] - 1) * window_.dilation[i];
      if (first < 0 || last >= x_.sizes[first_axis + i]) return std::nullopt;
      offset += first * x_.strides[first_axis + i];
    }
    return offset;
  }

  const BackendKernels& kernels_;
  ConstImages x_;
  Window window_;
  ImageAxes output_;
  std::vector<float> zeros_;
  std::vector<std::int64_t> offsets_;  // of each tap from the first
};

/// Applies the batch norm, the residual and the activation, and stores in any layout.
class Pixels final : public RowSink {
 public:
  Pixels(const Filters& filters, const Images& y, const ConvolutionOptions& options)
      : kernels_(options.backend.kernels()),
        y_(filters.outputs(y)),
        activation_(options.activation),
        scales_(filters.weight.rows() + tile_rows, 1),
        shifts_(scales_.size()) {
    if (options.residual) residual_.emplace(filters.outputs(*options.residual));
    if (options.norm) fold(filters, *options.norm);
  }

  void write(const FinishedRows& finished) const override {
    for (std::int64_t done = 0; done < finished.rows;) {
      const std::int64_t pixel = finished.first_row + done;
      const auto own = [&](const auto& run) {
        return columns_of(run, finished.first_column, finished.columns);
      };
      Matrix y = own(y_.run(pixel, finished.rows - done));
      std::optional<ConstMatrix> residual;
      if (residual_) y.rows = residual.emplace(own(residual_->run(pixel, y.rows))).rows;
      write_run(finished.values + done * task_outputs, finished.first_column, residual, y);
      done += y.rows;
    }
  }

 private:
  void fold(const Filters& filters, const BatchNorm& norm) {
    const std::size_t count = scales_.size();
    std::vector<float> statistics(2 * count);
    kernels_.widen(filters.outputs(norm.mean), statistics.data());
    kernels_.widen(filters.outputs(norm.variance), &statistics[count]);
    if (norm.weight) kernels_.widen(filters.outputs(*norm.weight), scales_.data());
    if (norm.bias) kernels_.widen(filters.outputs(*norm.bias), shifts_.data());
    for (std::size_t i = 0; i < count; ++i) {
      scales_[i] /= std::sqrt(statistics[count + i] + norm.epsilon);
      shifts_[i] -= statistics[i] * scales_[i];
    }
  }

  void write_run(const float* values, std::int64_t channel, std::optional<ConstMatrix> residual,
                 const Matrix& y) const {
    static constexpr std::array<float, task_outputs> zeros{};
    const auto like_y = [&](float* data) {
      return Matrix{data, y.rows, y.columns, DType::Float32, task_outputs};
    };
    const bool rectifies = activation_ == Activation::Relu;
    const bool activates = activation_ && !rectifies;
    const bool is_direct =
        y.column_stride == 1 && y.columns % tile_rows == 0 && !activates &&
        (!residual || (residual->column_stride == 1 && residual->type == y.type));
    alignas(line_bytes) std::array<float, std::size_t{FinishedRows::most_rows} * task_outputs> copy;
    if (residual && !is_direct) {
      if (y.columns % tile_rows != 0) copy.fill(0);
      copy_matrix(kernels_, *residual, like_y(copy.data()));
      residual = as_input(like_y(copy.data()));
    }
    // The kernel writes whole lines, and other outputs may follow those in `values`.
    const Matrix to = is_direct ? y : like_y(copy.data());
    kernels_.operators->finish_pixels({.values = values,
                                       .rows = y.rows,
                                       .channels = round_up(y.columns, tile_rows),
                                       .scales = &scales_[channel],
                                       .shifts = &shifts_[channel],
                                       .rectifies = rectifies,
                                       .type = to.type,
                                       .residual = residual ? residual->data : zeros.data(),
                                       .residual_stride = residual ? residual->row_stride : 0,
                                       .y = to.data,
                                       .y_stride = to.row_stride});
    for (std::int64_t row = 0; activates && row < y.rows; ++row) {
      float* own = &copy[row * task_outputs];
      kernels_.operators->activate(*activation_, own, nullptr, own, y.columns);
    }
    if (!is_direct) copy_matrix(kernels_, as_input(to), y);
  }

  const BackendKernels& kernels_;
  PixelRows<void> y_;
  std::optional<PixelRows<const void>> residual_;
  std::optional<Activation> activation_;
  std::vector<float> scales_;
  std::vector<float> shifts_;
};

/// All of a convolution, or a band of it. The window's padding is that before each axis, and y's
/// sizes imply that after it.
struct Band {
  ConstImages x;
  Window window;
  Images y;
  ConvolutionOptions options;

  [[nodiscard]] bool needs_copy() const { return x.strides[channel_axis] != 1; }

  /// If the copy would be too large. Lines stay whole while they can, which keeps copying quick.
  [[nodiscard]] std::optional<int> axis_to_halve() const {
    const bool is_large = pixels_of(x.sizes) * x.sizes[channel_axis] > band_values;
    if (!needs_copy() || !is_large || pixels_of(y.sizes) < 2 * least_band_pixels)
      return std::nullopt;
    if (y.sizes[batch_axis] > 1) return batch_axis;
    const int outer = y.sizes[first_axis] > y.sizes[first_axis + 1] ? first_axis : first_axis + 1;
    return y.sizes[outer] >= 16 || y.sizes[outer] > y.sizes.back() ? outer : first_axis + 2;
  }

  /// The outputs from `first` on along an axis, with the inputs that they need.
  [[nodiscard]] Band part(int axis, std::int64_t first, std::int64_t count) const {
    Band band = *this;
    band.y = narrowed(y, axis, first, count);
    if (options.residual) band.options.residual = narrowed(*options.residual, axis, first, count);
    if (axis != batch_axis) {
      const int i = axis - first_axis;
      const std::int64_t begin = first * window.stride[i] - window.padding[i];
      const std::int64_t end =
          begin + (count - 1) * window.stride[i] + (window.size[i] - 1) * window.dilation[i] + 1;
      first = std::clamp<std::int64_t>(begin, 0, x.sizes[axis]);
      count = std::clamp<std::int64_t>(end, 0, x.sizes[axis]) - first;
      band.window.padding[i] = first - begin;
    }
    band.x = narrowed(x, axis, first, count);
    return band;
  }
};

/// A thread takes a piece of the pixels from gathering to the check, so that its prepared patches
/// stay in that core's cache. The pieces, and so the results, do not depend on the threads.
void multiply_in_pieces(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                        const LinearOptions& options, RowAccess access, const Executor& executor) {
  // Each piece decodes all weights, which counts for more where they are many.
  const std::int64_t most_rows = x.rows <= 512 || weight.rows() >= 512 ? 512 : 256;
  const auto pieces =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(divide_up(x.rows, most_rows)));
  const auto run = [&](std::int64_t piece, const Executor& team) {
    const std::int64_t first = piece * (x.rows / pieces) + std::min(piece, x.rows % pieces);
    const std::int64_t count = divide_up(x.rows - piece, pieces);
    multiply_forward(rows_of(x, first, count), weight, rows_of(y, first, count), options, team, {},
                     {access.source, access.sink, first, access.allows_int8});
  };
  const std::int64_t cycles = product_cycles(x.rows, weight);
  const std::int64_t threads = executor.threads();
  if (pieces % threads != 0 && pieces < 4 * threads)
    return nested_for(executor, pieces, cycles, run);
  parallel_for(executor, pieces, cycles / pieces, [&](auto piece) { run(piece, Threads(1)); });
}

/// `type` is that of the caller's input, which tells how exact the product must be.
void multiply(const Band& band, DType type, const Filters& filters, const Executor& executor) {
  const auto& [all_x, window, all_y, options] = band;
  const std::int64_t channels = all_x.sizes[channel_axis] / window.groups;
  const std::int64_t rows = pixels_of(all_y.sizes);
  const ConstImages x = narrowed(all_x, channel_axis, filters.group * channels, channels);

  RowAccess access{.allows_int8 = all_y.sizes[channel_axis] >= options.least_int8_channels};
  std::optional<Patches> patches;
  const bool is_in_place = volume_of(window.size) == 1 && window.padding == Axes{0, 0, 0} &&
                           window.stride == Axes{1, 1, 1} && pixels_of(x.sizes) == rows;
  ConstMatrix inputs = is_in_place ? PixelRows(x).run(0, rows) : ConstMatrix();
  if (inputs.rows < rows || inputs.type != type) {
    inputs = {nullptr, rows, filters.weight.columns(), type, 0, 0};
    access.source = &patches.emplace(options.backend.kernels(), x, window, all_y.sizes);
  }
  std::optional<Pixels> pixels;
  Matrix outputs = PixelRows(filters.outputs(all_y)).run(0, rows);
  if (outputs.rows < rows || outputs.column_stride != 1 || options.norm || options.residual ||
      options.activation) {
    outputs = {nullptr, rows, outputs.columns, outputs.type, 0, 0};
    access.sink = &pixels.emplace(filters, all_y, options);
  }
  LinearOptions linear{.precision = options.precision, .backend = options.backend};
  if (options.bias) linear.bias = filters.outputs(*options.bias);
  multiply_in_pieces(inputs, filters.weight, outputs, linear, access, executor);
}

void convolve(Band band, std::span<const Filters> all_filters, const Executor& executor) {
  const ConstImages given = band.x;
  if (band.needs_copy()) {
    const std::int64_t pixels = pixels_of(given.sizes);
    const std::int64_t channels = given.sizes[channel_axis];
    thread_local Scratch scratch;
    auto* copy = scratch.take<float>(pixels * channels);
    read_pixels(band.options.backend.kernels(), given, 0, {copy, pixels, channels}, executor);
    band.x = {copy, given.sizes, DType::Float32, channels_last(given.sizes)};
  }
  for (const Filters& filters : all_filters) multiply(band, given.type, filters, executor);
}

void convolve_in_bands(const Band& whole, std::span<const Filters> filters,
                       const Executor& executor) {
  for (std::vector<Band> left{whole}; !left.empty();) {
    const Band band = left.back();
    left.pop_back();
    if (const std::optional<int> axis = band.axis_to_halve()) {
      const std::int64_t size = band.y.sizes[*axis];
      left.push_back(band.part(*axis, size / 2, size - size / 2));
      left.push_back(band.part(*axis, 0, size / 2));
    } else {
      convolve(band, filters, executor);
    }
  }
}

void check_options(const ConvolutionOptions& options, const ImageAxes& sizes) {
  const auto check = [&](const char* what, const std::optional<ConstVector>& vector) {
    if (vector && vector->size != sizes[channel_axis]) {
      fail("convolution: the ", what, " has ", vector->size, " values, but the output has ",
           sizes[channel_axis], " channels.");
    }
  };
  check("bias", options.bias);
  if (const auto& norm = options.norm) {
    check("norm's mean", norm->mean);
    check("norm's variance", norm->variance);
    check("norm's weight", norm->weight);
    check("norm's bias", norm->bias);
  }
  if (options.residual && options.residual->sizes != sizes)
    fail("convolution: the residual must have the output's sizes.");
}

}  // namespace

void convolution(const ConstImages& x, std::span<const Weight> weights, const Window& window,
                 const Images& y, const ConvolutionOptions& options, const Executor& executor) {
  const auto filters = checked_filters("convolution", x.sizes, weights, window, y.sizes);
  check_options(options, y.sizes);
  if (filters.empty() || y.sizes[batch_axis] == 0) return;
  if (y.strides == channels_first(y.sizes) || y.strides == channels_last(y.sizes))
    prefer_huge_pages(y.data, pixels_of(y.sizes) * y.sizes[channel_axis] * size_of(y.type));
  convolve_in_bands({x, window, y, options}, filters, executor);
}

void convolution(const ConstImages& x, const Weight& weight, const Window& window, const Images& y,
                 const ConvolutionOptions& options, const Executor& executor) {
  convolution(x, side_by_side(weight, y.sizes[channel_axis]), window, y, options, executor);
}

}  // namespace packmul
