# Fails if one of the object files in OBJECTS defines code that other files could link to outside
# NAMESPACE. The linker keeps one copy of each inline function, so a copy compiled for AVX-512
# could end up serving a processor that lacks it.
#
# It reads mangled names, which start with the function's own scope and not with a return type.

string(LENGTH ${NAMESPACE} length)

foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} --defined-only ${object}
    OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL " [TWi] [^\n]+" symbols "${table}")
  list(FILTER symbols EXCLUDE REGEX "^ . _?_Z+N[KRO]*7packmul${length}${NAMESPACE}")
  # Clang's helper for noexcept holds no vector code.
  list(FILTER symbols EXCLUDE REGEX "__clang_call_terminate$")
  if(symbols)
    list(JOIN symbols "\n" symbols)
    message(SEND_ERROR "${object} defines shared code (c++filt decodes the names):\n${symbols}")
  endif()
  if(table MATCHES "_GLOBAL__sub_I")
    message(SEND_ERROR "${object} has a static initializer, which runs on every processor.")
  endif()
endforeach()
