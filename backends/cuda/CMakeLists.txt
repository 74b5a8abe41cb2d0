include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Leaving out the cuda backend: no nvcc on PATH or in CUDACXX")
  return()
endif()

# Code for Ampere and Ada, code for Hopper, and PTX that the driver compiles for anything later.
set(MOE_CUDA_ARCHITECTURES "80-real;90a-real;90-virtual" CACHE STRING
  "Targets of the portable kernels; one, such as 90a-real, builds faster")
set(CMAKE_CUDA_ARCHITECTURES 80) # for CMake's own test of the compiler
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.6)
  message(STATUS "Leaving out the cuda backend: it needs nvcc 12.6 or later, "
    "and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}")
  return()
endif()

include(portable/sources.cmake)
moe_add_plugin(moe_backend_cuda plugin.c current.c launches.c portable/runtime.c ${MOE_PORTABLE_KERNELS})
target_include_directories(moe_backend_cuda PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(moe_backend_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(moe_backend_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
set_target_properties(moe_backend_cuda PROPERTIES
  CUDA_ARCHITECTURES "${MOE_CUDA_ARCHITECTURES}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_STANDARD_REQUIRED ON)

add_subdirectory(sm90)
