# Installs the build in BUILD. Against that, it builds and runs the examples, and the blocks of
# docs/cpp.md as a project of their own. SOURCE is the checkout.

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
