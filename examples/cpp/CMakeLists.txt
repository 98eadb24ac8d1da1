cmake_minimum_required(VERSION 3.21)
project(packmul_examples LANGUAGES CXX)

find_package(packmul REQUIRED)

foreach(name linear gguf_linear generate)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE packmul::packmul)
endforeach()
