/* layer and experts for small batches, in two launches: the logits, and all the rest. */
#include "decode.cuh"
#include "skinny.cuh"
#include "tensor_map.cuh"

namespace {

/* Past BOX tokens an expert may need its weights more than once, and many rows crowd L2. The GEMM
 * then wins with more multiply-adds than this, or with over BOX rows an expert on average. */
constexpr int64_t MOST_ARITHMETIC = int64_t(16) << 30;
constexpr int MOST_TOKENS = 256;
constexpr int MOST_WIDTH = 1 << 20; /* keeps the counters within 32 bits */

/* The columns of a stage that are on their way to each block. The usual 48 KB fill memory's pipe.
 * More would only queue, and hold up the counters and the inputs. */
constexpr int FEW_FLYING = 2 * BOX, USUAL_FLYING = 3 * BOX, MANY_FLYING = 4 * BOX;
constexpr int TICKET_STAGES = 2; /* at least, so that tickets are not a bottleneck */
constexpr int NARROWEST_TILE = 16;

/* Hands out scratch, or with no base only counts it. */
struct Scratch {
    static constexpr int ALIGNMENT = 256;
    uintptr_t base = 0;
    int64_t bytes = 0;

    template <class T>
    T *take(int64_t count) {
        T *taken = reinterpret_cast<T *>(base + bytes);
        bytes += ceil_div(count * int64_t(sizeof(T)), ALIGNMENT) * ALIGNMENT;
        return taken;
    }
};

/* ---- The calls that it takes ---- */

int64_t top_k_of(const moe_experts_args &args) {
    return args.ids.rank == 2 ? args.ids.shape[1] : 0;
}
int64_t top_k_of(const moe_layer_args &args) { return args.routing.top_k; }

bool can_route(const moe_experts_args &) { return true; }
bool can_route(const moe_layer_args &args) {
    return args.routing.top_k <= WARP && args.router.shape[0] <= MOST_EXPERTS &&
           skinny_operand(args.router);
}

bool streamable(const moe_tensor &weight) {
    return moe_elements(&weight) > 0 && weight.shape[0] <= MOST_LOCAL_EXPERTS &&
           mappable(as_stored(weight)) && weight.shape[1] % CHUNK == 0 &&
           weight.shape[2] % CHUNK == 0 && weight.shape[1] <= MOST_WIDTH;
}

template <class Args>
bool fits(const gpu_device &device, const Args &args) {
    const moe_maps &maps = args.maps;
    const bool keeps_nothing = !moe_present(&args.h) && !moe_present(&maps.offsets) &&
                               !moe_present(&maps.row_of_slot) && !moe_present(&maps.slot_of_row) &&
                               !moe_present(&maps.token_of_row);
    const moe_tensor &w1 = args.params.w1, &w2 = args.params.w2;
    const int64_t tokens = args.x.shape[0], slots = tokens * top_k_of(args);
    if (!is_hopper(&device) || !keeps_nothing || tokens > MOST_TOKENS || slots == 0 ||
        slots > MOST_SLOTS || !streamable(w1) || !streamable(w2))
        return false;
    const int64_t arithmetic = slots * (w1.shape[1] + w2.shape[2]) * w2.shape[1];
    return (tokens <= BOX || (slots <= BOX * w1.shape[0] && arithmetic <= MOST_ARITHMETIC)) &&
           skinny_operand(args.x) && rows_aligned(args.out, VECTOR_BYTES) && can_route(args);
}

/* ---- The kernels' arguments ---- */

int most_groups(const Decode &call) { return least(call.tokens * call.top_k, call.local_experts); }

/* The width with which `groups` experts give the blocks about the same number of tiles each. */
int even_tile_columns(int columns, int groups, int blocks) {
    const int64_t rounds = ceil_div(int64_t(groups) * ceil_div(columns, BOX), blocks);
    const int64_t tiles = rounds * blocks / groups;
    return most(int(ceil_div(columns / THREAD_COLUMNS, tiles)) * THREAD_COLUMNS, NARROWEST_TILE);
}

Projection projection_of(const Decode &call, const moe_tensor &weight, const moe_tensor &bias,
                         int blocks) {
    Projection projection = {};
    projection.bias = rows_of<const uint16_t>(bias);
    projection.transposed = weight.stride[2] != 1;
    projection.depth = int(weight.shape[2]);
    projection.stages = ceil_div(projection.depth, STAGE_DEPTH);
    projection.columns = int(weight.shape[1]);
    projection.tile_columns =
        projection.transposed ? BOX
                              : even_tile_columns(projection.columns, most_groups(call), blocks);
    projection.ticket_columns =
        projection.tile_columns * ceil_div(TICKET_STAGES, projection.stages);
    projection.tiles = ceil_div(projection.columns, projection.tile_columns);
    projection.tickets = ceil_div(projection.columns, projection.ticket_columns);
    return projection;
}

/* If w2's tiles are long, the last few blocks must keep memory busy alone. If they nearly fit in
 * the rings, and every expert's a comes at once, it matters more that the counters get through. */
int down_flying(const Decode &call, int blocks) {
    const auto &[up, down] = call.projections;
    if (down.stages > MOST_STAGES)
        return MANY_FLYING;
    const int64_t groups = most_groups(call);
    const bool waits = groups * up.tiles <= blocks &&
                       groups * down.tiles * down.stages <= 2 * blocks * call.ring_stages;
    return waits ? FEW_FLYING : USUAL_FLYING;
}

int stages_of(int flying, const Decode &call, const Projection &projection) {
    return least((flying + projection.tile_columns / 2) / projection.tile_columns,
                 call.ring_stages);
}

CUtensorMap map_of(MapMaker &maps, const moe_tensor &weight, const Projection &projection) {
    if (projection.transposed)
        return maps.stack(moe_transposed(weight), {BOX / 2, STAGE_DEPTH});
    return maps.paired(weight, projection.concatenated, projection.tile_columns / 2);
}

/* All but the maps of the weights. */
struct Launch {
    SkinnyProduct first = {};
    Decode call = {};

