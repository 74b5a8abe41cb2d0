# CMake's own HIP language needs version 3.28 for NVIDIA's platform and for a distribution's layout
# of ROCm, so the kernels are compiled by a rule of their own.
set(MOE_HIP_PLATFORM amd CACHE STRING "amd, or nvidia to test HIP on an NVIDIA GPU")
set(MOE_HIP_COMPILER "" CACHE STRING "The compiler of HIP kernels; by default, ROCm's hipcc")
set(MOE_HIP_FLAGS "" CACHE STRING "More options for that compiler, as a list")
set(MOE_HIP_C_FLAGS "" CACHE STRING "More options for the hip backend's C files, as a list")

set(roots $ENV{ROCM_PATH} /opt/rocm)
find_path(MOE_HIP_INCLUDE hip/hip_version.h HINTS ${roots} PATH_SUFFIXES include)
if(NOT MOE_HIP_INCLUDE)
  message(STATUS "Leaving out the hip backend: no ROCm in ROCM_PATH, /opt/rocm or the system")
  return()
endif()
cmake_path(GET MOE_HIP_INCLUDE PARENT_PATH root)
file(STRINGS ${MOE_HIP_INCLUDE}/hip/hip_version.h version REGEX "define HIP_VERSION_M(AJ|IN)OR")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)

set(compiler ${MOE_HIP_COMPILER})
if(NOT compiler)
  find_program(MOE_HIPCC hipcc HINTS ${root}/bin)
  if(version VERSION_LESS 6 OR NOT MOE_HIPCC)
    message(STATUS "Leaving out the hip backend: it needs the hipcc of ROCm 6 or later, "
      "and ${root} has the headers of ROCm ${version}")
    return()
  endif()
  set(compiler ${MOE_HIPCC})
endif()

if(MOE_HIP_PLATFORM STREQUAL amd)
  set(MOE_HIP_ARCHITECTURES "" CACHE STRING "AMD targets; by default, all that this ROCm has")
  set(targets ${MOE_HIP_ARCHITECTURES})
  if(NOT targets)
    set(targets gfx90a gfx942 gfx1100)
    if(version VERSION_GREATER_EQUAL 6.4)
      list(APPEND targets gfx1201)
    endif()
    if(version VERSION_GREATER_EQUAL 7)
      list(APPEND targets gfx950)
    endif()
  endif()
  list(TRANSFORM targets PREPEND --offload-arch=)
  set(platform __HIP_PLATFORM_AMD__)
  set(options -x hip ${targets} -fPIC -fvisibility=hidden -Wall -Wextra)
  find_library(MOE_HIP_RUNTIME amdhip64 HINTS ${root}/lib REQUIRED)
  set(runtime ${MOE_HIP_RUNTIME})
elseif(MOE_HIP_PLATFORM STREQUAL nvidia)
  find_package(CUDAToolkit REQUIRED)
  set(platform __HIP_PLATFORM_NVIDIA__)
  set(options -x cu -arch=sm_90 -Xfatbin=-compress-all -Xcompiler=-fPIC,-fvisibility=hidden
    -isystem ${PROJECT_SOURCE_DIR}/backends/cuda)
  set(runtime CUDA::cudart_static)
else()
  message(FATAL_ERROR "MOE_HIP_PLATFORM is ${MOE_HIP_PLATFORM}; it must be amd or nvidia")
endif()

include(../cuda/portable/sources.cmake)
set(objects)
foreach(source IN LISTS MOE_PORTABLE_KERNELS)
  cmake_path(GET source STEM name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object}
    COMMAND ${compiler} ${options} ${MOE_HIP_FLAGS} -std=c++17 -O3 -D${platform}
      -I${CMAKE_CURRENT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
      -MD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Building HIP object ${name}.o"
    VERBATIM)
  list(APPEND objects ${object})
endforeach()

moe_add_plugin(moe_backend_hip plugin.c ${MOE_PORTABLE_RUNTIME} ${objects})
target_compile_definitions(moe_backend_hip PRIVATE ${platform})
target_compile_options(moe_backend_hip PRIVATE ${MOE_HIP_C_FLAGS})
target_include_directories(moe_backend_hip PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(moe_backend_hip SYSTEM PRIVATE ${MOE_HIP_INCLUDE})
target_link_libraries(moe_backend_hip PRIVATE ${runtime} stdc++)
set_target_properties(moe_backend_hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
