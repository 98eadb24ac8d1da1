#pragma once

// All that kernels know of CUDA. The tests replace it, to run the same kernels on the host.
//
// A kernel is a class with `Arguments`, `Shared` memory, `most_threads`, `least_blocks` that should
// fit a multiprocessor, and `run(arguments, shared)`. It may start before the work ahead of it in
// the stream has ended, so it only prefetches until it has called `wait_for_previous`.

#include <cstddef>
#include <cstdint>

#include "cuda/kernels.hpp"
#include "tiles/steps/parts.hpp"

namespace packmul::cuda {

inline constexpr int warp_lanes = 32;

struct Launch {
  std::int64_t blocks;
  int threads;
  Stream stream;
  int layers = 1;  // of the grid
};

struct Card {
  int architecture;
  int multiprocessors;
  /// Whether the kernels that it runs have the instructions of warpgroup.hpp.
  bool has_warpgroups = false;
};

/// A kernel with more shared memory must ask for it, and runs only on cards that have so much.
inline constexpr std::size_t usual_shared_bytes = 48 * 1024;

const Card& card_of(int device);

}  // namespace packmul::cuda

#ifdef PACKMUL_EMULATED_GPU
#include "emulated_hardware.hpp"
#else

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#undef NDEBUG
#include <cassert>

#define PACKMUL_DEVICE_CONSTANT __device__ const
#define PACKMUL_ROLLED _Pragma("unroll 1")

namespace packmul::cuda {

#ifdef __CUDA_ARCH__
inline constexpr int compiled_for = __CUDA_ARCH__ / 10;
#else
inline constexpr int compiled_for = 0;
#endif
inline constexpr bool has_bfloat_products = compiled_for >= 80;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool has_warpgroups = true;
#else
inline constexpr bool has_warpgroups = false;
#endif
PACKMUL_DEVICE bool has_e4m3_conversion() { return compiled_for >= 89; }

PACKMUL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
PACKMUL_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
PACKMUL_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
PACKMUL_DEVICE int layer_index() { return static_cast<int>(blockIdx.y); }

// Every thread of the block, or of the warp, makes these calls.
/// The shuffle tells the compiler that all lanes have the same.
PACKMUL_DEVICE int warp_index() { return __shfl_sync(~0U, thread_index() / warp_lanes, 0); }
PACKMUL_DEVICE void sync_block() { __syncthreads(); }
PACKMUL_DEVICE void sync_warp() { __syncwarp(); }
PACKMUL_DEVICE bool any_lane(bool holds) { return __any_sync(~0U, holds) != 0; }

template <class T>
PACKMUL_DEVICE T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(~0U, value, lanes);
}

/// mma.m16n8k16 on pairs of bfloat16.
PACKMUL_DEVICE void add_bfloat_product(float (&sums)[4], const std::uint32_t (&a)[4],
                                       std::uint32_t b0, std::uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

/// Each of the four low nibbles of `picks` numbers a byte of `low` and `high`. With its top bit
/// set, it gives eight copies of that byte's sign.
PACKMUL_DEVICE std::uint32_t permute_bytes(std::uint32_t low, std::uint32_t high,
                                           std::uint32_t picks) {
  std::uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(picks));
  return picked;
}

/// Two pairs of signed shorts times four unsigned bytes.
PACKMUL_DEVICE int add_dot(int sum, std::uint32_t first, std::uint32_t second,
                           std::uint32_t bytes) {
  asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(first), "r"(bytes));
  asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(second), "r"(bytes));
  return sum;
}

PACKMUL_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
/// Within two units of the last place, for a normal number below 2^126.
PACKMUL_DEVICE float reciprocal(float value) { return __fdividef(1.0F, value); }

PACKMUL_DEVICE float widen_half(std::uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits)));
}

/// The two low bytes as float16.
PACKMUL_DEVICE std::uint32_t widen_e4m3_pair(std::uint32_t codes) {
  const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(static_cast<std::uint16_t>(codes), __NV_E4M3);
  return reinterpret_cast<const std::uint32_t&>(pair);
}

PACKMUL_DEVICE std::uint32_t pair_halves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const std::uint32_t&>(pair);
}

PACKMUL_DEVICE std::uint32_t pair_bfloats(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const std::uint32_t&>(pair);
}

/// One access, so the address is aligned to `T`.
template <class T>
PACKMUL_DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
PACKMUL_DEVICE void store(void* to, const T& value) {
  *static_cast<T*>(to) = value;
}

PACKMUL_DEVICE void raise_atomically(std::int32_t* number, std::int32_t least) {
  atomicMax(number, least);
}

/// A whole warp asks for bytes to be brought into the second cache. Both are multiples of 16.
PACKMUL_DEVICE void prefetch(const std::uint8_t* from, unsigned bytes) {
  const unsigned lane = threadIdx.x % warp_lanes;
#if __CUDA_ARCH__ >= 900
  if (lane == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
  PACKMUL_ROLLED
  for (unsigned at = 64 * lane; at < bytes; at += 64 * warp_lanes)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
#endif
}

/// Lets the next of these kernels start, and prefetch.
PACKMUL_DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Also lets the next kernel start, if this one has not yet.
PACKMUL_DEVICE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  let_next_start();
}

/// As PyTorch's own lookups fail, since telling the host would mean waiting for it.
PACKMUL_DEVICE void fail_on_index() { assert(!"an index is out of range for the weight"); }

template <class Kernel>
__global__ void __launch_bounds__(Kernel::most_threads, Kernel::least_blocks)
    entry(const __grid_constant__ typename Kernel::Arguments arguments) {
  using Shared = typename Kernel::Shared;
  if constexpr (sizeof(Shared) <= usual_shared_bytes) {
    __shared__ Shared shared;
    Kernel::run(arguments, shared);
  } else {
    extern __shared__ __align__(128) std::uint8_t requested[];
    Kernel::run(arguments, reinterpret_cast<Shared&>(requested));
  }
}

void launch_entry(const void* kernel, const Launch& shape, std::size_t shared_bytes,
                  const void* arguments);

template <class Kernel>
void launch(const Launch& shape, const typename Kernel::Arguments& arguments) {
  launch_entry(reinterpret_cast<const void*>(&entry<Kernel>), shape,
               sizeof(typename Kernel::Shared), &arguments);
}

}  // namespace packmul::cuda

#endif
