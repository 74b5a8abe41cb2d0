/* The maps of a reordering of runs of rows, in one launch. Each block works out for itself where
 * every chunk starts, before and after; then it maps a run of the rows, by binary search wherever a
 * thread's rows leave a chunk. */
#include "elements.cuh"
#include "kernels.h"
#include "warp.cuh"

namespace {

constexpr int THREADS = 512;

struct Chunks {
    AnyInts sizes, order;
    int32_t *destination, *source;
    int *scratch;
    int count, rows;
    uint32_t *fault;
};

/* Each has `count` entries. */
struct Tables {
    static constexpr int COUNT = 3;
    int *old_starts; /* by chunk */
    int *new_starts; /* by place in the order */
    int *places;     /* by chunk */
};

/* Writes the sum of the sizes before each entry, and returns that of them all. A warp takes
 * consecutive entries, and leaves their sizes in `starts` at first. */
template <class Size>
DEVICE int64_t write_starts(AnyInts entries, uint32_t count, int *starts, Size size_for) {
    constexpr int BATCH = 4;
    const uint32_t share = ceil_div(count, THREADS) * WARP;
    const uint32_t begin = warp_id() * share, end = least(begin + share, count);
    int64_t own = 0;
#pragma unroll 1
    for (uint32_t first = begin + lane_id(); first < end; first += BATCH * WARP) {
        int64_t values[BATCH];
        entries.get_all(values, [&](int i) { return least(first + i * WARP, end - 1); });
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (const uint32_t at = first + i * WARP; at < end)
                own += starts[at] = size_for(int(at), values[i]);
    }
    const Scan<int64_t> scan = block_scan<THREADS>(own);
    auto before = uint32_t(shuffle(scan.before, 0));
#pragma unroll 1
    for (uint32_t first = begin; first < end; first += WARP) {
        const uint32_t at = first + lane_id(), size = at < end ? starts[at] : 0;
        const uint32_t through = before + warp_scan(size);
        if (at < end)
            starts[at] = int(through - size);
        before = shuffle(through, WARP - 1);
    }
    return scan.total;
}

/* Returns the rows in chunks, or -1 if the sizes or the order are wrong. */
DEVICE int fill_tables(const Chunks &call, const Tables &tables) {
    bool wrong = false;
    const auto checked = [&](int64_t value, int64_t largest) {
        wrong |= value < 0 || value > largest;
        return value < 0 || value > largest ? 0 : int(value);
    };
    const int64_t total =
        write_starts(call.sizes, call.count, tables.old_starts, [&](int chunk, int64_t size) {
            tables.places[chunk] = -1;
            return checked(size, call.rows);
        });
    __syncthreads();
    write_starts(call.order, call.count, tables.new_starts, [&](int place, int64_t entry) {
        const int chunk = checked(entry, call.count - 1);
        wrong |= atomicExch(&tables.places[chunk], place) != -1;
        const uint32_t end = chunk + 1 < call.count ? tables.old_starts[chunk + 1] : total;
        return int(end - tables.old_starts[chunk]);
    });
    return __syncthreads_or(wrong) || total > call.rows ? -1 : int(total);
}

/* Writes map[row] = row + shift_of(the chunk among `starts` that holds it), for the block's rows.
 */
template <class Shift>
DEVICE void write_map(const Chunks &call, int total, const int *starts, int32_t *map,
                      Shift shift_of) {
    const uint32_t share = ceil_div(uint32_t(call.rows), gridDim.x * THREADS) * WARP;
    const uint32_t begin = (blockIdx.x * (THREADS / WARP) + warp_id()) * share;
    const uint32_t end = least(begin + share, uint32_t(call.rows));
    int chunk_end = total < 0 ? INT32_MAX : 0, shift = 0;
    for (uint32_t at = begin + lane_id(); at < end; at += WARP) {
        const int row = int(at);
        if (row >= chunk_end) {
            const int next = count_while(call.count, [&](int i) { return starts[i] <= row; });
            shift = row < total ? shift_of(next - 1) : 0;
            chunk_end = row >= total ? INT32_MAX : next < call.count ? starts[next] : total;
        }
        map[row] = total < 0 ? -1 : row + shift;
    }
}

__global__ void __launch_bounds__(THREADS) plan_chunks(Chunks call) {
    await_earlier_kernels();
    const int64_t count = call.count;
    int *memory = call.scratch ? call.scratch + blockIdx.x * Tables::COUNT * count
                               : reinterpret_cast<int *>(dynamic_shared());
    const Tables tables = {memory, memory + count, memory + 2 * count};
    const int total = fill_tables(call, tables);
    if (total < 0 && threadIdx.x == 0)
        raise_fault(call.fault);

    write_map(call, total, tables.old_starts, call.destination, [&](int chunk) {
        return tables.new_starts[tables.places[chunk]] - tables.old_starts[chunk];
    });
    write_map(call, total, tables.new_starts, call.source, [&](int place) {
        return tables.old_starts[call.order.get(place)] - tables.new_starts[place];
    });
}

int64_t table_bytes(const moe_plan_chunks_args &args) {
    return Tables::COUNT * args.sizes.shape[0] * int64_t(sizeof(int));
}

/* A block's tables lie in shared memory if they fit beside its sums, and else in scratch. */
bool fits_shared(const moe_plan_chunks_args &args, const gpu_device &device) {
    return table_bytes(args) + THREADS * int64_t(sizeof(int64_t)) <= device.shared_bytes;
}

/* No more blocks than leave each as many rows to map as chunks to read. */
int64_t block_count(const moe_plan_chunks_args &args, const gpu_device &device) {
    const int64_t blocks = args.source.shape[0] / most(args.sizes.shape[0], THREADS);
    return most(least(blocks, device.processors), 1);
}

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_plan_chunks_args>(op);
    return fits_shared(args, device_of(device))
               ? 0
               : table_bytes(args) * block_count(args, device_of(device));
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_plan_chunks_args>(op);
    const bool shared = fits_shared(args, device_of(launch));
    const Chunks call = {ints_of(args.sizes),
                         ints_of(args.order),
                         data_of<int32_t>(args.destination),
                         data_of<int32_t>(args.source),
                         shared ? nullptr : static_cast<int *>(moe_address(launch->scratch)),
                         int(args.sizes.shape[0]),
                         int(args.source.shape[0]),
                         device_of(launch).fault};
    return enqueue(launch, plan_chunks, unsigned(block_count(args, device_of(launch))), THREADS,
                   shared ? table_bytes(args) : 0, call);
}

} // namespace

moe_kernel portable_plan_chunks = {"portable.search", sizeof(moe_plan_chunks_args), accepts, run};
