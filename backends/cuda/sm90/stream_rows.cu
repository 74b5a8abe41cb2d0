/* matmul and matmul_act, where they are narrow or unaligned. "stream.rows" takes the calls that it
 * is expected to end soonest, and "stream.general" is for pinning.
 *
 * A block stays on its processor, and its warps meet at the barriers of a ring of stages:
 *
 *   12   math    shift the lines into place, multiply, and finish    math.cuh, finishes.cuh
 *    4   loads   go through the block's tiles, and fill the stages   tiles.cuh, loads.cuh
 */
#include "estimates/stream_rows_tiles.cuh"
#include "portable/products/padding.cuh"
#include "stream_rows/loads.cuh"
#include "stream_rows/math.cuh"

namespace stream_rows {
namespace {

constexpr int THREADS = MATH_THREADS + TEAM_THREADS;

/* These share out the 128 registers that a thread has at launch. */
constexpr int MATH_REGISTERS = 144, LOAD_REGISTERS = 80;

template <class T, class Finisher>
__global__ void __launch_bounds__(THREADS, 1)
    multiply_stream(const __grid_constant__ RowCall call,
                    const __grid_constant__ Finisher finisher) {
    if (threadIdx.x < MOST_STAGES) {
        notes().stages[threadIdx.x].loaded.init(TEAM_THREADS);
        notes().stages[threadIdx.x].consumed.init(MATH_WARPS);
    }
    const int warp = shuffle(warp_id(), 0);
    await_earlier_kernels();
    read_last_chunks(call);
    list_tiles(call);
    __syncthreads();
    if (warp < MATH_WARPS) {
        grow_registers<MATH_REGISTERS>();
        Math<T, Finisher>(call, finisher, warp).run();
    } else {
        shrink_registers<LOAD_REGISTERS>();
        Loads(call).run();
    }
}

bool needs_shift(const moe_tensor &stored, bool across, int64_t ups) {
    return across ? !rows_aligned(stored, VECTOR_BYTES) || ups % CHUNK != 0 : !in_vectors(stored);
}

Factor factor_of(const moe_tensor &stored, bool across, int64_t ups, uint32_t boxes,
                 uint32_t spills) {
    const Matrices all = matrices_of(stored);
    const auto lead = reinterpret_cast<uintptr_t>(all.first.data) % SECTOR_BYTES;
    const char *const origin = data_of<char>(stored) - lead;
    return {.origin = origin,
            .lead = uint32_t(lead / ELEMENT_BYTES),
            .stride = uint32_t(all.first.stride),
            .expert_stride = all.expert_bytes / ELEMENT_BYTES,
            .ups = uint32_t(ups),
            .box_chunks = int((ups ? HALF_BOX : BOX) / CHUNK * (across ? 1 : all.first.stride)),
            .step_chunks = int(BOX_CHUNKS * (across ? all.first.stride : 1)),
            .whole_chunks = int((all.end - origin) / VECTOR_BYTES),
            .last_elements = int((all.end - origin) % VECTOR_BYTES / ELEMENT_BYTES),
            .across = across,
            .shifted = needs_shift(stored, across, ups),
            .boxes = boxes,
            .spills = spills};
}

/* Whether its chunks, and those from a box or a step to the next, can be counted. */
bool is_countable(const moe_tensor &stored) {
    constexpr int64_t LONGEST_STRIDE = 1 << 22;
    const Matrices all = matrices_of(stored);
    return moe_elements(&stored) > 0 && all.first.stride <= LONGEST_STRIDE &&
           (all.end - data_of<char>(stored)) / VECTOR_BYTES < MOST_CHUNKS;
}

template <class Finisher>
class Call {
    using Args = typename Finisher::Args;
    static constexpr bool PAIRED = std::is_same_v<Finisher, Activating>;

    const gpu_device &device;
    const Args &given;
    const Workload work = Workload::of(given);
    const Shape shape = shape_of();

    Shape shape_of() const {
        const int width = int(work.width / (PAIRED ? 2 : 1));
        const bool across = is_transposed(given.w);
        return {.width = width,
                .paired = PAIRED,
                .across = across,
                .shifts_a = needs_shift(given.x, false, 0),
                .shifts_b = needs_shift(as_stored(given.w), across, PAIRED ? width : 0),
                .in_sectors = in_sectors(given.*Finisher::RESULT) && width % SECTOR == 0};
    }

    Args padded(const Tiling &tiling, Padding &padding) const {
        Args args = given;
        if (shape.shifts_a != tiling.shifts_a)
            padding.widen(args.x);
        if (shape.shifts_b != tiling.shifts_b)
            shape.has_split_lines() ? padding.widen_halves(args.w) : padding.widen(args.w);
        return args;
    }

