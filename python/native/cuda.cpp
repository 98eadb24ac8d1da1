// Binds the CUDA kernels. It is a module of its own, loaded when a weight first reaches a GPU.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include "cuda/kernels.hpp"
#include "cuda/operands.hpp"
#include "fields.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

using std::int64_t;
using std::uintptr_t;

/// Python's DeviceWeight, whose tiles come apart as an address and a size.
using WeightFields =
    std::tuple<nb::handle, Format, int64_t, int64_t, float, int64_t, int64_t, int64_t, int64_t>;

cuda::DeviceWeight to_weight(uintptr_t tiles, std::size_t size, const WeightFields& fields) {
  const auto* bytes = static_cast<const std::uint8_t*>(to_pointer(tiles, false));
  return std::apply(
      [&](nb::handle /*tensor*/, auto... rest) {
        return cuda::DeviceWeight{bytes, size, rest...};
      },
      fields);
}

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void decode(uintptr_t tiles, std::size_t size, const WeightFields& weight, uintptr_t indices,
            uintptr_t divisors, const MatrixFields& values, int device, uintptr_t stream) {
  cuda::decode(to_weight(tiles, size, weight), pointer<int64_t>(indices), pointer<float>(divisors),
               to_matrix<Matrix>(values), {device, pointer<void>(stream)});
}

std::optional<std::size_t> scratch_bytes(uintptr_t tiles, std::size_t size,
                                         const WeightFields& weight, int64_t rows, DType type,
                                         Precision precision, int device) {
  return cuda::scratch_bytes(to_weight(tiles, size, weight), rows, type, precision, device);
}

void linear(uintptr_t tiles, std::size_t size, const WeightFields& weight, const MatrixFields& x,
            const std::optional<VectorFields>& bias, uintptr_t divisors, const MatrixFields& y,
            Precision precision, uintptr_t scratch, int device, uintptr_t stream) {
  cuda::linear(to_weight(tiles, size, weight),
               {to_matrix<ConstMatrix>(x), to_matrix<Matrix>(y), to_vector(bias),
                pointer<float>(divisors), precision, pointer<void>(scratch)},
               {device, pointer<void>(stream)});
}

void raise_amaxes(const MatrixFields& values, int64_t block_rows, int64_t block_columns,
                  bool only_finite, uintptr_t amaxes, int device, uintptr_t stream) {
  cuda::raise_amaxes(to_matrix<ConstMatrix>(values), block_rows, block_columns, only_finite,
                     pointer<float>(amaxes), {device, pointer<void>(stream)});
}

void quantize_operand(const MatrixFields& values, const OperandFields& operand,
                      uintptr_t tensor_scale, uintptr_t least_peaks, bool rounds_up,
                      std::optional<int64_t> seed, uintptr_t seed_on_device, int64_t first_row,
                      int device, uintptr_t stream) {
  cuda::quantize_operand(
      to_matrix<ConstMatrix>(values), {to_operand(operand), pointer<float>(least_peaks)},
      {rounds_up ? ScaleRule::Ceil : ScaleRule::Floor, seed, pointer<std::uint64_t>(seed_on_device),
       first_row, pointer<float>(tensor_scale)},
      {device, pointer<void>(stream)});
}

void dequantize_operand(const OperandFields& operand, uintptr_t tensor_scale,
                        const MatrixFields& values, int device, uintptr_t stream) {
  cuda::dequantize(to_operand(operand), pointer<float>(tensor_scale), to_matrix<Matrix>(values),
                   {device, pointer<void>(stream)});
}

}  // namespace
}  // namespace packmul::python

// The second step lets the build's name for the module expand.
#define PACKMUL_MODULE(name, variable) NB_MODULE(name, variable)

PACKMUL_MODULE(PACKMUL_MODULE_NAME, module) {
  // The other module has the classes of arguments, and translates Error.
  nb::module_::import_("packmul._native");
  // A launch can block while the device's queue is full.
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("architecture", &packmul::cuda::architecture);
  module.def("decode", &packmul::python::decode, without_gil);
  module.def("scratch_bytes", &packmul::python::scratch_bytes);
  module.def("linear", &packmul::python::linear, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             without_gil);
  module.def("raise_amaxes", &packmul::python::raise_amaxes, without_gil);
  module.def("quantize_operand", &packmul::python::quantize_operand, without_gil);
  module.def("dequantize_operand", &packmul::python::dequantize_operand, without_gil);
}
