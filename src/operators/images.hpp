#pragma once

// How a convolution and its transpose see their images and their weights as matrices.

#include <algorithm>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "kernels/interface.hpp"
#include "packmul/convolution.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul {

inline constexpr int batch_axis = 0;
inline constexpr int channel_axis = 1;
inline constexpr int first_axis = 2;  // of space

constexpr std::int64_t volume_of(const Axes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

constexpr std::int64_t pixels_of(const ImageAxes& sizes) {
  return sizes[0] * volume_of({sizes[2], sizes[3], sizes[4]});
}

/// `count` places along an axis, `step` apart.
template <class Void>
BasicImages<Void> narrowed(BasicImages<Void> images, int axis, std::int64_t first,
                           std::int64_t count, std::int64_t step = 1) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  if (count > 0) {
    images.data =
        static_cast<Byte*>(images.data) + first * images.strides[axis] * size_of(images.type);
  }
  images.sizes[axis] = count;
  images.strides[axis] *= step;
  return images;
}

/// The image of a pixel, its depth, its row and its column.
inline std::array<std::int64_t, 4> place_of(std::int64_t pixel, const ImageAxes& sizes) {
  const std::int64_t line = pixel / sizes[4];
  if (line < sizes[3]) return {0, 0, line, pixel % sizes[4]};
  const std::int64_t plane = line / sizes[3];
  return {plane / sizes[2], plane % sizes[2], line % sizes[3], pixel % sizes[4]};
}

/// Images as a row of channels for each pixel. Runs of evenly spaced pixels are matrices.
template <class Void>
class PixelRows {
 public:
  using Run = std::conditional_t<std::is_const_v<Void>, ConstMatrix, Matrix>;

  explicit PixelRows(const BasicImages<Void>& images) : images_(images) {
    for (const int axis : {4, 3, 2, batch_axis}) {
      if (length_ == 1) stride_ = images.strides[axis];
      if (images.sizes[axis] > 1 && images.strides[axis] != length_ * stride_) break;
      length_ *= images.sizes[axis];
    }
  }

  /// From this pixel to the end of its run, or `most` rows if those are fewer.
  [[nodiscard]] Run run(std::int64_t pixel, std::int64_t most) const {
    const auto& [data, sizes, type, strides] = images_;
    Run rows{data, length_, sizes[channel_axis], type, stride_, strides[channel_axis]};
    if (pixel < length_) return rows_of(rows, pixel, std::min(most, length_ - pixel));
    const auto [image, depth, row, column] = place_of(pixel, sizes);
    rows.row_stride = 1;
    rows = rows_of(rows,
                   image * strides[0] + depth * strides[2] + row * strides[3] + column * strides[4],
                   std::min(most, length_ - pixel % length_));
    rows.row_stride = stride_;
    return rows;
  }

 private:
  BasicImages<Void> images_;
  std::int64_t length_ = 1;
  std::int64_t stride_ = 0;
};

/// Calls `visit(offset)` for each place of the window over an output pixel, in a filter's order. It
/// gets the offset of the input's pixel there, or nothing in the padding.
template <class Void, class Visit>
void for_each_tap(const BasicImages<Void>& input, const Window& window,
                  const std::array<std::int64_t, 4>& place, Visit visit) {
  const auto along = [&](int axis, std::optional<std::int64_t> outer, const auto& inner) {
    const std::int64_t size = input.sizes[first_axis + axis];
    const std::int64_t stride = input.strides[first_axis + axis];
    const std::int64_t step = window.dilation[axis];
    std::int64_t at = place[1 + axis] * window.stride[axis] - window.padding[axis];
    for (std::int64_t left = window.size[axis]; left > 0; --left, at += step)
      inner(outer && at >= 0 && at < size ? std::optional(*outer + at * stride) : std::nullopt);
  };
  along(0, place[0] * input.strides[batch_axis],
        [&](auto plane) { along(1, plane, [&](auto line) { along(2, line, visit); }); });
}

/// Between matrices of one size, of which one is float32.
void copy_matrix(const BackendKernels& kernels, const ConstMatrix& from, const Matrix& to);

/// Between the pixels from `first` on and a matrix of float32.
void read_pixels(const BackendKernels& kernels, const ConstImages& images, std::int64_t first,
                 const Matrix& to, const Executor& executor);
void write_pixels(const BackendKernels& kernels, const ConstMatrix& from, const Images& images,
                  const Executor& executor);

/// The filters that make one product: of one group, and from one of the interleaved weights.
struct Filters {
  Weight weight;
  std::int64_t group;
  /// Their output channels are `step` apart.
  std::int64_t first;
  std::int64_t step;

  template <class Void>
  [[nodiscard]] BasicImages<Void> outputs(const BasicImages<Void>& images) const {
    return narrowed(images, channel_axis, first, weight.rows(), step);
  }
  [[nodiscard]] ConstVector outputs(const ConstVector& vector) const {
    ConstVector own = part_of(vector, first, weight.rows());
    own.stride *= step;
    return own;
  }
};

/// Throws an Error unless the weights make a convolution from `input` to `output`.
std::vector<Filters> checked_filters(const char* operation, const ImageAxes& input,
                                     std::span<const Weight> weights, const Window& window,
                                     const ImageAxes& output);

/// The views of a weight that has several filters in a row, or else the weight.
std::vector<Weight> side_by_side(const Weight& weight, std::int64_t output_channels);

}  // namespace packmul
