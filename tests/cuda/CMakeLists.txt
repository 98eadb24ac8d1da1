# The CUDA kernels on the host. They run in the sanitized build, where they can fail in most ways.
add_executable(packmul_cuda_tests
  decode_test.cpp emulation_test.cpp operand_test.cpp product_test.cpp)
target_compile_options(packmul_cuda_tests PRIVATE -O1)
target_link_libraries(packmul_cuda_tests PRIVATE packmul_cuda_emulated packmul_test_support)
if(PACKMUL_SANITIZE)
  add_test(NAME cuda_emulated COMMAND packmul_cuda_tests --gtest_brief=1)
else()
  set_target_properties(packmul_cuda_tests PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
