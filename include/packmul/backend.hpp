#pragma once

#include <string_view>
#include <vector>

namespace packmul {

struct BackendKernels;

/// The kernels for one instruction set. Cheap to copy.
class Backend {
 public:
  /// The one that the variable PACKMUL_BACKEND names at first use, or else the fastest here.
  /// The value `torch` speaks to the Python package, and forces none.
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

struct BackendStatus {
  std::string_view name;
  std::string_view needs;  ///< of the processor and the system, in words
  bool is_usable = false;
};

/// All back ends for this build's architecture, fastest first. If a usable one comes before the
/// default, PACKMUL_BACKEND has forced the default.
std::vector<BackendStatus> backend_statuses();

}  // namespace packmul
