#pragma once

#include <string_view>
#include <vector>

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

}  // namespace packmul
