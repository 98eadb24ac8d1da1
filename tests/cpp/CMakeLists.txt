option(PACKMUL_STATIC_TESTS "Link packmul_tests statically, for tests/emulate-x86" OFF)

find_package(GTest 1.11)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "The C++ tests need GoogleTest 1.11 or later.")
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
add_executable(packmul_tests ${test_sources})
target_include_directories(packmul_tests PRIVATE .)
target_link_libraries(packmul_tests PRIVATE packmul::packmul GTest::gtest_main Threads::Threads)
if(PACKMUL_STATIC_TESTS)
  target_link_options(packmul_tests PRIVATE -static)
endif()

# One process for all, so that back ends share their references.
add_test(NAME packmul_tests COMMAND packmul_tests --gtest_brief=1)
