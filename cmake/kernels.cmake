# The same kernels, compiled once for each instruction set, each in its own namespace.
function(packmul_add_kernels isa vector_bytes)
  set(target packmul_kernels_${isa})
  add_library(${target} OBJECT src/kernels/kernels.cpp src/kernels/int8/int8_kernels.cpp
    src/kernels/operands/operand_kernels.cpp src/kernels/operators/operator_kernels.cpp)
  target_include_directories(${target} PRIVATE include src)
  target_compile_definitions(${target} PRIVATE
    PACKMUL_ISA=${isa} PACKMUL_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${target} PRIVATE ${ARGN})
  # Link-time optimization could move these instructions into code that runs on any processor.
  set_target_properties(${target} PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)
  target_sources(packmul PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

packmul_add_kernels(portable 16)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=skylake)
  if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC spills wide vectors to a stack that Windows aligns to only 16 bytes.
    list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  endif()
  packmul_add_kernels(avx2 32 ${avx2_flags})
  packmul_add_kernels(avxvnni 32 ${avx2_flags} -mavxvnni)
  packmul_add_kernels(avx512 64 ${avx2_flags}
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  packmul_sanitize_only_with(__AVXVNNI__ packmul_kernels_avxvnni)
  packmul_sanitize_only_with(__AVX512VNNI__ packmul_kernels_avx512)
  target_compile_definitions(packmul PRIVATE PACKMUL_X86)
  set(PACKMUL_ISAS avx2 avxvnni avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  # GCC's first scheduling pass hoists loads until the sums no longer fit the registers.
  set(neon_flags -DPACKMUL_HAS_NEON=1 $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  packmul_add_kernels(neon 16 ${neon_flags})
  packmul_add_kernels(neon_dot 16 ${neon_flags} -DPACKMUL_HAS_SDOT=1 -march=armv8.2-a+dotprod)
  target_compile_definitions(packmul PRIVATE PACKMUL_ARM)
  set(PACKMUL_ISAS neon neon_dot)
endif()
