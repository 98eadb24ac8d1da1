#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <filesystem>
#include <string>

namespace packmul::python {

template <class T>
using Bytes = nanobind::ndarray<T, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;

/// Paths cross as bytes.
inline std::filesystem::path path_of(const nanobind::bytes& path) {
  return std::string(path.c_str(), path.size());
}

void bind_files(nanobind::module_& module);

}  // namespace packmul::python
