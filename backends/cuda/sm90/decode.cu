/* layer and experts for small batches, in two launches: the logits, and all the rest. */
#include "decode.cuh"

namespace {

/* Every block routes every token, and every unit reads its inputs again. Past these limits that
 * costs more than the launches that it saves, about 8 us. */
constexpr int MOST_TOKENS = 16, MOST_LOGITS = 32 << 10;
constexpr int64_t MOST_WEIGHTS = 256 << 20; /* of w2, in as many experts as the batch can reach */
constexpr int MOST_WIDTH = 1 << 20;         /* keeps offsets into a within 32 bits */
constexpr int SCRATCH_ALIGNMENT = 256;

template <class T>
__global__ __maxnreg__(DECODE_REGISTERS) void decode(const __grid_constant__ Decode call) {
    await_earlier_kernels();
    Decoder<T>{call, *reinterpret_cast<DecodeShared *>(dynamic_shared())}.run();
}

Stack stack_of(const moe_tensor &w) {
    return {data_of<const uint16_t>(w), w.stride[0], w.stride[1]};
}

/* A call of layer or experts, with its scratch laid out: the counters, a, and the logits' parts. */
struct Launch {
    Decode call = {};
    int32_t dtype;
    bool fits;

    template <class Args>
    Launch(const gpu_device &device, const Args &args, int64_t top_k) : dtype(args.x.dtype) {
        const moe_params &params = args.params;
        const moe_maps &maps = args.maps;
        call.tokens = int(args.x.shape[0]);
        call.top_k = int(top_k);
        call.hidden = int(args.x.shape[1]);
        call.width = int(params.w2.shape[2]);
        call.local_experts = int(params.w1.shape[0]);
        call.experts =
            moe_present(&args.expert_map) ? int(args.expert_map.shape[0]) : call.local_experts;
        call.x = rows_of<const uint16_t>(args.x);
        call.b1 = rows_of<const uint16_t>(params.b1);
        call.b2 = rows_of<const uint16_t>(params.b2);
        call.w1 = stack_of(params.w1);
        call.w2 = stack_of(params.w2);
        call.out = rows_of<uint16_t>(args.out);
        call.activation = args.activation;
        call.ids = ints_of(args.ids);
        call.expert_map = ints_of(args.expert_map);
        call.weights = data_of<float>(args.weights);
        call.counts = data_of<int32_t>(maps.counts);
        call.block_units =
            int(ceil_div(int64_t(call.hidden), UNIT_WEIGHT_ROWS * device.processors));
        call.fault = device.fault;

        const bool keeps_nothing = !moe_present(&args.h) && !moe_present(&maps.offsets) &&
                                   !moe_present(&maps.row_of_slot) &&
                                   !moe_present(&maps.slot_of_row) &&
                                   !moe_present(&maps.token_of_row);
        fits = is_hopper(&device) && keeps_nothing && call.tokens <= MOST_TOKENS && slots() > 0 &&
               top_k <= MOST_SLOTS && slots() <= MOST_SLOTS &&
               most(call.hidden, call.width) <= MOST_WIDTH &&
               int64_t(least(slots(), call.local_experts)) * call.hidden * call.width <=
                   MOST_WEIGHTS &&
               skinny_operand(args.x) && skinny_operand(params.w1) && skinny_operand(params.w2);
    }

    int slots() const { return call.tokens * call.top_k; }
    int logits() const { return call.logit_runs ? call.tokens * call.experts : 0; }
    int64_t a_bytes() const {
        return ceil_div(int64_t(slots()) * call.width * ELEMENT_BYTES, SCRATCH_ALIGNMENT) *
               SCRATCH_ALIGNMENT;
    }

    size_t shared_bytes() const {
        return sizeof(DecodeShared) +
               sizeof(float) * most(logits(), slots() * call.block_units * UNIT_WEIGHT_ROWS);
    }

    int64_t scratch_bytes(const gpu_device &device) const {
        if (!fits || shared_bytes() > size_t(device.shared_bytes))
            return MOE_DECLINE;
        return SCRATCH_ALIGNMENT + a_bytes() + int64_t(sizeof(float)) * call.logit_runs * logits();
    }

    /* Without logits to compute, the first kernel only zeroes the counters. */
    moe_status run(const moe_launch *launch, SkinnyProduct first) {
        char *scratch = static_cast<char *>(moe_address(launch->scratch));
        first.counters = call.counters = reinterpret_cast<uint2 *>(scratch);
        first.runs = most(call.logit_runs, 1);
        call.a = reinterpret_cast<uint16_t *>(scratch + SCRATCH_ALIGNMENT);
        if (call.logit_runs) {
            first.out = {reinterpret_cast<float *>(scratch + SCRATCH_ALIGNMENT + a_bytes()),
                         call.experts};
            call.logit_parts = first.out.data;
        }
        const moe_status status = enqueue_skinny(launch, first, dtype);
        if (status != MOE_OK)
            return status;
        return enqueue(launch, dtype == MOE_BF16 ? decode<bf16> : decode<f16>,
                       device_of(launch).processors, DECODE_THREADS, shared_bytes(), call);
    }
};

Launch experts_launch(const gpu_device &device, const moe_experts_args &args) {
    return {device, args, args.ids.rank == 2 ? args.ids.shape[1] : 0};
}

Launch layer_launch(const gpu_device &device, const moe_layer_args &args) {
    Launch launch(device, args, args.routing.top_k);
    Decode &call = launch.call;
    launch.fits = launch.fits && call.top_k <= WARP && skinny_operand(args.router) &&
                  call.tokens * call.experts <= MOST_LOGITS;
    if (!launch.fits)
        return launch;
    /* As many runs as let every warp load its weights in one batch, unless adding them up takes
     * longer. */
    call.logit_runs = most(least(ceil_div(call.hidden, SKINNY_WARPS * BATCH),
                                 MOST_LOGITS / 4 / (call.tokens * call.experts)),
                           1);
    call.router = router_of(args.routing, args.bias, call.experts, device);
    call.logits = rows_of<float>(args.logits);
    return launch;
}

int64_t accepts_experts(void *device, const moe_op *op) {
    return experts_launch(device_of(device), args_of<moe_experts_args>(op))
        .scratch_bytes(device_of(device));
}

moe_status run_experts(const moe_launch *launch, const moe_op *op) {
    return experts_launch(device_of(launch), args_of<moe_experts_args>(op)).run(launch, {});
}

int64_t accepts_layer(void *device, const moe_op *op) {
    return layer_launch(device_of(device), args_of<moe_layer_args>(op))
        .scratch_bytes(device_of(device));
}

moe_status run_layer(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_layer_args>(op);
    return layer_launch(device_of(launch), args)
        .run(launch, skinny_product(args.x, args.router, args.router_bias, {}));
}

} // namespace

const moe_kernel sm90_experts_decode = {"sm90.decode", sizeof(moe_experts_args), accepts_experts,
                                        run_experts};
const moe_kernel sm90_layer_decode = {"sm90.decode", sizeof(moe_layer_args), accepts_layer,
                                      run_layer};
