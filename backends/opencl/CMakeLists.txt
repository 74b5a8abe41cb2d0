find_package(OpenCL QUIET)
if(NOT OpenCL_FOUND)
  message(STATUS "The opencl backend is left out: no OpenCL headers and loader (ocl-icd-opencl-dev)")
  return()
endif()
find_package(Threads REQUIRED)

# A family's program is these files of kernels/, in order.
set(basics team tensor indices parts)
set(operations scan segments scores route route_grad plan plan_chunks plan_sorted gather combine
  combine_wgrad activation act act_grad matmul_bias_grad sum_parts)
set(vector ${basics} ${operations} product multiply_vector matmul matmul_wgrad)
set(tiled ${basics} ${operations} product multiply_tiled matmul matmul_wgrad)
set(skinny ${basics} product multiply_skinny matmul)
set(mma ${basics} ptx copy_aligned product multiply_mma matmul matmul_wgrad)
set(shifted ${basics} ptx copy_shifted product multiply_mma matmul matmul_wgrad)

set(embedded)
foreach(family vector tiled skinny mma shifted)
  list(APPEND embedded ${family}_source.c)
  list(TRANSFORM ${family} REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/kernels/\\0.cl"
    OUTPUT_VARIABLE sources)
  add_custom_command(OUTPUT ${family}_source.c
    COMMAND ${CMAKE_COMMAND} -DNAME=opencl_${family}_source -DOUTPUT=${family}_source.c
      "-DSOURCES=${sources}" -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
    DEPENDS ${sources} embed.cmake VERBATIM)
  set_property(GLOBAL PROPERTY MOE_OPENCL_${family}_SOURCES ${sources})
endforeach()

moe_add_plugin(moe_backend_opencl
  plugin.c errors.c discovery.c families.c programs.c cache.c launch.c scan.c segments.c parts.c
  route.c route_grad.c plan.c plan_chunks.c plan_sorted.c gather.c combine.c combine_wgrad.c
  matmul.c matmul_wgrad.c act.c act_grad.c ${embedded})
target_link_libraries(moe_backend_opencl PRIVATE OpenCL::OpenCL Threads::Threads m)
# Drivers leave threads and exit handlers behind, so the plugin and its loader stay mapped.
target_link_options(moe_backend_opencl PRIVATE LINKER:-z,nodelete)
