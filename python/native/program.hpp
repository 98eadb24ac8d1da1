#pragma once

#include <nanobind/nanobind.h>

namespace packmul::python {

void bind_program(nanobind::module_& module);

}  // namespace packmul::python
