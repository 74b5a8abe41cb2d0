# The products on the CPU stand-in, with RDNA's wavefronts of 32 lanes and its two fragment layouts.
# ../standin runs every kernel with CDNA's.
if(NOT amd IN_LIST MOE_STANDINS)
  return()
endif()
include(../standin/standin.cmake)
list(FILTER MOE_PORTABLE_KERNELS INCLUDE REGEX "/(products/[a-z_]+|probe|matmul|matmul_wgrad).cu$")

function(add_layout backend architecture)
  moe_add_standin(${backend} plugin.c ../standin/amd.c ${MOE_PORTABLE_KERNELS})
  target_compile_definitions(moe_backend_${backend} PRIVATE ${architecture})
  target_include_directories(moe_backend_${backend} BEFORE PRIVATE ../standin)
  moe_add_backend_tests(${backend} "huge long opens" LABELS slow)
  set_property(TEST backend.${backend} APPEND PROPERTY ENVIRONMENT CK_RUN_SUITE=products)
endfunction()

add_layout(rdna3 __GFX11__)
add_layout(rdna4 __GFX12__)
