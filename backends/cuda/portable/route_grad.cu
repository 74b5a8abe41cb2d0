/* The gradient of route. A few lanes share a token. They write the row of dlogits as if no expert
 * had been chosen, and then write over the entries of those that were. */
#include "kernels.h"
#include "scores.cuh"
#include "tiling.cuh"

namespace {

/* Fewer lanes a token spread its fixed costs wider. Slots alone do not ask for more than many. */
constexpr int RUNS_PER_LANE = 4, SINGLES_PER_LANE = 32, SLOTS_PER_LANE = 2, MANY_LANES = 8;

/* The logits that a lane loads before it uses any. */
template <int RUN>
constexpr int COUNT = RUN > 1 ? RUNS_PER_LANE *RUN : 8;

struct RouteGrad {
    moe_routing routing;
    AnyFloats logits, dlogits;
    AnyInts ids;
    const float *dweights, *weights; /* weights, if any, stand in for the logits */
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

/* add - mean * p, for one batch of experts. */
template <int RUN>
DEVICE void write_unchosen(const RouteGrad &call, int token, LogitBatch batch, Scores scores,
                           float mean) {
    float values[COUNT<RUN>] = {};
    if (call.add.data)
        get_runs<RUN>(call.add[token], batch, 0.0f, values);
    if (mean != 0.0f) {
        float logits[COUNT<RUN>];
        call.logits.get_runs<RUN>(token, batch, 0.0f, logits);
#pragma unroll
        for (int i = 0; i < COUNT<RUN>; i++)
            values[i] -= softmax_term(logits[i], scores.peak) * (scores.share * mean);
    }
    call.dlogits.set_runs<RUN>(token, batch, values);
}

template <int RUN>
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
    const LogitBatch batches = {lane * RUN, lanes * RUN, call.experts};
    Scores scores = {routing.score, 0.0f, 1.0f};
    if (!call.weights)
        scores = scores_of(routing.score, lanes, [&](auto visit) {
            batches.onwards<COUNT<RUN> / RUN>([&](LogitBatch batch) {
                float logits[COUNT<RUN>];
                call.logits.get_runs<RUN>(token, batch, -INFINITY, logits);
                visit(logits);
            });
        });
    const auto score_at = [&](int k, int id) {
        return call.weights ? call.weights[first + k] / routing.scale : scores(logit(id));
    };
    float sum = 0.0f, weighted = 0.0f;
    int routes = 0;
#pragma unroll 1
    for (int k = lane; k < routing.top_k; k += lanes)
        if (const int id = id_at(k); id >= 0) {
            const float score = score_at(k, id);
            sum += score;
            weighted = fmaf(score, call.dweights[first + k] - center, weighted);
            routes++;
        }
    sum = warp_sum(sum, lanes);
    weighted = warp_sum(weighted, lanes);
    const bool dense = warp_sum(routes, lanes) > 0 && routing.score == MOE_SOFTMAX && !call.weights;

    /* A slot's score has the gradient (dweight - center - shift) * factor. `mean` is the sum of
     * those times their scores, which softmax takes from every expert's. */
    float shift = 0.0f, factor = routing.scale, mean = routing.scale * weighted;
    if (routing.renormalize) {
        const float divisor = sum + RENORMALIZE_EPSILON, slack = RENORMALIZE_EPSILON / divisor;
        shift = weighted / divisor - center * slack;
        factor /= divisor;
        mean = routing.scale * (center + shift) * slack;
    }

    if (exists)
        batches.onwards<COUNT<RUN> / RUN>([&](LogitBatch batch) {
            write_unchosen<RUN>(call, token, batch, scores, dense ? mean : 0.0f);
        });
    sync_warp();
#pragma unroll 1
    for (int k = lane; exists && k < routing.top_k; k += lanes)
        if (const int id = id_at(k); id >= 0) {
            float dscore = 0.0f; /* slots that repeat an id all write the same sum */
#pragma unroll 4
            for (int other = first; other < first + routing.top_k; other++)
                if (call.ids.get(other) == id)
                    dscore += call.dweights[other] - center - shift;
            const float score = score_at(k, id);
            const float own =
                (call.weights ? score : slope(routing.score, logit(id), score)) * factor * dscore;
            const float added = call.add.data ? call.add[token][id] : 0.0f;
            call.dlogits.set(token, id, added + (own - (dense ? score * mean : 0.0f)));
        }
}

template <int RUN>
__global__ void __launch_bounds__(TILE_THREADS) route_grad(RouteGrad call, Tiling tiling) {
    await_earlier_kernels();
    tiling.for_each_row([&](int token, bool exists) {
        differentiate<RUN>(call, token, exists, tiling.lane(), tiling.lanes());
    });
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_grad_args>(op);
    const RouteGrad call = {args.routing,
                            floats_of(args.logits),
                            floats_of(args.dlogits),
                            ints_of(args.ids),
                            data_of<float>(args.dweights),
                            data_of<float>(args.weights),
                            rows_of<float>(args.add),
                            int(args.dlogits.shape[1]),
                            device_of(launch).fault};
    const bool in_runs = call.experts % LOGIT_RUN == 0 && runs_aligned(args.logits) &&
                         runs_aligned(args.add) && runs_aligned(args.dlogits);
    const Tiling tiling(args.dlogits.shape[0], call.experts,
                        in_runs ? COUNT<LOGIT_RUN> : SINGLES_PER_LANE,
                        least(ceil_div(args.routing.top_k, SLOTS_PER_LANE), MANY_LANES));
    return enqueue(launch, in_runs ? route_grad<LOGIT_RUN> : route_grad<1>, tiling.row_grid(),
                   TILE_THREADS, 0, call, tiling);
}

} // namespace

moe_kernel portable_route_grad = {"portable.by_token", sizeof(moe_route_grad_args), accepts_all,
                                  run};
