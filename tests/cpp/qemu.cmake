# Tests on other processors, under qemu-user. They run only with `ctest -C qemu`.

add_executable(list_backends list_backends.cpp)
target_link_libraries(list_backends PRIVATE packmul::packmul)
if(PACKMUL_STATIC_TESTS)
  target_link_options(list_backends PRIVATE -static)
endif()

option(PACKMUL_QEMU_ALL "Run every test under qemu, which takes an hour or more" OFF)

# Emulation is slow. These reach every kernel of every format.
set(kernel_tests LinearShapes.EachPath/* LinearShapes.RowCounts/q4_k LinearShapes.RowCounts/q8_0
  LinearShapes.RowCounts/fp8 LinearExtremes.IntegerSumsDoNotSaturate/* LinearOutliers.InAView/*
  TransposedFormats.SumsRunAcrossTiles/* LowRankTerm.RowCounts/* LowRankTerm.IntegerSums*
  LinearCancellingTerms.ABackground* BatchInvariance.Forward/q4_k BatchInvariance.Forward/fp8
  BatchInvariance.Forward/f16 BatchInvariance.Forward/sparse_int8 SparseLinear.* Uint8.* Operands.*
  Attention.* Caches.* Operators.*)
# And these the code around the kernels, whichever back end is chosen.
set(other_tests Backends.* Limits.* Gguf.* Pool.* Weights.ViewsDecodeToTheirPartOfTheWhole/*
  FixedSizes.AnyPublicBytesComeBackUnchanged/* Quantize.ConstantsSurvive/*)
# qemu-user can neither start the test program again nor fork one that has threads.
set(impossible_tests Backends.TheVariableChoosesTheDefault:Pool.StartsAnewInAForkedChild)

# `ARGN` are the other back ends that `cpu` must offer, fastest first.
function(packmul_test_as qemu cpu backend)
  set(run ${qemu} -cpu ${cpu})
  string(JOIN " " all ${backend} ${ARGN})
  add_test(NAME qemu_${backend}_is_chosen CONFIGURATIONS qemu
    COMMAND ${run} $<TARGET_FILE:list_backends>)
  set_tests_properties(qemu_${backend}_is_chosen PROPERTIES
    ENVIRONMENT PACKMUL_BACKEND= PASS_REGULAR_EXPRESSION "default ${backend} of ${all}\\.")

  if(PACKMUL_QEMU_ALL)
    list(TRANSFORM ARGN PREPEND ":*_" OUTPUT_VARIABLE slower)
    string(JOIN "" filter "*-${impossible_tests}" ${slower})
  else()
    list(TRANSFORM kernel_tests APPEND _${backend})
    string(JOIN ":" filter ${kernel_tests} ${other_tests} -${impossible_tests})
  endif()
  add_test(NAME qemu_${backend} CONFIGURATIONS qemu
    COMMAND ${run} $<TARGET_FILE:packmul_tests> --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(qemu_${backend} PROPERTIES ENVIRONMENT PACKMUL_BACKEND= TIMEOUT 36000)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  packmul_test_as(qemu-x86_64 Nehalem portable)
  packmul_test_as(qemu-x86_64 Haswell-noTSX avx2 portable)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  packmul_test_as(qemu-aarch64 cortex-a72 neon portable)
  packmul_test_as(qemu-aarch64 neoverse-n1 neon_dot neon portable)
  packmul_test_as(qemu-aarch64 max,sve=off neon_i8mm neon_dot neon portable)
endif()
