#include "packmul/backend.hpp"

#include <cstdlib>
#include <string>

#include "kernels/interface.hpp"
#include "runtime/message.hpp"
#include "runtime/processor.hpp"

namespace packmul {
namespace {

struct Choice {
  std::string_view name;
  const BackendKernels* kernels = nullptr;  // null if this processor cannot run them
};

/// Fastest first.
std::array<Choice, 5> choices() {
  Choice amx{"amx"};
  Choice avx512{"avx512"};
  Choice avxvnni{"avxvnni"};
  Choice avx2{"avx2"};
#ifdef PACKMUL_X86
  const Processor& processor = this_processor();
  if (processor.amx) amx.kernels = &avx512::kernels_with_amx;
  if (processor.avx512_vnni) avx512.kernels = &avx512::kernels_without_bf16;
  if (processor.avx512_bf16) avx512.kernels = &avx512::kernels;
  if (processor.avx_vnni) avxvnni.kernels = &avxvnni::kernels;
  if (processor.avx2) avx2.kernels = &avx2::kernels;
#endif
  return {amx, avx512, avxvnni, avx2, {"portable", &portable::kernels}};
}

Backend default_backend() {
  const char* forced = std::getenv("PACKMUL_BACKEND");  // NOLINT(concurrency-mt-unsafe)
  if (forced == nullptr || *forced == '\0') return backends().front();
  try {
    return Backend(forced);
  } catch (const Error& error) {
    fail("PACKMUL_BACKEND: ", error.what());
  }
}

}  // namespace

Backend::Backend() {
  static const Backend chosen = default_backend();
  *this = chosen;
}

Backend::Backend(std::string_view name) {
  const std::string wanted = lower_case(name);
  std::string usable;
  for (const Choice& choice : choices()) {
    if (choice.kernels != nullptr) add_to_list(usable, choice.name);
    if (choice.name != wanted) continue;
    name_ = choice.name;
    kernels_ = choice.kernels;
  }
  if (name_.empty())
    fail("unknown back end ", quoted_name(name), ". This processor runs ", usable, ".");
  if (kernels_ == nullptr) {
    fail("this processor lacks the instructions of the back end ", quoted_name(name), ". It runs ",
         usable, ".");
  }
}

std::vector<Backend> backends() {
  std::vector<Backend> usable;
  for (const Choice& choice : choices()) {
    if (choice.kernels != nullptr) usable.emplace_back(choice.name);
  }
  return usable;
}

}  // namespace packmul
