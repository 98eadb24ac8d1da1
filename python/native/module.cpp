// Binds the C++ core. Tensors arrive as addresses and strides, so nothing here depends on PyTorch.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>

#include "benchmark.hpp"
#include "convolution.hpp"
#include "fields.hpp"
#include "gguf.hpp"
#include "host_threads.hpp"
#include "layouts.hpp"
#include "operands.hpp"
#include "packmul/packmul.hpp"
#include "program.hpp"
#include "watch.hpp"
#include "weight/profile.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

using std::int64_t;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
using Array = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// The fields of a LowRank and of a QuantizedMatrix, in order.
using LowRankFields = std::tuple<MatrixFields, MatrixFields, VectorFields>;
using CodeFields = std::tuple<std::uintptr_t, int64_t, int64_t, float, int, int64_t, int64_t>;

Weight quantize(const MatrixFields& values, Format format,
                const std::optional<MatrixFields>& importance, int threads) {
  std::optional<ConstMatrix> weights;
  if (importance) weights = to_matrix<ConstMatrix>(*importance);
  return Weight::quantize(to_matrix<ConstMatrix>(values), format, weights, HostThreads(threads));
}

void grids(const Weight& weight, const MatrixFields& steps, const MatrixFields& origins,
           int threads) {
  weight.grids(to_matrix<Matrix>(steps), to_matrix<Matrix>(origins), HostThreads(threads));
}

Weight rounded_from(const Weight& weight, const MatrixFields& values, int threads) {
  return weight.rounded_from(to_matrix<ConstMatrix>(values), HostThreads(threads));
}

Weight from_blocks(const Array<const std::uint8_t>& blocks, Format format, int64_t rows,
                   int64_t columns, int threads) {
  return Weight::from_blocks({blocks.data(), blocks.size()}, format, rows, columns,
                             HostThreads(threads));
}

template <class T>
std::span<T> to_span(const std::optional<Array<T>>& values) {
  return values ? std::span(values->data(), values->size()) : std::span<T>();
}

Weight from_codes(const Array<const std::uint8_t>& codes, const MatrixFields& scales,
                  const std::optional<Array<const std::uint8_t>>& zero_points, Format format,
                  int64_t rows, int64_t columns, int threads) {
  if (std::get<1>(scales) != rows) throw Error("from_codes: each row needs its scales.");
  return Weight::from_codes({codes.data(), codes.size()}, to_matrix<ConstMatrix>(scales),
                            to_span(zero_points), format, columns, HostThreads(threads));
}

void write_codes(const Weight& weight, const Array<std::uint8_t>& codes, const MatrixFields& scales,
                 const std::optional<Array<std::uint8_t>>& zero_points, int threads) {
  weight.to_codes({codes.data(), codes.size()}, to_matrix<Matrix>(scales), to_span(zero_points),
                  HostThreads(threads));
}

Weight from_tiles(const Array<const std::uint8_t>& tiles, Format format, int64_t rows,
                  int64_t columns) {
  const auto owner = std::make_shared<Array<const std::uint8_t>>(tiles);
  return Weight::from_tiles({owner, tiles.data()}, tiles.size(), format, rows, columns);
}

void watch_writes(const Weight& weight, const Array<const std::uint64_t>& count) {
  if (count.size() != 1) throw Error("watch_writes: the count must be one number.");
  weight.profiles().watch({std::make_shared<Array<const std::uint64_t>>(count), count.data()});
}

/// Writable only because PyTorch has no read-only tensors.
nb::ndarray<nb::numpy, std::uint8_t> tiles(const Weight& weight) {
  return {const_cast<std::uint8_t*>(weight.tiles().data()), {weight.tiles().size()}};
}

Weight slice(const Weight& weight, int64_t first_row, int64_t rows, int64_t first_column,
             int64_t columns) {
  return weight.slice_rows(first_row, first_row + rows)
      .slice_columns(first_column, first_column + columns);
}

void to_blocks(const Weight& weight, const Array<std::uint8_t>& blocks, int threads) {
  weight.to_blocks({blocks.data(), blocks.size()}, HostThreads(threads));
}

void dequantize(const Weight& weight, const MatrixFields& values, int threads) {
  weight.dequantize(to_matrix<Matrix>(values), HostThreads(threads));
}

