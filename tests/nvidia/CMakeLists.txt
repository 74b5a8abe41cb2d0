# The cuda backend's kernels, checked on the CPU over models of NVIDIA's instructions.
find_package(CUDAToolkit 12.6 QUIET) # for the declaration of tensor maps
if(NOT CUDAToolkit_FOUND OR NOT nvidia IN_LIST MOE_STANDINS)
  return()
endif()
include(../standin/standin.cmake)

file(GLOB hopper CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/cuda/sm90/*.cu)
set(models copy_engine.cpp tensor_cores.cpp thread_copies.cpp)
moe_add_standin(nvidia plugin.c ${models} ${hopper} ${MOE_PORTABLE_KERNELS})
target_include_directories(moe_backend_nvidia SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_source_files_properties(${hopper} PROPERTIES COMPILE_OPTIONS -Wno-missing-field-initializers)
set_source_files_properties(${models} PROPERTIES COMPILE_OPTIONS -O3)
# It touches no device memory, and shared memory only where shared_pointer has checked the bounds.
set_property(SOURCE tensor_cores.cpp APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)

moe_add_backend_tests(nvidia "huge long opens" LABELS slow)
add_test(NAME backend.nvidia.h100 COMMAND moe_backend_tests)
set_tests_properties(backend.nvidia.h100 PROPERTIES ENVIRONMENT
  "MOE_BACKEND=nvidia:1;CK_INCLUDE_TAGS=queries;MOE_PLUGIN_PATH=$<TARGET_FILE_DIR:moe_backend_nvidia>")
moe_add_check(nvidia.hopper nvidia:0 --small)
moe_add_check(nvidia.h100 nvidia:1 SLOW --small)
moe_add_check(nvidia.l4 nvidia:2 SLOW --small)
# Tiles of two warpgroups: whole, shared by a cluster, and cut. Then an operand that is padded.
moe_add_check(nvidia.tall nvidia:0 --kernel wgmma "matmul T=120 K=1 E=2 H=131 I=264 transposed=1"
  "matmul_act T=70 K=1 E=1 H=520 I=72" "matmul_act_grad T=100 K=1 E=2 H=1027 I=72"
  "matmul T=600 K=32 E=32 H=601 I=8")
# Tokens that the GEMM takes in passes, and very long experts that it cuts.
moe_add_check(nvidia.long nvidia:0 SLOW --kernel sm90.gemm
  "matmul_act T=6200 H=2048 I=8 K=2 E=4 unrouted=30 lead=2"
  "matmul_wgrad +x_index T=6200 H=2048 I=8 K=2 E=5 routing=skewed"
  "matmul_wgrad H=8 I=8 K=1 counts=15000" "matmul_wgrad +x_index T=50000 H=256 I=8 K=2 E=2")
# Streamed gradients: the largest tiles of each width, and tokens that outgrow L2.
set(tiles)
foreach(sizes "H=4224 I=32" "H=4221 I=47" "H=3840 I=56" "H=2685 I=71" "H=2304 I=96" "H=1533 I=119"
    "H=1536 I=144" "H=1149 I=143" "H=1920 I=48")
  list(APPEND tiles "matmul_wgrad +x_index K=1 counts=70,3 ${sizes}")
endforeach()
moe_add_check(nvidia.stream nvidia:0 --kernel stream ${tiles}
  "matmul_wgrad +x_index T=12000 K=2 E=3 H=1500 I=8")
moe_add_check(nvidia.narrow nvidia:1 SLOW --kernel stream.long
  "matmul_wgrad +x_index T=9000 K=4 E=9 H=285 I=42 routing=skewed")
# Streamed rows: either factor padded, more tiles than the blocks can list, and pieces that overlap.
moe_add_check(nvidia.rows nvidia:0 --kernel stream "matmul_act T=300 K=4 E=4 H=267 I=203"
  "matmul_act T=1300 K=1 E=1 H=139 I=203 transposed=1" "matmul T=1300 K=1 E=2 H=19 I=531"
  "matmul T=1100 K=1 E=600 H=9 I=9")
moe_add_check(nvidia.overlaps nvidia:1 --kernel stream "matmul T=1000 K=1 E=3 H=35 I=531"
  "matmul_act T=1500 K=1 E=3 H=35 I=211 +bias" "matmul_act T=700 K=1 E=9 H=35 I=531 transposed=1")
moe_add_check(nvidia.suited nvidia:1 SLOW --kernel stream.rows "matmul T=8000 K=1 E=3 H=9 I=531"
  "matmul_act T=1000 K=2 E=12 H=323 I=299")
# A chain whose second product would alone be the tiled loop's.
moe_add_check(nvidia.chain nvidia:1 SLOW "experts T=76 H=296 I=952 E=3 K=3 transposed=1")
# What only many slots reach: a table that is summed apart, several tiles a block, and windows.
moe_add_check(nvidia.slots nvidia:0 "plan T=20000 K=4 E=300" "plan T=20000 K=4 E=20 align=3"
  "plan_sorted T=5000 K=8 E=700 align=8 unrouted=5" "plan_sorted T=5000 K=8 E=9 bad=order")
