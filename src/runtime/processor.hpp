#pragma once

namespace packmul {

/// The instruction sets that both the processor and the operating system support.
struct Processor {
  bool avx2 = false;  // with FMA and F16C
  bool avx_vnni = false;
  bool avx512_vnni = false;  // with F, BW, DQ and VL
  bool avx512_vbmi = false;
  bool avx512_bf16 = false;
  bool amx = false;          // with INT8 and BF16
  bool dot_product = false;  // Arm's
  bool i8mm = false;         // with that
};

const Processor& this_processor() noexcept;

}  // namespace packmul
