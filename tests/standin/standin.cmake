# moe_add_standin(<backend> <source>...) builds a backend whose GPU kernels are compiled as plain
# C++, and run on the CPU. Its folder comes first on the include path.
enable_language(CXX)
include(${PROJECT_SOURCE_DIR}/backends/cuda/portable/sources.cmake)

function(moe_add_standin backend)
  set(target moe_backend_${backend})
  set(engine driver.cpp fibers.cpp grid.cpp)
  list(TRANSFORM engine PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  moe_add_plugin(${target} NO_INSTALL ${engine} ${MOE_PORTABLE_RUNTIME} ${ARGN})
  target_include_directories(${target} PRIVATE
    ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/backends/cuda)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  list(FILTER ARGN INCLUDE REGEX "[.]cu$")
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)

  # Kernels read memory through several types. An access that a GPU would refuse as misaligned
  # traps.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-O1;-Wall;-Wextra;-Wno-unknown-pragmas;-Wno-psabi;-fno-strict-aliasing>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=alignment;-fsanitize-undefined-trap-on-error>")
  # AddressSanitizer cannot follow a jump between stacks, so it watches only the heap: the device's
  # memory and dynamic shared memory.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:--param=asan-stack=0>")
  endif()
  set_source_files_properties(${engine} PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
endfunction()

# moe_add_check(<name> <device> [SLOW] <argument>...) runs moe check, if the command is built.
function(moe_add_check name device)
  cmake_parse_arguments(PARSE_ARGV 2 check SLOW "" "")
  if(TARGET moe_command)
    add_test(NAME check.${name} COMMAND moe_command check ${check_UNPARSED_ARGUMENTS})
    set_tests_properties(check.${name} PROPERTIES ENVIRONMENT MOE_BACKEND=${device})
    if(check_SLOW)
      set_tests_properties(check.${name} PROPERTIES LABELS slow)
    endif()
    if(--small IN_LIST check_UNPARSED_ARGUMENTS) # a whole table is long, and so starts first
      set_tests_properties(check.${name} PROPERTIES COST 1)
    endif()
  endif()
endfunction()
