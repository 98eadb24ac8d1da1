# Installs the build in BUILD. Against that, it builds and runs the examples, and the blocks of
# docs/cpp.md as a project of their own. SOURCE is the checkout, and WRITE_LLAMA that program.

set(work ${BUILD}/install-check)
file(REMOVE_RECURSE ${work})
file(MAKE_DIRECTORY ${work})

function(run)
  execute_process(COMMAND ${ARGV} WORKING_DIRECTORY ${work} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(build source folder)
  run(${CMAKE_COMMAND} -S ${source} -B ${folder} -G ${GENERATOR}
    -DCMAKE_MAKE_PROGRAM=${MAKE_PROGRAM} -DCMAKE_CXX_COMPILER=${COMPILER}
    -DCMAKE_PREFIX_PATH=${work}/prefix)
  run(${CMAKE_COMMAND} --build ${folder})
endfunction()

# Joins the manual's blocks in one language.
function(read_blocks language result)
  file(READ ${SOURCE}/docs/cpp.md rest)
  set(code "")
  while(rest MATCHES "```${language}\n([^`]*)```(.*)")
    string(APPEND code "${CMAKE_MATCH_1}")
    set(rest "${CMAKE_MATCH_2}")
  endwhile()
  set(${result} "${code}" PARENT_SCOPE)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/prefix)

read_blocks(cmake project)
read_blocks(cpp code)
string(REGEX MATCHALL "#include [^\n]*\n" includes "${code}")
string(REGEX REPLACE "#include [^\n]*\n" "" code "${code}")
file(WRITE ${work}/manual/CMakeLists.txt "${project}")
file(WRITE ${work}/manual/main.cpp ${includes} "int main() {\n${code}}\n")
build(${work}/manual manual/build)
run(${work}/manual/build/app)

build(${SOURCE}/examples/cpp examples)
run(${work}/examples/linear)
run(${work}/examples/gguf_linear model.gguf layer.weight)  # the manual has written it

# Continues a prompt with the tiny Llama. `ARGN` is one more key for its file.
function(expect_generated pattern)
  run(${WRITE_LLAMA} llama.gguf ${ARGN})
  execute_process(COMMAND ${work}/examples/generate llama.gguf 12 46 34 35 40 12 17
    WORKING_DIRECTORY ${work} OUTPUT_VARIABLE text ERROR_VARIABLE text)
  if(NOT text MATCHES "${pattern}")
    message(FATAL_ERROR "generate must print ${pattern}, but printed ${text}")
  endif()
endfunction()

# These are llama.cpp's tokens. Each leads the next best by at least 0.15 in its logit.
expect_generated("^16 49 20 5 39 4 11 35 41 0 14 36\n$")
expect_generated("^16 49 20 5 39 4\n$" tokenizer.ggml.eos_token_id)
expect_generated("cannot apply llama.attention.sliding_window" llama.attention.sliding_window)
