/* route for the usual routers, several tokens to a warp.
 *
 * A lane holds 16 of its token's keys, with the expert's id in place of their lowest bits, so that
 * a network of min and max sorts both. The token's lanes then merge their lists, one place a round.
 * The bits that were given up could matter only if two of the best K + 1 agree in all the others.
 * Such a token, a few in a thousand, or one that is not finite, is routed again by route_token. */
#include "kernels.h"
#include "route.cuh"
#include "tiling.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int HELD = 16; /* keys in a lane */
constexpr int RUN = 4;   /* of which this many are consecutive, and come in one load */
constexpr int MAX_TOP_K = 32;

/* Batcher's odd-even merge sort, largest first, of every STEP-th key from FIRST on. */
template <int FIRST, int COUNT, int STEP>
DEVICE void merge_halves(uint32_t (&keys)[HELD]) {
    if constexpr (COUNT > 2) {
        merge_halves<FIRST, COUNT / 2, 2 * STEP>(keys);
        merge_halves<FIRST + STEP, COUNT / 2, 2 * STEP>(keys);
    }
#pragma unroll
    for (int i = COUNT > 2 ? 1 : 0; i + 1 < COUNT; i += 2) {
        const uint32_t a = keys[FIRST + i * STEP], b = keys[FIRST + (i + 1) * STEP];
        keys[FIRST + i * STEP] = most(a, b);
        keys[FIRST + (i + 1) * STEP] = least(a, b);
    }
}

template <int FIRST, int COUNT>
DEVICE void sort(uint32_t (&keys)[HELD]) {
    if constexpr (COUNT > 1) {
        sort<FIRST, COUNT / 2>(keys);
        sort<FIRST + COUNT / 2, COUNT / 2>(keys);
        merge_halves<FIRST, COUNT, 1>(keys);
    }
}

/* One lane's part in routing a token that LANES lanes share. */
template <int LANES>
struct Lane {
    static constexpr uint32_t ID_BITS = LANES * HELD - 1;

    const RouteCall &call;
    int token, lane;

    DEVICE int expert(int i) const { return (i / RUN * LANES + lane) * RUN + i % RUN; }
    DEVICE bool has(int i) const { return expert(i) < call.router.experts; }

    /* Whether the condition holds in any of the token's lanes. */
    DEVICE bool any(bool condition) const {
        return warp_ballot(condition) >> (lane_id() - lane) << (WARP - LANES);
    }

    /* Places past the last expert get -inf. */
    template <class T>
    DEVICE void load(const void *row, float (&values)[HELD]) const {
#pragma unroll
        for (int i = 0; i < HELD; i += RUN) {
            const T *from = static_cast<const T *>(row) + expert(i);
            float4 run = make_float4(-INFINITY, -INFINITY, -INFINITY, -INFINITY);
            if constexpr (sizeof(T) == sizeof(float)) {
                run = has(i) ? *reinterpret_cast<const float4 *>(from) : run;
            } else {
                const uint32_t lowest = pack_pair<T>(-INFINITY, -INFINITY);
                const uint2 pairs =
                    has(i) ? *reinterpret_cast<const uint2 *>(from) : make_uint2(lowest, lowest);
                const float2 low = unpack_pair<T>(pairs.x), high = unpack_pair<T>(pairs.y);
                run = make_float4(low.x, low.y, high.x, high.y);
            }
            values[i] = run.x;
            values[i + 1] = run.y;
            values[i + 2] = run.z;
            values[i + 3] = run.w;
        }
    }

    DEVICE void load_logits(float (&logits)[HELD]) const {
        const int64_t first = token * call.logits.stride;
        if (call.logits.dtype == MOE_F32)
            load<float>(static_cast<float *>(call.logits.data) + first, logits);
        else if (call.logits.dtype == MOE_BF16)
            load<bf16>(static_cast<bf16 *>(call.logits.data) + first, logits);
        else
            load<f16>(static_cast<f16 *>(call.logits.data) + first, logits);
    }

    DEVICE Scores softmax(const float (&logits)[HELD]) const {
        float peak = logits[0], sum = 0.0f;
#pragma unroll
        for (int i = 1; i < HELD; i++)
            peak = fmaxf(peak, logits[i]);
        peak = warp_largest(peak, LANES);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            sum += softmax_term(logits[i], peak);
        return {MOE_SOFTMAX, peak, __fdividef(1.0f, warp_sum(sum, LANES))};
    }

    /* Leaves the best K + 1 keys in `best`, and returns whether packing lost any bit. */
    DEVICE bool rank(const float (&values)[HELD], uint32_t *best) const {
        __shared__ uint32_t lists[HELD + 2][THREADS];
        uint32_t keys[HELD], bits = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            bits |= __float_as_uint(values[i]);
            keys[i] = (ordered_bits(values[i]) | ID_BITS) ^ (expert(i) - expert(0));
        }
        sort<0, HELD>(keys);
#pragma unroll
        for (int i = 1; i <= HELD; i++)
            lists[i][threadIdx.x] = i < HELD ? keys[i] : NO_KEY;