void dequantize_rows(const Weight& weight, const Array<const int64_t>& indices,
                     const MatrixFields& values, int threads) {
  weight.dequantize_rows({indices.data(), indices.size()}, to_matrix<Matrix>(values),
                         HostThreads(threads));
}

/// `owner` holds the tensors.
Weight with_additions(const Weight& weight, const std::optional<VectorFields>& input_scale,
                      const std::optional<Array<const int64_t>>& input_order,
                      const std::optional<LowRankFields>& adapters,
                      const std::optional<MatrixFields>& delta, nb::object owner) {
  const auto release = [](PyObject* object) {
    const nb::gil_scoped_acquire lock;
    Py_DECREF(object);
  };
  Additions additions{.input_scale = to_vector(input_scale),
                      .input_order = to_span(input_order),
                      .owner = {owner.release().ptr(), release}};
  if (adapters) {
    const auto& [down, up, gains] = *adapters;
    additions.adapters = {to_matrix<ConstMatrix>(down), to_matrix<ConstMatrix>(up),
                          to_vector(gains)};
  }
  if (delta) additions.delta = to_matrix<ConstMatrix>(*delta);
  return weight.with(additions);
}

template <auto Product>
void multiply(const Weight& weight, const MatrixFields& x, const std::optional<VectorFields>& bias,
              const MatrixFields& y, Precision precision, int threads) {
  Product(to_matrix<ConstMatrix>(x), weight, to_matrix<Matrix>(y),
          {.bias = to_vector(bias), .precision = precision}, HostThreads(threads));
}

void multiply_groups(const Weight& stack, const MatrixFields& x,
                     const Array<const int64_t>& experts, const MatrixFields& y, bool transposed,
                     Precision precision, int threads) {
  grouped_linear(to_matrix<ConstMatrix>(x), stack, {experts.data(), experts.size()},
                 to_matrix<Matrix>(y), {.precision = precision, .transposed = transposed},
                 HostThreads(threads));
}

Weight sparsified(const MatrixFields& values, int64_t block_rows, int64_t block_columns,
                  double sparsity, const std::optional<VectorFields>& importance, bool one_scale,
                  const std::optional<VectorFields>& scales, int threads) {
  return sparsify(
      to_matrix<ConstMatrix>(values),
      {block_rows, block_columns, sparsity, to_vector(importance), one_scale, to_vector(scales)},
      HostThreads(threads));
}

Weight converted(const Weight& weight, Format format, int threads) {
  return weight.converted(format, HostThreads(threads));
}

template <class Byte>
QuantizedMatrix<Byte> to_codes(const CodeFields& fields) {
  const auto [address, rows, columns, scale, zero_point, row_stride, column_stride] = fields;
  auto* data = static_cast<Byte*>(to_pointer(address, rows == 0 || columns == 0));
  return {data, rows, columns, scale, zero_point, row_stride, column_stride};
}

template <class Fields, auto ToOutput>
void multiply_codes(const Weight& weight, const CodeFields& x,
                    const std::optional<VectorFields>& bias, const Fields& y, bool relu,
                    int threads) {
  uint8_linear(to_codes<const std::uint8_t>(x), weight, ToOutput(y),
               {.bias = to_vector(bias), .relu = relu}, HostThreads(threads));
}

std::vector<std::string_view> backend_names() {
  std::vector<std::string_view> names;
  for (const Backend& backend : backends()) names.push_back(backend.name());
  return names;
}

auto backend_needs() {
  std::vector<std::tuple<std::string_view, std::string_view, bool>> needs;
  for (const BackendStatus& it : backend_statuses())
    needs.emplace_back(it.name, it.needs, it.is_usable);
  return needs;
}

const char* scaling_name(Format format) {
  constexpr std::array names{"group", "row", "tensor", "block"};
  return format.is_grouped() ? names.at(static_cast<int>(format.groups().scaling)) : "";
}

const char* scale_type_name(Format format) {
  constexpr std::array names{"f16", "bf16", "f32", "e8m0"};
  return format.is_grouped() ? names.at(static_cast<int>(format.groups().scale_type)) : "";
}

