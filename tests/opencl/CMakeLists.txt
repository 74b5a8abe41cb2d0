if(NOT TARGET moe_backend_opencl OR NOT TARGET moe_backend_cpu)
  return()
endif()
find_package(OpenCL REQUIRED)

add_executable(moe_opencl_tests main.c driver.c opening.c cache.c adoption.c)
target_link_libraries(moe_opencl_tests PRIVATE moe::moe Check::static OpenCL::OpenCL ${CMAKE_DL_LIBS})
set_target_properties(moe_opencl_tests PROPERTIES ENABLE_EXPORTS ON)
add_test(NAME opencl.host COMMAND moe_opencl_tests)
# Some tests take the usual cache folders away, and PoCL needs one.
set_tests_properties(opencl.host PROPERTIES
  ENVIRONMENT POCL_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/pocl)

# The GPU family, within the smallest limits that it accepts. PoCL compiles each kernel just once
# without specialization.
set(small_gpu MOE_OPENCL_FAMILY=tiled POCL_MAX_WORK_GROUP_SIZE=64 POCL_WORK_GROUP_SPECIALIZATION=0)
add_test(NAME backend.opencl.tiled COMMAND moe_backend_tests)
set_tests_properties(backend.opencl.tiled PROPERTIES
  ENVIRONMENT "MOE_BACKEND=opencl;CK_EXCLUDE_TAGS=huge long opens;${small_gpu}")
add_test(NAME check.opencl.tiled COMMAND moe_command check)
set_tests_properties(check.opencl.tiled PROPERTIES
  ENVIRONMENT "MOE_BACKEND=opencl;${small_gpu}" LABELS slow)

add_executable(moe_opencl_every_kernel every_kernel.c)
target_link_libraries(moe_opencl_every_kernel PRIVATE moe_test_support)

# Oclgrind enforces the limits that it is given. It reports in its output, not in its status.
find_program(OCLGRIND oclgrind)
function(add_simulated_test name work_group_size local_bytes)
  add_test(NAME opencl.oclgrind.${name}
    COMMAND ${OCLGRIND} --data-races --uniform-writes --check-api --max-errors 10
      --max-wgsize ${work_group_size} --local-mem-size ${local_bytes} ${ARGN}
      $<TARGET_FILE:moe_opencl_every_kernel>)
  set_tests_properties(opencl.oclgrind.${name} PROPERTIES LABELS slow ENVIRONMENT MOE_OPENCL_FAMILY=
    FAIL_REGULAR_EXPRESSION "Invalid|data race|divergence|Oclgrind - |OCLGRIND|Kernel:")
endfunction()
if(OCLGRIND)
  add_simulated_test(gpu 256 32768)
  add_simulated_test(small_gpu 64 16384)
  add_simulated_test(npu 1 1 --build-options -Ucl_khr_fp64)
endif()

# Only NVIDIA's driver runs the families for tensor cores, but clang can compile them.
find_program(CLANG NAMES clang clang-15 clang-14)
if(CLANG)
  foreach(family mma shifted)
    get_property(sources GLOBAL PROPERTY MOE_OPENCL_${family}_SOURCES)
    list(TRANSFORM sources PREPEND --include=)
    add_test(NAME opencl.${family}_compiles COMMAND ${CLANG} -x cl -cl-std=CL1.2
      -target nvptx64-nvidia-nvcl -cl-no-stdinc --include=opencl-c.h -Werror -O1
      -DLANES=64 -DTILE=128 -DTILE_ROWS=128 ${sources} -S -o - /dev/null)
    set_tests_properties(opencl.${family}_compiles PROPERTIES PASS_REGULAR_EXPRESSION "mma[.]sync")
  endforeach()
endif()

find_package(CLBlast CONFIG QUIET)
if(CLBlast_FOUND)
  add_executable(clblast_yardstick clblast_yardstick.c)
  target_link_libraries(clblast_yardstick PRIVATE clblast OpenCL::OpenCL m)
endif()
