// Binds convolutions.

#include "convolution.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "fields.hpp"
#include "host_threads.hpp"
#include "packmul/convolution.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

using Sizes = std::vector<std::int64_t>;
/// The address, sizes, type and strides of a tensor with one to three axes of space.
using ImageFields = std::tuple<std::uintptr_t, Sizes, DType, Sizes>;
using WindowFields = std::tuple<Sizes, Sizes, Sizes, Sizes, std::int64_t>;
using NormFields = std::tuple<VectorFields, VectorFields, float, VectorFields, VectorFields>;

/// The axes of space that `given` lacks, after its first `kept` numbers, get the value `absent`.
template <std::size_t Count>
std::array<std::int64_t, Count> in_three_axes(const Sizes& given, std::int64_t absent) {
  constexpr std::size_t kept = Count - 3;
  if (given.size() <= kept || given.size() > Count)
    throw Error("convolution: it takes one to three axes of space.");
  std::array<std::int64_t, Count> axes{};
  axes.fill(absent);
  std::copy_n(given.begin(), kept, axes.begin());
  std::copy_backward(given.begin() + kept, given.end(), axes.end());
  return axes;
}

template <class AnyImages>
AnyImages to_images(const ImageFields& fields) {
  const auto& [address, sizes, type, strides] = fields;
  return {to_pointer(address, std::ranges::count(sizes, 0) > 0), in_three_axes<5>(sizes, 1), type,
          in_three_axes<5>(strides, 0)};
}

Window to_window(const WindowFields& fields) {
  const auto& [size, stride, padding, dilation, groups] = fields;
  return {in_three_axes<3>(size, 1), in_three_axes<3>(stride, 1), in_three_axes<3>(padding, 0),
          in_three_axes<3>(dilation, 1), groups};
}

void convolve(const ImageFields& x, const std::vector<Weight>& weights, const WindowFields& window,
              const ImageFields& y, const std::optional<VectorFields>& bias, Precision precision,
              int threads) {
  convolution(to_images<ConstImages>(x), weights, to_window(window), to_images<Images>(y),
              {.bias = to_vector(bias), .precision = precision}, HostThreads(threads));
}

void convolve_back(const ImageFields& x, const std::vector<Weight>& weights,
                   const WindowFields& window, const ImageFields& y, Precision precision,
                   int threads) {
  transposed_convolution(to_images<ConstImages>(x), weights, to_window(window),
                         to_images<Images>(y), {.precision = precision}, HostThreads(threads));
}

struct Chain {
  std::vector<ConvolutionLayer> layers;

  /// Returns the number of its result.
  std::size_t add(const std::vector<Weight>& weights, const WindowFields& window, std::size_t input,
                  std::optional<std::size_t> residual, const std::optional<VectorFields>& bias,
                  const NormFields& norm, std::optional<Activation> activation) {
    const auto& [mean, variance, epsilon, weight, shift] = norm;
    layers.push_back({weights, to_window(window), input, residual, to_vector(bias),
                      BatchNorm{to_vector(mean), to_vector(variance), epsilon, to_vector(weight),
                                to_vector(shift)},
                      activation});
    return layers.size();
  }

  void run(const ImageFields& x, const ImageFields& y, DType between, Precision precision,
           int threads) const {
    convolutions(to_images<ConstImages>(x), layers, to_images<Images>(y),
                 {.precision = precision, .between = between}, HostThreads(threads));
  }
};

}  // namespace

void bind_convolution(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  module.def("convolution", &convolve, WithoutGil());
  module.def("transposed_convolution", &convolve_back, WithoutGil());
  nb::class_<Chain>(module, "ConvolutionChain")
      .def(nb::init<>())
      .def("add", &Chain::add)
      .def("run", &Chain::run, WithoutGil());
}

}  // namespace packmul::python
