# A project of its own: it needs Clang, and only the sources of the GGUF reader and writer.
cmake_minimum_required(VERSION 3.21)
project(packmul_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

add_compile_options(-O1 -gline-tables-only -Wall -Wextra -D_GLIBCXX_ASSERTIONS
  -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)

file(GLOB sources CONFIGURE_DEPENDS ${root}/src/gguf/*.cpp)
list(FILTER sources EXCLUDE REGEX "/weights\\.cpp$")
foreach(name digest file memory quote system/posix thread_pool)
  list(APPEND sources ${root}/src/runtime/${name}.cpp)
endforeach()
add_library(gguf OBJECT ${sources})
target_include_directories(gguf PRIVATE ${root}/src PUBLIC ${root}/include)
target_compile_options(gguf PRIVATE -fsanitize=fuzzer-no-link)

add_executable(write_seeds write_seeds.cpp)
target_link_libraries(write_seeds PRIVATE gguf)

add_executable(fuzz_reader fuzz_reader.cpp)
target_link_libraries(fuzz_reader PRIVATE gguf)
target_link_options(fuzz_reader PRIVATE -fsanitize=fuzzer)
