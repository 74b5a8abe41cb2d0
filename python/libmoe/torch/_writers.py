"""The C operations that gradients and adapters call directly."""

from libmoe.torch._operators import Writer
from libmoe.torch._options import ACTIVATION, ROUTING

route = Writer("route", ROUTING)
route_grad = Writer("route_grad", ROUTING)
plan = Writer("plan", "align capacity keep_unrouted")
plan_sorted = Writer("plan_sorted", "capacity")
plan_chunks = Writer("plan_chunks")
gather = Writer("gather")
combine = Writer("combine")
combine_wgrad = Writer("combine_wgrad")
matmul = Writer("matmul", "skip_unowned")
matmul_wgrad = Writer("matmul_wgrad", "accumulate")
act = Writer("act", ACTIVATION)
router_grad = Writer("router_grad", f"{ROUTING} accumulate kernel")
experts_grad = Writer("experts_grad", f"{ACTIVATION} accumulate kernel", "overwrite_h")
layer_grad = Writer("layer_grad", f"{ROUTING} {ACTIVATION} accumulate kernel", "overwrite_h")
