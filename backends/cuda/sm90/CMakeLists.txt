# wgmma exists on Hopper alone, so these kernels have one target, whatever the portable ones have.
add_library(moe_sm90 OBJECT carries.cu decode.cu gemm.cu matmul.cu matmul_skinny.cu
  matmul_wgrad.cu padded.cu split.cu stream.cu stream_rows.cu tiled.cu)
target_include_directories(moe_sm90 PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
target_compile_options(moe_sm90 PRIVATE -Xfatbin=-compress-all)
set_target_properties(moe_sm90 PROPERTIES
  CUDA_ARCHITECTURES 90a-real CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON)
target_link_libraries(moe_backend_cuda PRIVATE moe_sm90)
