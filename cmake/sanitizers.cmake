set(packmul_sanitizer_options -fsanitize=address,undefined -fno-sanitize-recover=all
  -O1 -g1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
if(PACKMUL_SANITIZE)
  add_compile_options(${packmul_sanitizer_options})
  add_link_options(-fsanitize=address,undefined)
endif()

# Compiles a target as any other build does, so that ccache has its objects already.
function(packmul_leave_unsanitized target)
  if(PACKMUL_SANITIZE)
    get_target_property(options ${target} COMPILE_OPTIONS)
    list(REMOVE_ITEM options ${packmul_sanitizer_options})
    set_target_properties(${target} PROPERTIES COMPILE_OPTIONS "${options}")
  endif()
endfunction()

# Sanitizers find nothing in kernels that this processor cannot run. `macro` is what the compiler
# defines if it can.
function(packmul_sanitize_only_with macro target)
  if(PACKMUL_SANITIZE)
    include(CheckCXXSourceCompiles)
    set(CMAKE_REQUIRED_FLAGS -march=native)
    set(CMAKE_REQUIRED_QUIET ON)
    check_cxx_source_compiles("#ifdef ${macro}\n#error\n#endif\nint main() {}" PACKMUL_LACKS${macro})
    if(PACKMUL_LACKS${macro})
      message(NOTICE "Not sanitized, since this processor cannot run them: ${target}")
      packmul_leave_unsanitized(${target})
    endif()
  endif()
endfunction()
