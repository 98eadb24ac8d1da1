#pragma once

#include <nanobind/nanobind.h>

namespace packmul::python {

void bind_convolution(nanobind::module_& module);

}  // namespace packmul::python
