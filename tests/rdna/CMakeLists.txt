# The products on the CPU stand-in, with RDNA's wavefronts of 32 lanes and its two fragment layouts.
# ../standin runs every kernel with CDNA's.
enable_language(CXX)
set(standin ${PROJECT_SOURCE_DIR}/tests/standin)
include(${PROJECT_SOURCE_DIR}/backends/cuda/portable/sources.cmake)
list(FILTER MOE_PORTABLE_KERNELS INCLUDE REGEX "/(products/[a-z_]+|probe|matmul|matmul_wgrad).cu$")
set_source_files_properties(${MOE_PORTABLE_KERNELS} PROPERTIES LANGUAGE CXX)
set_source_files_properties(${standin}/fibers.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")

function(add_layout backend architecture)
  set(target moe_backend_${backend})
  moe_add_plugin(${target} NO_INSTALL plugin.c ${standin}/driver.cpp ${standin}/fibers.cpp
    ${MOE_PORTABLE_RUNTIME} ${MOE_PORTABLE_KERNELS})
  target_compile_definitions(${target} PRIVATE ${architecture})
  target_include_directories(${target} PRIVATE
    $<TARGET_PROPERTY:moe_backend_standin,INCLUDE_DIRECTORIES>)
  target_compile_options(${target} PRIVATE
    $<TARGET_PROPERTY:moe_backend_standin,COMPILE_OPTIONS> -Wno-psabi)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  moe_add_backend_tests(${backend} "huge long opens" LABELS slow)
  set_property(TEST backend.${backend} APPEND PROPERTY ENVIRONMENT CK_RUN_SUITE=products)
endfunction()

add_layout(rdna3 __GFX11__)
add_layout(rdna4 __GFX12__)
