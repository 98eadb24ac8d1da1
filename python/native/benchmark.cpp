// For benchmarks: the machine's limits, and loops that keep Python out of a short call's time.

#include "benchmark.hpp"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "fields.hpp"
#include "host_threads.hpp"
#include "packmul/packmul.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

nb::dict limits(int threads) {
  Limits measured;
  {
    const nb::gil_scoped_release release;
    measured = measure_limits(HostThreads(threads));
  }
  nb::dict result;
  result["read_gb_s"] = measured.read_gb_s;
  result["int8_gop_s"] = measured.int8_gop_s;
  result["bf16_gop_s"] = measured.bf16_gop_s;
  result["f32_gop_s"] = measured.f32_gop_s;
  return result;
}

double spin_on(bool in_bfloats, int threads) {
  return spin(in_bfloats ? Peak::BFloat16 : Peak::Int8, HostThreads(threads));
}

/// Returns the checksum of the last.
std::uint32_t read_each(const std::vector<Weight>& weights, int pattern, int threads) {
  std::uint32_t checksum = 0;
  for (const Weight& weight : weights)
    checksum = read_memory(weight.tiles(), pattern, HostThreads(threads));
  return checksum;
}

void multiply_by_each(const std::vector<Weight>& weights, const MatrixFields& x,
                      const MatrixFields& y, int threads) {
  for (const Weight& weight : weights)
    linear(to_matrix<ConstMatrix>(x), weight, to_matrix<Matrix>(y), {}, HostThreads(threads));
}

}  // namespace

void bind_benchmark(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("measure_limits", &limits, nb::arg("threads"));
  module.def("spin", &spin_on, without_gil);
  module.def("read_each", &read_each, without_gil);
  module.def("multiply_by_each", &multiply_by_each, without_gil);
  module.attr("read_patterns") = read_patterns;
}

}  // namespace packmul::python
