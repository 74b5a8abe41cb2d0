# The files that every plugin built on this folder compiles, with the folder of its platform.h on
# the include path: host code in C, and the kernels.
set(MOE_PORTABLE_RUNTIME ${CMAKE_CURRENT_LIST_DIR}/runtime.c ${CMAKE_CURRENT_LIST_DIR}/current.c)
set(MOE_PORTABLE_KERNELS
  probe.cu
  route.cu routing/merge.cu route_grad.cu router.cu
  plan.cu plans/windows.cu plan_chunks.cu plan_sorted.cu plans/sorted_windows.cu
  gather.cu gather_by_token.cu combine.cu combine_by_slot.cu
  combine_wgrad.cu combine_wgrad_by_token.cu act.cu act_grad.cu
  matmul.cu matmul_wgrad.cu matmul_act.cu matmul_act_grad.cu
  products/bias_gradient.cu products/padding.cu products/partials.cu products/runs.cu
)
list(TRANSFORM MOE_PORTABLE_KERNELS PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
