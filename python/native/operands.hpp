#pragma once

#include <nanobind/nanobind.h>

namespace packmul::python {

void bind_operands(nanobind::module_& module);

}  // namespace packmul::python
