#pragma once

#include <string_view>
#include <vector>

#include "packmul/executor.hpp"

namespace packmul {

struct BackendKernels;

/// The kernels for one instruction set. Cheap to copy.
class Backend {
 public:
  /// The one that the variable PACKMUL_BACKEND names at first use, or else the fastest here.
  Backend();
  /// Throws an Error if the name is unknown or this processor lacks its instructions.
  explicit Backend(std::string_view name);

  [[nodiscard]] std::string_view name() const noexcept { return name_; }
  [[nodiscard]] const BackendKernels& kernels() const noexcept { return *kernels_; }

 private:
  std::string_view name_;
  const BackendKernels* kernels_ = nullptr;
};

/// Those that this processor can run, fastest first.
std::vector<Backend> backends();

/// What the machine can do at best. A rate is 0 where the back end has no such instruction.
struct Limits {
  double read_gb_s = 0;
  double int8_gop_s = 0;
  double bf16_gop_s = 0;
  double f32_gop_s = 0;
};

/// Takes about a second and 1 GiB of memory.
Limits measure_limits(const Executor& executor = Threads(), Backend backend = Backend());

}  // namespace packmul
