# Tests on other processors, under qemu-user. They run only with `ctest -C qemu`.

add_executable(list_backends list_backends.cpp)
target_link_libraries(list_backends PRIVATE packmul::packmul)
if(PACKMUL_STATIC_TESTS)
  target_link_options(list_backends PRIVATE -static)
endif()

# Emulation is slow. These reach every kernel of every format.
set(kernel_tests LinearShapes.RowCounts)
# And these the code around the kernels.
set(other_tests Limits.*)

# `ARGN` are the back ends that `cpu` must offer, fastest first. The tests run on the first.
function(packmul_test_as qemu cpu backend)
  set(run ${qemu} -cpu ${cpu})
  string(JOIN " " all ${backend} ${ARGN})
  add_test(NAME qemu_${backend}_is_chosen CONFIGURATIONS qemu
    COMMAND ${run} $<TARGET_FILE:list_backends>)
  set_tests_properties(qemu_${backend}_is_chosen PROPERTIES
    ENVIRONMENT PACKMUL_BACKEND= PASS_REGULAR_EXPRESSION "default ${backend} of ${all}\\.")
endfunction()
