# The kernels that an H100 runs, checked on the CPU over models of NVIDIA's instructions.
if(NOT TARGET moe_sm90)
  return()
endif()
include(../standin/standin.cmake)
find_package(CUDAToolkit REQUIRED) # for the declaration of tensor maps

get_target_property(kernels moe_sm90 SOURCES)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/backends/cuda/sm90/)
set(models copy_engine.cpp tensor_cores.cpp thread_copies.cpp)
moe_add_standin(nvidia plugin.c ${models} ${kernels} ${MOE_PORTABLE_KERNELS})
target_include_directories(moe_backend_nvidia SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -Wno-missing-field-initializers)
set_source_files_properties(${models} PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")

moe_add_backend_tests(nvidia "huge long opens")
add_test(NAME check.nvidia COMMAND moe_command check --small)
set_tests_properties(check.nvidia PROPERTIES ENVIRONMENT MOE_BACKEND=nvidia)
