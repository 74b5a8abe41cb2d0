# Check is linked statically, so that the test programs can be copied to a machine with a GPU.
add_library(moe_test_support STATIC expect.c kernels.c suite.c tensors.c
  ${PROJECT_SOURCE_DIR}/backends/cpu/elements.c)
target_include_directories(moe_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/backends/cpu)
target_link_libraries(moe_test_support PUBLIC moe::moe Check::static)
