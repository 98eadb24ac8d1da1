#include "runtime/processor.hpp"

#include "runtime/system.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace packmul {
namespace {

#ifdef __x86_64__
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Leaf(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

Processor detect() {
  Processor found;
  if (!has(Leaf(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return found;
  unsigned saved_registers = 0;
  __asm__ volatile("xgetbv" : "=a"(saved_registers) : "c"(0) : "edx");
  constexpr unsigned ymm_state = 0x06;
  constexpr unsigned zmm_state = 0xE6;
  constexpr unsigned tile_state = 3U << 17;
  constexpr unsigned amx_bits = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr unsigned avx_vnni_bit = 1U << 4;
  constexpr unsigned bf16_bit = 1U << 5;
  const Leaf extended(7, 0);
  const unsigned newer = extended.eax >= 1 ? Leaf(7, 1).eax : 0;
  found.avx2 = has(saved_registers, ymm_state) && has(extended.ebx, bit_AVX2);
  found.avx_vnni = found.avx2 && has(newer, avx_vnni_bit);
  found.avx512_vnni = found.avx2 && has(saved_registers, zmm_state) &&
                      has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
                      has(extended.ecx, bit_AVX512VNNI);
  found.avx512_vbmi = found.avx512_vnni && has(extended.ecx, bit_AVX512VBMI);
  found.avx512_bf16 = found.avx512_vnni && has(newer, bf16_bit);
  found.amx = found.avx512_bf16 && has(saved_registers, tile_state) &&
              has(extended.edx, amx_bits) && system::request_amx();
  return found;
}
#else
Processor detect() {
  Processor found;
  found.dot_product = system::has_arm_dot_product();
  found.i8mm = found.dot_product && system::has_arm_i8mm();
  return found;
}
#endif

}  // namespace

const Processor& this_processor() noexcept {
  static const Processor processor = detect();
  return processor;
}

}  // namespace packmul
