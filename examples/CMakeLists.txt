add_executable(moe_example_layer layer.c)
target_link_libraries(moe_example_layer PRIVATE moe::moe)

add_test(NAME example.layer COMMAND moe_example_layer)
# The example leaves its memory to the end of the process.
set_tests_properties(example.layer PROPERTIES
  ENVIRONMENT "MOE_BACKEND=cpu;ASAN_OPTIONS=detect_leaks=0"
  PASS_REGULAR_EXPRESSION "1.349 -1.349, 6.565 -6.565")
