# The portable GPU kernels, compiled as plain C++ and checked on the CPU.
enable_language(CXX)
include(${PROJECT_SOURCE_DIR}/backends/cuda/portable/sources.cmake)

moe_add_plugin(moe_backend_standin NO_INSTALL
  plugin.c driver.cpp fibers.cpp ${MOE_PORTABLE_RUNTIME} ${MOE_PORTABLE_KERNELS})
set_source_files_properties(${MOE_PORTABLE_KERNELS} PROPERTIES LANGUAGE CXX)
target_include_directories(moe_backend_standin PRIVATE
  ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/backends/cuda)
set_target_properties(moe_backend_standin PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)

# Kernels read memory through several types. An access that a GPU would refuse as misaligned traps.
target_compile_options(moe_backend_standin PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O1;-Wall;-Wextra;-Wno-unknown-pragmas;-fno-strict-aliasing>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=alignment;-fsanitize-undefined-trap-on-error>")
# AddressSanitizer cannot follow a jump between stacks.
set_source_files_properties(fibers.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")

moe_add_backend_tests(standin "huge long opens")
if(TARGET moe_command)
  add_test(NAME check.standin COMMAND moe_command check --small)
  set_tests_properties(check.standin PROPERTIES ENVIRONMENT MOE_BACKEND=standin)
endif()

add_executable(moe_shortcut_tests shortcuts.c)
target_link_libraries(moe_shortcut_tests PRIVATE moe_test_support)
foreach(backend standin cuda hip)
  if(TARGET moe_backend_${backend})
    add_test(NAME shortcuts.${backend} COMMAND moe_shortcut_tests)
    set_tests_properties(shortcuts.${backend} PROPERTIES
      ENVIRONMENT MOE_BACKEND=${backend} SKIP_RETURN_CODE 77)
  endif()
endforeach()
