#pragma once

// Hopper's asynchronous instructions: bulk copies into shared memory, the barriers that they
// signal, and the matrix products of a warpgroup. Only machine code for sm_90a has them. The tests
// replace this file too.

#include "cuda/hardware.hpp"

namespace packmul::cuda {

inline constexpr int warpgroup_warps = 4;

/// Eight rows of 8 bfloat16, which is the unit in which products read shared memory.
inline constexpr int core_matrix_bytes = 128;

}  // namespace packmul::cuda

#ifdef PACKMUL_EMULATED_GPU
#include "emulated_warpgroup.hpp"
#else

namespace packmul::cuda {

PACKMUL_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// An mbarrier. A phase ends when all have arrived and all announced bytes have been copied.
class Barrier {
 public:
  /// By one thread, before a `sync_block`.
  PACKMUL_DEVICE void open(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  PACKMUL_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Counts as an arrival. Addresses and size are multiples of 16.
  PACKMUL_DEVICE void arrive_with_copy(void* to, const void* from, unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(address())
        : "memory");
  }

  /// By a whole warp, until the phase of this number has ended. The next one must not have.
  PACKMUL_DEVICE void wait(unsigned phase) {
    asm volatile(
        "{\n"
        ".reg .pred has_ended;\n"
        "again:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 has_ended, [%0], %1;\n"
        "@!has_ended bra again;\n"
        "}" ::"r"(address()),
        "r"(phase % 2)
        : "memory");
  }

 private:
  PACKMUL_DEVICE std::uint32_t address() const { return shared_address(&state_); }

  std::uint64_t state_;
};

/// Before products whose registers other instructions have written.
PACKMUL_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a group of products, and waits until at most `Pending` groups still run.
template <int Pending>
PACKMUL_DEVICE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a use of the sums across this point.
template <int Bands>
PACKMUL_DEVICE void pin(float (&sums)[Bands][4]) {
  PACKMUL_UNROLLED
  for (int i = 0; i < 4 * Bands; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

#define PACKMUL_BAND(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define PACKMUL_BANDS(i) \
  PACKMUL_BAND(i), PACKMUL_BAND(i + 1), PACKMUL_BAND(i + 2), PACKMUL_BAND(i + 3)
#define PACKMUL_FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor)
#define PACKMUL_WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "
#define PACKMUL_FIRST_16 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PACKMUL_FIRST_32 \
  PACKMUL_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

/// Starts what `add_bfloat_product` does, for each band of 8 rows. The first band's factor is the
/// two core matrices at `b`, and bands lie `BandBytes` apart.
template <int BandBytes, int Bands>
PACKMUL_DEVICE void start_bfloat_products(float (&sums)[Bands][4], const std::uint32_t (&a)[4],
                                          const void* b) {
  constexpr std::uint64_t strides = std::uint64_t{BandBytes / 16} << 32 | core_matrix_bytes << 12;
  const std::uint64_t descriptor = strides | shared_address(b) / 16;
  if constexpr (Bands == 4) {
    asm volatile(PACKMUL_WGMMA(32) PACKMUL_FIRST_16 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                 : PACKMUL_BANDS(0)
                 : PACKMUL_FACTORS);
  } else if constexpr (Bands == 8) {
    asm volatile(PACKMUL_WGMMA(64) PACKMUL_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : PACKMUL_BANDS(0), PACKMUL_BANDS(4)
                 : PACKMUL_FACTORS);
  } else {
    static_assert(Bands == 16);
    asm volatile(PACKMUL_WGMMA(128) PACKMUL_FIRST_32
                 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
                 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
                 : PACKMUL_BANDS(0), PACKMUL_BANDS(4), PACKMUL_BANDS(8), PACKMUL_BANDS(12)
                 : PACKMUL_FACTORS);
  }
}

}  // namespace packmul::cuda

#endif
