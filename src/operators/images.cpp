#include "operators/images.hpp"

#include <string>

#include "kernels/operators/interface.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "weight/additions.hpp"

namespace packmul {
namespace {

template <std::size_t Count>
std::string text_of(const std::array<std::int64_t, Count>& sizes) {
  std::string text;
  for (const std::int64_t size : sizes) add_to_list(text, std::to_string(size));
  return "[" + text + "]";
}

template <std::size_t Count>
double product_of(const std::array<std::int64_t, Count>& sizes) {
  double product = 1;
  for (const std::int64_t size : sizes) product *= static_cast<double>(size);
  return product;
}

void check_axes(const char* what, const Axes& axes, std::int64_t least) {
  if (std::ranges::min(axes) < least || std::ranges::max(axes) > max_dimension)
    fail("convolution: the ", what, " must be from ", least, " to 2^30, not ", text_of(axes), ".");
}

/// Calls `visit(run, row)` for runs that cover `count` pixels from `first` on.
template <class Void, class Visit>
void for_each_run(const BasicImages<Void>& images, std::int64_t first, std::int64_t count,
                  const Executor& executor, Visit visit) {
  constexpr std::int64_t piece = 128;
  const PixelRows pixels(images);
  const std::int64_t cycles = piece * images.sizes[channel_axis] / 2;
  parallel_for(executor, divide_up(count, piece), cycles, [&](std::int64_t index) {
    const std::int64_t end = std::min(count, (index + 1) * piece);
    for (std::int64_t row = index * piece; row < end;) {
      const auto run = pixels.run(first + row, end - row);
      visit(run, row);
      row += run.rows;
    }
  });
}

}  // namespace

void copy_matrix(const BackendKernels& kernels, const ConstMatrix& from, const Matrix& to) {
  if (from.column_stride == 1 || from.row_stride != 1)
    return kernels.operators->copy_matrix(from, to);
  kernels.operators->copy_matrix(transposed(from), transposed(to));
}

void read_pixels(const BackendKernels& kernels, const ConstImages& images, std::int64_t first,
                 const Matrix& to, const Executor& executor) {
  for_each_run(images, first, to.rows, executor, [&](const ConstMatrix& run, std::int64_t row) {
    copy_matrix(kernels, run, rows_of(to, row, run.rows));
  });
}

void write_pixels(const BackendKernels& kernels, const ConstMatrix& from, const Images& images,
                  const Executor& executor) {
  for_each_run(images, 0, from.rows, executor, [&](const Matrix& run, std::int64_t row) {
    copy_matrix(kernels, rows_of(from, row, run.rows), run);
  });
}

ImageAxes convolved_sizes(const ImageAxes& input, std::int64_t channels, const Window& window) {
  check_axes("window's size", window.size, 1);
  check_axes("stride", window.stride, 1);
  check_axes("padding", window.padding, 0);
  check_axes("dilation", window.dilation, 1);
  if (std::ranges::min(input) < 0 || std::ranges::max(input) > max_dimension * max_dimension)
    fail("convolution: images cannot have the sizes ", text_of(input), ".");
  ImageAxes output{input[batch_axis], channels};
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t padded = input[first_axis + axis] + 2 * window.padding[axis];
    const std::int64_t reach = (window.size[axis] - 1) * window.dilation[axis] + 1;
    if (padded < reach) {
      fail("convolution: the window reaches over ", reach, " places, but the input has only ",
           padded, " with its padding.");
    }
    output[first_axis + axis] = (padded - reach) / window.stride[axis] + 1;
  }
  return output;
}

std::vector<Filters> checked_filters(const char* operation, const ImageAxes& input,
                                     std::span<const Weight> weights, const Window& window,
                                     const ImageAxes& output) {
  const std::int64_t step = std::ssize(weights);
  const std::int64_t groups = window.groups;
  const std::int64_t channels = output[channel_axis];
  if (const ImageAxes wanted = convolved_sizes(input, channels, window); output != wanted) {
    fail(operation, ": this window turns images of ", text_of(input), " into ", text_of(wanted),
         ", not ", text_of(output), ".");
  }
  if (groups < 1 || channels < 0 || channels % groups != 0 || input[channel_axis] % groups != 0) {
    fail(operation, ": ", groups, " groups do not divide ", input[channel_axis], " input and ",
         channels, " output channels.");
  }
  if (weights.empty()) fail(operation, ": it needs at least one weight.");
  const std::int64_t inputs = input[channel_axis] / groups;
  const std::int64_t outputs = channels / groups;
  std::vector<Filters> all;
  for (std::int64_t part = 0; part < step; ++part) {
    const Weight& weight = weights[part];
    check_is_matrix(operation, weight);
    const auto rows_before = [&](std::int64_t channel) { return divide_up(channel - part, step); };
    const double length = product_of(window.size) * static_cast<double>(inputs);
    if (weight.rows() != rows_before(channels) || static_cast<double>(weight.columns()) != length ||
        length == 0) {
      fail(operation, ": a ", weight.rows(), " x ", weight.columns(), " weight does not hold ",
           rows_before(channels), " filters for ", inputs, " channels and a window of ",
           text_of(window.size), ".");
    }
    for (std::int64_t group = 0; outputs > 0 && group < groups; ++group) {
      const std::int64_t begin = rows_before(group * outputs);
      const std::int64_t end = rows_before((group + 1) * outputs);
      if (begin < end)
        all.push_back({weight.slice_rows(begin, end), group, part + begin * step, step});
    }
  }
  return all;
}

std::vector<Weight> side_by_side(const Weight& weight, std::int64_t output_channels) {
  const std::int64_t count = output_channels / std::max<std::int64_t>(weight.rows(), 1);
  if (count <= 1 || count * weight.rows() != output_channels || weight.columns() % count != 0)
    return {weight};
  std::vector<Weight> views;
  const std::int64_t length = weight.columns() / count;
  views.reserve(count);
  for (std::int64_t i = 0; i < count; ++i)
    views.push_back(weight.slice_columns(i * length, (i + 1) * length));
  return views;
}

}  // namespace packmul