void bind_formats(nb::module_& module) {
  nb::class_<Format>(module, "Format", "A way to store weights, such as q4_k.")
      .def(nb::init<std::string_view>())
      .def_prop_ro("name", &Format::name)
      .def_prop_ro("base_name", &Format::base_name)
      .def_prop_ro("is_grouped", &Format::is_grouped)
      .def_prop_ro("scaling", &scaling_name)
      .def_prop_ro("scale_type", &scale_type_name)
      .def_prop_ro("has_zero_points", [](Format it) { return it.groups().has_zero_points; })
      .def_prop_ro("code_bits", &Format::code_bits)
      .def_prop_ro("block_values", &Format::block_values)
      .def_prop_ro("block_bytes", &Format::block_bytes)
      .def_prop_ro("bits", &Format::bits)
      .def_prop_ro("group_values", &Format::group_values)
      .def_prop_ro("levels", &Format::levels)
      .def_prop_ro("has_row_scales", &Format::has_row_scales)
      .def_prop_ro("is_sparse", &Format::is_sparse)
      .def("row_bytes", &Format::row_bytes)
      .def("__eq__", &Format::operator==, nb::is_operator())
      .def("__hash__", &Format::index)
      .def("__repr__", [](Format format) { return nb::str("Format({!r})").format(format.name()); });
  module.def("formats", &formats);
}

void bind_weight(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::Float32)
      .value("bfloat16", DType::BFloat16)
      .value("float16", DType::Float16);
  nb::enum_<Precision>(module, "Precision")
      .value("fast", Precision::Fast)
      .value("exact", Precision::Exact);
  nb::class_<Weight> weight(module, "Weight");
  weight.def_static("quantize", &quantize, WithoutGil())
      .def_static("from_blocks", &from_blocks, WithoutGil())
      .def_static("from_codes", &from_codes, WithoutGil())
      .def("to_codes", &write_codes, WithoutGil())
      .def_static("from_tiles", &from_tiles)
      .def("watch_writes", &watch_writes)
      .def_static("sparsify", &sparsified, WithoutGil())
      .def("grids", &grids, WithoutGil())
      .def("rounded_from", &rounded_from, WithoutGil())
      .def("converted", &converted, WithoutGil())
      .def("codes_to_codes", &multiply_codes<CodeFields, to_codes<std::uint8_t>>, WithoutGil())
      .def("codes_to_floats", &multiply_codes<MatrixFields, to_matrix<Matrix>>, WithoutGil())
      .def_prop_ro("format", &Weight::format)
      .def_prop_ro("rows", &Weight::rows)
      .def_prop_ro("columns", &Weight::columns)
      .def("tiles", &tiles, nb::rv_policy::reference_internal)
      .def("slice", &slice)
      .def("with_additions", &with_additions)
      .def("stacked", nb::overload_cast<int64_t, int64_t, int64_t>(&Weight::stacked, nb::const_))
      .def("scaled", &Weight::scaled)
      .def_prop_ro("scale", &Weight::scale)
      .def("blocks_size", &Weight::blocks_size)
      .def("to_blocks", &to_blocks, WithoutGil())
      .def("dequantize", &dequantize, WithoutGil())
      .def("dequantize_rows", &dequantize_rows, WithoutGil())
      .def("linear", &multiply<linear>, WithoutGil())
      .def("transposed_linear", &multiply<transposed_linear>, WithoutGil())
      .def("grouped_linear", &multiply_groups, WithoutGil());
  module.attr("tile_layout_version") = tile_layout_version;
}

void bind_runtime(nb::module_& module) {
  module.def("backend", [] { return Backend().name(); });
  module.def("backends", &backend_names);
  module.def("backend_statuses", &backend_needs);
  module.def("borrow_threads", &HostThreads::borrow_from);
  module.def("dismiss_threads", &HostThreads::dismiss_team);
}

}  // namespace
}  // namespace packmul::python

NB_MODULE(_native, module) {
  // PyTorch keeps some tensors past the interpreter's end, and their weights with them.
  nb::set_leak_warnings(false);
  module.attr("version") = PACKMUL_VERSION;

  nb::exception<packmul::Error> error(module, "Error", PyExc_ValueError);
  error.attr("__module__") = "packmul";
  error.attr("__doc__") = "Bad input. The message names the operation and the cause.";

  packmul::python::bind_formats(module);
  packmul::python::bind_weight(module);
  packmul::python::bind_runtime(module);
  packmul::python::bind_benchmark(module);
  packmul::python::bind_gguf(module);
  packmul::python::bind_operands(module);
  packmul::python::bind_layouts(module);
  packmul::python::bind_program(module);
  packmul::python::bind_watch(module);
  packmul::python::bind_convolution(module);
}
