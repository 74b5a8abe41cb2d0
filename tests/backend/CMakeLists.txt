add_executable(moe_backend_tests main.c routing.c plans.c movement.c products.c activations.c
  experts.c recipes.c naive.c in_place.c addresses.c streams.c)
target_link_libraries(moe_backend_tests PRIVATE moe_test_support)

moe_add_backend_tests(cpu "")
moe_add_backend_tests(opencl huge)
moe_add_backend_tests(cuda "" SKIP_RETURN_CODE 77)
moe_add_backend_tests(hip "" SKIP_RETURN_CODE 77)
