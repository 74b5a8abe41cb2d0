/* The gradient of route. A few lanes share a token. They write the row of dlogits as if no expert
 * had been chosen, and then write over the entries of those that were. */
#include "kernels.h"
#include "scores.cuh"
#include "tiling.cuh"

namespace {

/* Fewer lanes a token spread its fixed costs wider; eight still read whole sectors. */
constexpr int EXPERTS_PER_LANE = 16, MIN_LANES = 8;

struct RouteGrad {
    moe_routing routing;
    AnyFloats logits, dlogits;
    AnyInts ids;
    const float *dweights;
    Rows<float> add;
    int experts;
    uint32_t *fault;
};

/* The derivative of a score by its own logit, but for softmax's denominator. */
DEVICE float slope(int32_t kind, float logit, float score) {
    if (kind == MOE_SOFTMAX)
        return score;
    if (kind == MOE_SIGMOID)
        return score * sigmoid(-logit);
    return score == 0.0f ? 0.0f : sigmoid(logit) / (2.0f * score);
}

DEVICE void differentiate(const RouteGrad &call, int token, bool exists, int lane, int lanes) {
    const moe_routing &routing = call.routing;
    const TokenLogits logit = {call.logits, token};
    const int first = token * routing.top_k;
    const auto id_at = [&](int k) {
        return checked_id(call.ids.get(first + k), call.experts, call.fault);
    };

    /* Renormalized, only differences between dweights count. Taking the first slot's out beforehand
     * keeps them exact when that slot has nearly all the weight. */
    const float center = routing.renormalize && id_at(0) >= 0 ? call.dweights[first] : 0.0f;
    const Scores scores = scores_of(routing.score, logit, call.experts, lanes);
    float sum = 0.0f, weighted = 0.0f;
    int routes = 0;
    for (int k = lane; k < routing.top_k; k += lanes)
        if (const int id = id_at(k); id >= 0) {
            const float score = scores(logit(id));
            sum += score;
            weighted = fmaf(score, call.dweights[first + k] - center, weighted);
            routes++;
        }
    sum = warp_sum(sum, lanes);
    weighted = warp_sum(weighted, lanes);
    const bool dense = warp_sum(routes, lanes) > 0 && routing.score == MOE_SOFTMAX;

    /* A slot's score has the gradient (dweight - center - shift) * factor. `mean` is the sum of
     * those times their scores, which softmax takes from every expert's. */
    float shift = 0.0f, factor = routing.scale, mean = routing.scale * weighted;
    if (routing.renormalize) {
        const float divisor = sum + RENORMALIZE_EPSILON, slack = RENORMALIZE_EPSILON / divisor;
        shift = weighted / divisor - center * slack;
        factor /= divisor;
        mean = routing.scale * (center + shift) * slack;
    }
    const auto added = [&](int expert) { return call.add.data ? call.add[token][expert] : 0.0f; };

    for_each_logit(logit, lane, lanes, exists ? call.experts : 0, [&](int expert, float x) {
        const float p = softmax_term(x, scores.peak) * scores.share;
        call.dlogits.set(token, expert, added(expert) - (dense ? p * mean : 0.0f));
    });
    sync_warp();
    for (int k = lane; exists && k < routing.top_k; k += lanes)
        if (const int id = id_at(k); id >= 0) {
            float dscore = 0.0f; /* slots that repeat an id all write the same sum */
#pragma unroll 4
            for (int other = first; other < first + routing.top_k; other++)
                if (call.ids.get(other) == id)
                    dscore += call.dweights[other] - center - shift;
            const float score = scores(logit(id));
            const float own = slope(routing.score, logit(id), score) * factor * dscore;
            call.dlogits.set(token, id, added(id) + (own - (dense ? score * mean : 0.0f)));
        }
}

__global__ void __launch_bounds__(TILE_THREADS) route_grad(RouteGrad call, Tiling tiling) {
    await_earlier_kernels();
    tiling.for_each_row([&](int token, bool exists) {
        differentiate(call, token, exists, tiling.lane(), tiling.lanes());
    });
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_grad_args>(op);
    const RouteGrad call = {args.routing,
                            floats_of(args.logits),
                            floats_of(args.dlogits),
                            ints_of(args.ids),
                            data_of<float>(args.dweights),
                            rows_of<float>(args.add),
                            int(args.logits.shape[1]),
                            device_of(launch).fault};
    const Tiling tiling(args.logits.shape[0], call.experts, EXPERTS_PER_LANE, MIN_LANES, WARP);
    return enqueue(launch, route_grad, tiling.row_grid(), TILE_THREADS, 0, call, tiling);
}

} // namespace

moe_kernel portable_route_grad = {"portable.by_token", sizeof(moe_route_grad_args), accepts_all,
                                  run};
