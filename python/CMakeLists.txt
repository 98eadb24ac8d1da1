find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# NOMINSIZE: nanobind would otherwise compile for size, and calls are meant to be quick.
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/convolution.cpp
  native/benchmark.cpp native/files.cpp native/gguf.cpp native/host_threads.cpp
  native/layouts.cpp native/module.cpp native/operands.cpp native/program.cpp native/watch.cpp)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_native PRIVATE packmul::packmul ${CMAKE_DL_LIBS})
target_compile_definitions(_native PRIVATE PACKMUL_VERSION="${SKBUILD_PROJECT_VERSION}")
install(TARGETS _native LIBRARY DESTINATION packmul)

# Its types, for mypy and editors. An otherwise empty package lets it be imported under its name.
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY packmul)
file(CONFIGURE OUTPUT packmul/__init__.py CONTENT "")
nanobind_add_stub(_native_types MODULE packmul._native RECURSIVE PYTHON_PATH . DEPENDS _native
  OUTPUT_PATH types/packmul OUTPUT types/packmul/_native/__init__.pyi
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/native/stub_patterns.txt)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/types/packmul DESTINATION .)

function(packmul_add_cuda_module name kernels)
  nanobind_add_module(${name} NOMINSIZE NB_SUPPRESS_WARNINGS native/cuda.cpp)
  target_link_libraries(${name} PRIVATE ${kernels})
  target_compile_definitions(${name} PRIVATE PACKMUL_MODULE_NAME=${name})
  install(TARGETS ${name} LIBRARY DESTINATION packmul)
endfunction()

if(TARGET packmul_cuda)
  packmul_add_cuda_module(_cuda packmul_cuda)
endif()
if(PACKMUL_EMULATED_CUDA)
  packmul_add_cuda_module(_cuda_emulated packmul_cuda_emulated)
endif()
