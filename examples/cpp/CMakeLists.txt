cmake_minimum_required(VERSION 3.21)
project(packmul_example LANGUAGES CXX)

find_package(packmul REQUIRED)

add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE packmul::packmul)