    RowCall describe(const Args &args, const Tiling &tiling, const Memory &memory) const {
        const RowOperands operands = Finisher::Epilogue::operands_of(args);
        const moe_tensor &x = operands.x, &w = operands.w;
        const Runs runs = operands.runs(tiling.height);
        const int64_t tiles = int64_t(runs.limit) * tiling.pieces.count;
        const int64_t blocks = ceil_div(tiles, device.processors * MOST_TILES) * device.processors;
        return {.a = factor_of(x, false, 0, 0, memory.a_spills),
                .b = factor_of(as_stored(w), shape.across, PAIRED ? w.shape[1] / 2 : 0,
                               memory.b_boxes, memory.b_spills),
                .index = data_of<int32_t>(operands.index),
                .source_rows = int(x.shape[0]),
                .depth = int(work.depth),
                .bias = floats_of(operands.bias),
                .runs = runs,
                .pieces = tiling.pieces,
                .run_tiles = Divisor(tiling.pieces.count),
                .blocks = Divisor(least(tiles, blocks)),
                .stage_bytes = memory.stage_bytes,
                .ring_bytes = memory.stages * memory.stage_bytes,
                .image = memory.image,
                .fault = device.fault};
    }

  public:
    static bool can_take(const void *device, const Args &args) {
        return is_hopper(device) && is_16_bit(args.w) && Finisher::suits(args) &&
               Finisher::Epilogue::operands_of(args).rows() > 0 && is_countable(args.x) &&
               is_countable(as_stored(args.w));
    }

    Call(const void *device, const Args &args) : device(device_of(device)), given(args) {}

    /* Spares most calls the estimate. Short experts and small calls are the tiled loop's, and wide,
     * aligned ones the GEMM's. */
    bool may_suit() const {
        constexpr int64_t FEWEST_ROWS = 12, SHORT_DEPTH = 5 * BOX;
        constexpr double FEWEST_ELEMENTS = 1.5e6;
        return work.rows >= FEWEST_ROWS * work.experts &&
               double(work.rows * (work.width + work.depth)) + work.right.elements >
                   FEWEST_ELEMENTS &&
               (shape.shifts_a || shape.shifts_b || !work.results.aligned || work.width <= EDGE ||
                (!shape.in_sectors && work.depth <= SHORT_DEPTH));
    }

    Tilings tilings() const { return {device, work, shape}; }

    /* For the copies, which may be too large where the factors are not. */
    int64_t scratch_bytes(const Tiling &tiling) const {
        Padding padding(&device);
        const Args args = padded(tiling, padding);
        const int64_t runs = Finisher::Epilogue::operands_of(args).runs(tiling.height).limit;
        return can_take(&device, args) && runs * tiling.pieces.count <= INT32_MAX / 2
                   ? padding.bytes()
                   : MOE_DECLINE;
    }

    moe_status run(const moe_launch *launch) const {
        const Tiling tiling = tilings().best;
        const Memory memory(shape, tiling);
        Padding padding(&device, launch->scratch);
        const Args args = padded(tiling, padding);
        const RowCall call = describe(args, tiling, memory);
        if (const moe_status status = padding.enqueue_copies(launch))
            return status;
        return enqueue(launch,
                       args.x.dtype == MOE_BF16 ? multiply_stream<bf16, Finisher>
                                                : multiply_stream<f16, Finisher>,
                       call.blocks.value, THREADS, memory.bytes(), call,
                       Finisher(args, shape.width));
    }
};

template <class Finisher, bool ONLY_SUITED>
int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<typename Finisher::Args>(op);
    if (!Call<Finisher>::can_take(device, args))
        return MOE_DECLINE;
    const Call<Finisher> call(device, args);
    if (ONLY_SUITED && !call.may_suit())
        return MOE_DECLINE;
    const Tilings tilings = call.tilings();
    if (ONLY_SUITED && !tilings.beats(sm90_rival_microseconds(device, op)))
        return MOE_DECLINE;
    return call.scratch_bytes(tilings.best);
}

template <class Finisher>
moe_status run(const moe_launch *launch, const moe_op *op) {
    return Call<Finisher>(launch->device, args_of<typename Finisher::Args>(op)).run(launch);
}

template <class Finisher>
constexpr sm90_pair pair_of() {
    constexpr size_t SIZE = sizeof(typename Finisher::Args);
    return {{"stream.rows", SIZE, accepts<Finisher, true>, run<Finisher>},
            {"stream.general", SIZE, accepts<Finisher, false>, run<Finisher>}};
}

} // namespace
} // namespace stream_rows

const sm90_pair sm90_stream_matmul = stream_rows::pair_of<stream_rows::Storing>();
const sm90_pair sm90_stream_matmul_act = stream_rows::pair_of<stream_rows::Activating>();