        const uint32_t *next = &lists[1][threadIdx.x];
        uint32_t head = keys[0];
#pragma unroll 1
        for (int place = 0; place <= call.router.routing.top_k; place++) {
            const uint32_t mine = head ^ expert(0);
            uint32_t winner = LANES == WARP ? warp_max(mine) : mine;
#pragma unroll
            for (int step = LANES % WARP / 2; step > 0; step /= 2)
                winner = most(winner, shuffle_xor(winner, step));
            if (mine == winner) {
                best[place] = winner;
                head = *next;
                next += THREADS;
            }
        }
        sync_warp();
        return any(bits & ID_BITS);
    }

    DEVICE static int id_of(uint32_t key) { return int(~key & ID_BITS); }

    DEVICE bool in_doubt(const uint32_t *best, bool lossy) const {
        bool doubt = false;
#pragma unroll 1
        for (int k = lane; k < call.router.routing.top_k; k += LANES)
            doubt |= (lossy && (best[k] ^ best[k + 1]) <= ID_BITS) ||
                     best[k] <= ordered_bits(-INFINITY) || best[k] >= ordered_bits(INFINITY);
        return any(doubt);
    }

    /* Writes the ids and weights, if `wanted`. */
    DEVICE void weigh(Scores scores, uint32_t *best, bool wanted) const {
        const int top_k = wanted ? call.router.routing.top_k : 0;
        if (wanted && !call.router.needs_all_scores())
            scores.peak = call.logits.get(token, id_of(best[0]));
        sync_warp();
        float sum = 0.0f;
#pragma unroll 1
        for (int k = lane; k < top_k; k += LANES) {
            const float score = scores(call.logits.get(token, id_of(best[k])));
            call.ids.set(token * top_k + k, id_of(best[k]));
            best[k] = __float_as_uint(score);
            sum += score;
        }
        sum = warp_sum(sum, LANES);
#pragma unroll 1
        for (int k = lane; k < top_k; k += LANES)
            call.weights[token * top_k + k] = call.router.weight(__uint_as_float(best[k]), sum);
    }
};

template <int LANES>
__global__ void __launch_bounds__(THREADS, 8) route_sorted(RouteCall call) {
    __shared__ uint32_t best_keys[THREADS / LANES][MAX_TOP_K + 1];
    await_earlier_kernels();
    const uint32_t token = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
    const bool exists = token < uint32_t(call.tokens);
    const Lane<LANES> lane = {call, exists ? int(token) : 0, int(threadIdx.x % LANES)};
    uint32_t *best = best_keys[threadIdx.x / LANES];

    float values[HELD];
    lane.load_logits(values);
    Scores scores = {call.router.routing.score, 0.0f, 1.0f};
    if (scores.kind == MOE_SOFTMAX && call.router.needs_all_scores())
        scores = lane.softmax(values);
    if (call.router.bias) {
        float bias[HELD];
        lane.template load<float>(call.router.bias, bias);
        scores.to_keys(values, bias);
    }
    const bool doubt = lane.in_doubt(best, lane.rank(values, best));
    lane.weigh(scores, best, exists && !doubt);

    for (uint32_t left = warp_ballot(exists && doubt && lane.lane == 0); left; left &= left - 1)
        call.route(shuffle(lane.token, __ffs(left) - 1));
}

template <int LANES>
moe_status launch_with(const moe_launch *launch, const RouteCall &call) {
    const auto blocks = unsigned(ceil_div(int64_t(call.tokens), THREADS / LANES));
    return enqueue(launch, route_sorted<LANES>, blocks, THREADS, 0, call);
}

int64_t accepts(void *, const moe_op *op) {
    const auto &args = args_of<moe_route_args>(op);
    const moe_routing &routing = args.routing;
    const int64_t tokens = args.logits.shape[0], experts = args.logits.shape[1];
    const bool usual = routing.groups == 1 && !routing.replay && routing.top_k <= MAX_TOP_K;
    const bool fits = experts <= WARP * HELD && tokens * WARP <= UINT32_MAX;
    const bool in_runs = experts % RUN == 0 && rows_aligned(args.bias, VECTOR_BYTES) &&
                         rows_aligned(args.logits, RUN * moe_dtype_bytes(args.logits.dtype));
    return usual && fits && in_runs ? 0 : MOE_DECLINE;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const RouteCall call = route_call_of(args_of<moe_route_args>(op), device_of(launch));
    if (call.router.experts <= 8 * HELD)
        return launch_with<8>(launch, call);
    if (call.router.experts <= 16 * HELD)
        return launch_with<16>(launch, call);
    return launch_with<WARP>(launch, call);
}

} // namespace

moe_kernel portable_route_sorted = {"portable.sorted", sizeof(moe_route_args), accepts, run};
