if(NOT TARGET moe_command OR NOT TARGET moe_backend_cpu)
  return()
endif()

moe_add_plugin(moe_backend_wrong NO_INSTALL wrong_plugin.c)
target_compile_definitions(moe_backend_wrong PRIVATE CPU_PLUGIN="$<TARGET_FILE:moe_backend_cpu>")
target_link_libraries(moe_backend_wrong PRIVATE ${CMAKE_DL_LIBS} m)
set_target_properties(moe_backend_wrong PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(moe_command_tests
  main.c shell.c arguments.c generation.c safetensors.c run.c check.c bench.c)
target_compile_definitions(moe_command_tests PRIVATE
  COMMAND_FOLDER="$<TARGET_FILE_DIR:moe_command>" SCRATCH="${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(moe_command_tests PRIVATE moe_harness Check::static)
add_dependencies(moe_command_tests moe_command moe_backend_cpu moe_backend_wrong)
add_test(NAME command COMMAND moe_command_tests)

# The cpu backend is its own reference, so the small cases are enough to show that it stays in
# bounds and repeats. The others get the whole table; one that needs a GPU is skipped without one.
add_test(NAME check.cpu COMMAND moe_command check --small)
set_tests_properties(check.cpu PROPERTIES ENVIRONMENT MOE_BACKEND=cpu)
foreach(backend cuda hip opencl)
  if(TARGET moe_backend_${backend})
    add_test(NAME check.${backend} COMMAND moe_command check)
    set_tests_properties(check.${backend} PROPERTIES ENVIRONMENT MOE_BACKEND=${backend} LABELS slow)
    if(NOT backend STREQUAL opencl)
      set_tests_properties(check.${backend} PROPERTIES SKIP_REGULAR_EXPRESSION "^moe: ${backend}:")
    endif()
  endif()
endforeach()

# The fuzzer links only where the whole build is instrumented for it; see docs/case-files.md.
if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
  add_executable(moe_fuzz_case_file fuzz_case_file.c)
  target_link_options(moe_fuzz_case_file PRIVATE -fsanitize=fuzzer)
  add_dependencies(moe_fuzz_case_file moe_backend_cpu)
else()
  add_library(moe_fuzz_case_file OBJECT fuzz_case_file.c)
endif()
target_link_libraries(moe_fuzz_case_file PRIVATE moe_harness)
