cmake_minimum_required(VERSION 3.21)
project(packmul VERSION 0.1.0 LANGUAGES CXX)

option(PACKMUL_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
option(PACKMUL_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(PACKMUL_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# A multiply and add that the compiler fused would change the bits that formats decode to.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(PACKMUL_WERROR)
  add_compile_options(-Werror)
endif()
include(cmake/sanitizers.cmake)

find_package(Threads REQUIRED)
include(GNUInstallDirs)

add_library(packmul STATIC)
add_library(packmul::packmul ALIAS packmul)
file(GLOB sources CONFIGURE_DEPENDS
  src/formats/*.cpp src/gguf/*.cpp src/matmul/*.cpp src/operands/*.cpp src/operators/*.cpp
  src/program/*.cpp src/quantize/*.cpp src/runtime/*.cpp src/tiles/*.cpp src/weight/*.cpp)
target_sources(packmul PRIVATE ${sources}
  src/runtime/system/$<IF:$<PLATFORM_ID:Windows>,windows,posix>.cpp)
target_compile_features(packmul PUBLIC cxx_std_20)
target_include_directories(packmul PRIVATE src PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(packmul PRIVATE Threads::Threads)

include(cmake/kernels.cmake)
include(cmake/cuda.cmake)

if(SKBUILD)
  add_subdirectory(python)
else()
  include(cmake/install.cmake)
endif()

if(PACKMUL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
