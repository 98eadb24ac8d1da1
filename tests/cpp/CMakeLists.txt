option(PACKMUL_STATIC_TESTS "Link packmul_tests statically, for emulators" OFF)

find_package(GTest 1.12 CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  if(EXISTS /usr/src/googletest)  # Debian's sources, which serve when cross-compiling
    set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST /usr/src/googletest)
  else()
    message(STATUS "Downloading GoogleTest. If that fails, install it with GoogleMock "
      "(Debian and Ubuntu: libgmock-dev; Fedora: gmock-devel; Homebrew: googletest).")
  endif()
  if(POLICY CMP0135)
    cmake_policy(SET CMP0135 NEW)
  endif()
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926)
  FetchContent_MakeAvailable(googletest)
  foreach(target gtest gmock gmock_main)
    target_compile_options(${target} PRIVATE -w -O1)
  endforeach()
endif()

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(packmul_test_support STATIC ${support})
target_include_directories(packmul_test_support PUBLIC .)
target_link_libraries(packmul_test_support PUBLIC packmul::packmul GTest::gmock_main)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
# Optimizing GoogleTest's macros fully takes longer than running them.
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O1)
add_executable(packmul_tests ${tests})
target_link_libraries(packmul_tests PRIVATE packmul_test_support Threads::Threads)
if(PACKMUL_STATIC_TESTS)
  target_link_options(packmul_tests PRIVATE -static)
endif()
# Sanitizers still guard the heap that tests hand to the library.
packmul_leave_unsanitized(packmul_test_support)
packmul_leave_unsanitized(packmul_tests)

# Shards hold whole suites, so that back ends share their references. The last takes all the rest.
function(packmul_add_shard name filter)
  add_test(NAME ${name} COMMAND packmul_tests --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()
set(taken "")
foreach(suites LinearShapes LinearContract LinearLayout LinearExtremes LinearOutliers
    LinearCancelling Quantize)
  packmul_add_shard(${suites} ${suites}*)
  string(APPEND taken ${suites}*:)
endforeach()
packmul_add_shard(other_suites -${taken})

if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(../cuda ${PROJECT_BINARY_DIR}/tests/cuda)
endif()

# Sanitizers change both what is inlined and what a user must link.
if(PACKMUL_SANITIZE)
  return()
endif()

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  include(qemu.cmake)
endif()

foreach(isa IN LISTS PACKMUL_ISAS)
  add_test(NAME ${isa}_symbols COMMAND ${CMAKE_COMMAND}
    -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:packmul_kernels_${isa}>" -DNAMESPACE=${isa}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endforeach()

add_executable(write_llama write_llama.cpp)
target_link_libraries(write_llama PRIVATE packmul_test_support)
add_test(NAME installed_example COMMAND ${CMAKE_COMMAND}
  -DBUILD=${PROJECT_BINARY_DIR} -DSOURCE=${PROJECT_SOURCE_DIR}
  -DWRITE_LLAMA=$<TARGET_FILE:write_llama>
  -DGENERATOR=${CMAKE_GENERATOR} -DMAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
  -DCOMPILER=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_install.cmake)
