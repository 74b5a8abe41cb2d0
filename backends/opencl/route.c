#include "launch.h"

#include <math.h>

typedef struct route_scratch {
    moe_tensor keys, group_keys, kept_groups;
    moe_mem end;
} route_scratch;

static route_scratch divide_scratch(const moe_route_args *args, moe_mem start) {
    const moe_routing *routing = &args->routing;
    const int64_t tokens = args->logits.shape[0];
    route_scratch scratch = {.end = start};
    if (!routing->replay && (moe_present(&args->bias) || routing->groups > 1))
        scratch.keys = take_scratch(&scratch.end, MOE_F32, tokens, args->logits.shape[1]);
    if (!routing->replay && routing->keep_groups < routing->groups) {
        scratch.group_keys = take_scratch(&scratch.end, MOE_F32, tokens, routing->groups);
        scratch.kept_groups = take_scratch(&scratch.end, MOE_I32, tokens, routing->keep_groups);
    }
    return scratch;
}

static int64_t accepts(void *device, const moe_op *op) {
    (void)device;
    return (int64_t)divide_scratch((const moe_route_args *)op, (moe_mem){0}).end.offset;
}

/* Each choice costs a pass over the team's lanes and one over a lane's experts. They weigh about
 * the same with this many. */
static opencl_share share_experts(int64_t experts) {
    return (opencl_share){experts, (int)fmax(2 * sqrt((double)experts), 2 * PIECE), true};
}

static moe_status run(const moe_launch *launch, const moe_op *op) {
    const moe_route_args *args = (const moe_route_args *)op;
    const route_scratch scratch = divide_scratch(args, launch->scratch);
    const opencl_call call = {"route",
                              args->logits.shape[0],
                              {&args->logits, &args->bias, &scratch.keys, &scratch.group_keys,
                               &scratch.kept_groups, &args->ids, &args->weights,
                               &args->slot_numbers},
                              &args->routing,
                              sizeof args->routing};
    return enqueue_teams(launch, &call, share_experts(args->logits.shape[1]));
}

const moe_kernel opencl_route = {"team.route", sizeof(moe_route_args), accepts, run};
