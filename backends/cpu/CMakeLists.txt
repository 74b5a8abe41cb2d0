moe_add_plugin(moe_backend_cpu
  plugin.c elements.c indices.c functions.c
  route.c route_grad.c plan.c plan_chunks.c plan_sorted.c gather.c combine.c combine_wgrad.c
  product.c matmul.c matmul_wgrad.c act.c act_grad.c)
target_link_libraries(moe_backend_cpu PRIVATE m)
# Without fused multiply-adds, the answers do not depend on the processor.
target_compile_options(moe_backend_cpu PRIVATE -ffp-contract=off)
