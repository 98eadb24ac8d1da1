#pragma once

#include <cstdint>  // defines __GLIBC__

/// Compiles a function and all that it calls for AVX2 as well; the loader picks. Results are the
/// same, since nothing is fused or reordered.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define PACKMUL_WIDE_VECTORS [[gnu::target_clones("avx2", "default"), gnu::flatten]]
#else
#define PACKMUL_WIDE_VECTORS
#endif
