#include "operands.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "fields.hpp"
#include "formats/small_floats.hpp"
#include "host_threads.hpp"
#include "packmul/operand.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

using std::int64_t;
using FactorFields = std::variant<OperandFields, MatrixFields>;

ProductFactor to_factor(const FactorFields& fields, bool transposed) {
  if (const auto* operand = std::get_if<OperandFields>(&fields))
    return {to_operand(*operand), transposed};
  return {to_matrix<ConstMatrix>(std::get<MatrixFields>(fields)), transposed};
}

void quantize(const MatrixFields& values,
              const std::vector<std::tuple<OperandFields, std::uintptr_t>>& wanted, bool rounds_up,
              std::optional<int64_t> seed, int64_t first_row, int threads) {
  std::vector<OperandCopy> copies;
  copies.reserve(wanted.size());
  for (const auto& [operand, least_peaks] : wanted) {
    copies.push_back(
        {to_operand(operand), static_cast<const float*>(to_pointer(least_peaks, true))});
  }
  const OperandOptions options{.scale_rule = rounds_up ? ScaleRule::Ceil : ScaleRule::Floor,
                               .seed = seed,
                               .first_row = first_row};
  quantize_operands(to_matrix<ConstMatrix>(values), copies, options, HostThreads(threads));
}

float amax(const MatrixFields& values, int threads) {
  return finite_peak(to_matrix<ConstMatrix>(values), Backend(), HostThreads(threads));
}

void decode(const OperandFields& operand, const MatrixFields& values, int threads) {
  dequantize(to_operand(operand), to_matrix<Matrix>(values), Backend(), HostThreads(threads));
}

void product(const FactorFields& a, bool transpose_a, const FactorFields& b, bool transpose_b,
             const std::optional<VectorFields>& bias, const MatrixFields& y, int threads) {
  multiply(to_factor(a, transpose_a), to_factor(b, transpose_b), to_matrix<Matrix>(y),
           {.bias = to_vector(bias)}, HostThreads(threads));
}

}  // namespace

void bind_operands(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::enum_<CodeType>(module, "CodeType")
      .value("e4m3", CodeType::E4M3)
      .value("e5m2", CodeType::E5M2)
      .value("e2m3", CodeType::E2M3)
      .value("e3m2", CodeType::E3M2)
      .value("e2m1", CodeType::E2M1)
      .value("int8", CodeType::Int8);
  nb::enum_<BlockScale>(module, "BlockScale")
      .value("e8m0", BlockScale::E8M0)
      .value("e4m3", BlockScale::E4M3)
      .value("float32", BlockScale::Float32);
  module.def("code_facts", [](CodeType type) {
    const CodeFacts& it = code_facts[static_cast<int>(type)];
    return std::tuple(it.bits, it.mantissa_bits, it.least_exponent, it.top_exponent, it.largest);
  });
  module.def("quantize_operands", &quantize, WithoutGil());
  module.def("finite_peak", &amax, WithoutGil());
  module.def("dequantize_operand", &decode, WithoutGil());
  module.def("multiply_operands", &product, WithoutGil());
}

}  // namespace packmul::python