    template <class Args>
    Launch(const gpu_device &device, const Args &args, Scratch &scratch) {
        call.tokens = int(args.x.shape[0]);
        call.top_k = int(top_k_of(args));
        call.local_experts = int(args.params.w1.shape[0]);
        call.experts =
            moe_present(&args.expert_map) ? int(args.expert_map.shape[0]) : call.local_experts;
        call.activation = args.activation;
        call.out = rows_of<uint16_t>(args.out);
        call.ids = ints_of(args.ids);
        call.expert_map = ints_of(args.expert_map);
        call.weights = data_of<float>(args.weights);
        call.counts = data_of<int32_t>(args.maps.counts);
        call.fault = device.fault;
        call.stage_rows = least(ceil_div(call.tokens, 8) * 8, BOX);
        call.stage_bytes = STAGE_BOXES * (call.stage_rows * BOX_ROW_BYTES + BOX_BYTES);
        call.ring_stages = least(RING_BYTES / call.stage_bytes, MOST_STAGES);
        call.counters = scratch.take<DecodeCounters>(1);

        set_projections(device, args.x, args.params, scratch);
        if constexpr (std::is_same_v<Args, moe_layer_args>)
            set_router(device, args, scratch);
        first.counters = reinterpret_cast<uint32_t *>(call.counters);
        first.counter_count =
            int(offsetof(DecodeCounters, up_rows) / sizeof(uint32_t)) + call.local_experts;
    }

    void set_projections(const gpu_device &device, const moe_tensor &x, const moe_params &params,
                         Scratch &scratch) {
        auto &[up, down] = call.projections;
        up = projection_of(call, params.w1, params.b1, device.processors);
        down = projection_of(call, params.w2, params.b2, device.processors);
        up.flying_stages = stages_of(USUAL_FLYING, call, up);
        down.flying_stages = stages_of(down_flying(call, device.processors), call, down);
        const int64_t slots = int64_t(call.tokens) * call.top_k;
        up.concatenated = call.activation.gate_layout == MOE_GATE_CONCATENATED;
        up.input = rows_of<const uint16_t>(x);
        up.input_ratio = uint32_t(ceil_div(int64_t(1) << 31, call.top_k));
        up.output = {scratch.take<uint16_t>(slots * down.depth), down.depth};
        down.input = {up.output.data, up.output.stride};
        down.input_ratio = 1u << 31;
        down.output = {scratch.take<uint16_t>(slots * down.columns), down.columns};
    }

    /* Without this, the first kernel only zeroes the counters. */
    void set_router(const gpu_device &device, const moe_layer_args &args, Scratch &scratch) {
        first = skinny_product(args.x, args.router, args.router_bias, {});
        first.runs = least(ceil_div(first.in, SKINNY_RUN), MOST_LOGIT_RUNS);
        first.out = {scratch.take<float>(int64_t(first.runs) * call.tokens * call.experts),
                     call.experts};
        call.logit_parts = first.out.data;
        call.logit_runs = first.runs;
        call.router = router_of(args.routing, args.bias, call.experts, device);
        call.logits = rows_of<float>(args.logits);
        if (!moe_present(&args.ids))
            call.ids = {scratch.take<int32_t>(call.tokens * call.top_k), false};
        if (!moe_present(&args.weights))
            call.weights = scratch.take<float>(call.tokens * call.top_k);
    }
};

template <class Args>
int64_t accepts(void *device, const moe_op *op) {
    if (!fits(device_of(device), args_of<Args>(op)))
        return MOE_DECLINE;
    Scratch scratch;
    Launch(device_of(device), args_of<Args>(op), scratch);
    return scratch.bytes;
}

template <class Args>
moe_status run(const moe_launch *launch, const moe_op *op) {
    const Args &args = args_of<Args>(op);
    Scratch scratch = {reinterpret_cast<uintptr_t>(moe_address(launch->scratch))};
    auto [first, call] = Launch(device_of(launch), args, scratch);
    auto &[up, down] = call.projections;
    MapMaker maps(launch);
    up.map = map_of(maps, args.params.w1, up);
    down.map = map_of(maps, args.params.w2, down);
    moe_status status = maps.finish(launch->error);
    if (status == MOE_OK)
        status = enqueue_skinny(launch, first, args.x.dtype);
    if (status != MOE_OK)
        return status;
    const size_t ring_bytes = most(size_t(call.ring_stages) * call.stage_bytes, sizeof(PlanMemory));
    return enqueue(launch, args.x.dtype == MOE_BF16 ? decode<bf16> : decode<f16>,
                   device_of(launch).processors, DECODE_THREADS, ring_bytes + RING_ALIGNMENT, call);
}

} // namespace

const moe_kernel sm90_experts_decode = {"sm90.decode", sizeof(moe_experts_args),
                                        accepts<moe_experts_args>, run<moe_experts_args>};
const moe_kernel sm90_layer_decode = {"sm90.decode", sizeof(moe_layer_args),
                                      accepts<moe_layer_args>, run<moe_layer_args>};
