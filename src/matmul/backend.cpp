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
  std::string_view needs;
  const BackendKernels* kernels = nullptr;  // null if this processor cannot run them
};

/// Fastest first.
std::vector<Choice> choices() {
  std::vector<Choice> all;
  const auto add = [&](std::string_view name, std::string_view needs, bool is_usable,
                       const BackendKernels& kernels) {
    all.push_back({name, needs, is_usable ? &kernels : nullptr});
  };
#ifdef PACKMUL_X86
  const Processor& processor = this_processor();
  add("amx", "AMX, AVX-512 BF16 and Linux 5.16", processor.amx, avx512::kernels_with_amx);
  add("avx512", "AVX-512 F, BW, DQ, VL and VNNI", processor.avx512_vnni,
      processor.avx512_bf16 ? avx512::kernels : avx512::kernels_without_bf16);
  add("avxvnni", "AVX-VNNI", processor.avx_vnni, avxvnni::kernels);
  add("avx2", "AVX2, FMA and F16C", processor.avx2, avx2::kernels);
#elif defined(PACKMUL_ARM)
  const Processor& processor = this_processor();
  add("neon_i8mm", "Arm's i8mm and dot-product extensions", processor.i8mm,
      neon_dot::kernels_with_i8mm);
  add("neon_dot", "Arm's dot-product extension", processor.dot_product, neon_dot::kernels);
  add("neon", "64-bit Arm", true, neon::kernels);
#endif
  add("portable", "nothing", true, portable::kernels);
  return all;
}

Backend default_backend() {
  const char* forced = std::getenv("PACKMUL_BACKEND");  // NOLINT(concurrency-mt-unsafe)
  if (forced == nullptr || *forced == '\0' || lower_case(forced) == "torch")
    return backends().front();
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

std::vector<BackendStatus> backend_statuses() {
  std::vector<BackendStatus> statuses;
  for (const Choice& choice : choices())
    statuses.push_back({choice.name, choice.needs, choice.kernels != nullptr});
  return statuses;
}

}  // namespace packmul
