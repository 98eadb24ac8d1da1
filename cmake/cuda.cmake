# The CUDA kernels for the Python package, and the same sources for the host, which tests use.

set(PACKMUL_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
option(PACKMUL_EMULATED_CUDA "Add a Python module that runs the CUDA kernels on the host" OFF)

file(GLOB packmul_cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu)
set(packmul_least_nvcc 12.4)

if(SKBUILD AND PACKMUL_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    # Code for 8.0 serves all of Ampere and Ada. Cards after Hopper compile the PTX at first use.
    # Only 90a has the products of warpgroups.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90a-real 90-virtual)
    endif()
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_says)
    string(REGEX MATCH "release ([0-9.]+)" nvcc_says "${nvcc_says}")
    set(nvcc_version ${CMAKE_MATCH_1})
  endif()

  if(nvcc_version VERSION_GREATER_EQUAL packmul_least_nvcc)
    enable_language(CUDA)
    if(CMAKE_VERSION VERSION_LESS 3.25.2)  # as in Debian 12; these do not know nvcc's flag
      set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
      set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    endif()
    add_library(packmul_cuda STATIC ${packmul_cuda_sources})
    target_include_directories(packmul_cuda PUBLIC src)
    target_link_libraries(packmul_cuda PUBLIC packmul)
    # The static runtime looks for the driver only when it is first called. The warnings left out
    # are of GCC's pragmas and of lambdas that take only a template argument.
    set(options --expt-relaxed-constexpr --fmad=false --diag-suppress=445,1675
      -Xptxas=--warn-on-spills,--warn-on-local-memory-usage -Xfatbin=-compress-all)
    if(PACKMUL_WERROR)
      list(APPEND options --Werror=all-warnings -Xptxas=--warning-as-error)
    endif()
    set_target_properties(packmul_cuda PROPERTIES
      CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static COMPILE_OPTIONS "${options}")
  elseif(PACKMUL_CUDA STREQUAL AUTO)
    message(STATUS "No nvcc ${packmul_least_nvcc} or later: GPUs will run in PyTorch's operators.")
  else()
    message(FATAL_ERROR "PACKMUL_CUDA is ON, but no nvcc ${packmul_least_nvcc} or later was found.")
  endif()
endif()

if(PACKMUL_TESTS OR PACKMUL_EMULATED_CUDA)
  # Through C++ files that include them, since one source cannot be of two languages.
  list(FILTER packmul_cuda_sources EXCLUDE REGEX "hardware\\.cu$")
  file(GLOB emulated CONFIGURE_DEPENDS tests/cuda/emulated_*.cpp)
  foreach(source IN LISTS packmul_cuda_sources)
    cmake_path(GET source STEM name)
    set(wrapper ${PROJECT_BINARY_DIR}/emulated/${name}.cpp)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"cuda/${name}.cu\"  // NOLINT\n")
    list(APPEND emulated ${wrapper})
  endforeach()
  add_library(packmul_cuda_emulated STATIC EXCLUDE_FROM_ALL ${emulated})
  target_include_directories(packmul_cuda_emulated PUBLIC src tests/cuda)
  target_compile_definitions(packmul_cuda_emulated PUBLIC PACKMUL_EMULATED_GPU)
  target_compile_options(packmul_cuda_emulated PRIVATE -O1)
  target_link_libraries(packmul_cuda_emulated PUBLIC packmul)
endif()
