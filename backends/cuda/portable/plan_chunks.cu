/* The maps of a reordering of runs of rows, in one launch. Each block works out for itself where
 * every chunk starts, before and after; then a thread finds each row's chunk by binary search. */
#include "elements.cuh"
#include "kernels.h"
#include "warp.cuh"

namespace {

constexpr int THREADS = 512;

/* A block's tables lie in shared memory up to this size, and in scratch beyond it. */
constexpr int64_t MAX_SHARED_BYTES = 32 << 10;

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

/* Writes the sum of the sizes before each chunk, and returns that of them all. */
template <class Size>
DEVICE int64_t write_starts(int count, int *starts, Size size_at) {
    int64_t total = 0;
    for (int64_t first = 0; first < count; first += THREADS) {
        const int64_t at = first + threadIdx.x;
        const Scan<int64_t> scan = block_scan<THREADS, int64_t>(at < count ? size_at(at) : 0);
        if (at < count)
            starts[at] = int(total + scan.before);
        total += scan.total;
    }
    return total;
}

/* Returns the rows in chunks, or -1 if the sizes or the order are wrong. */
DEVICE int fill_tables(const Chunks &call, const Tables &tables) {
    bool wrong = false;
    const auto checked = [&](int64_t value, int64_t largest) {
        wrong |= value < 0 || value > largest;
        return value < 0 || value > largest ? 0 : value;
    };
    const auto size_of = [&](int64_t chunk) { return checked(call.sizes.get(chunk), call.rows); };
    const int64_t total = write_starts(call.count, tables.old_starts, [&](int64_t chunk) {
        tables.places[chunk] = -1;
        return size_of(chunk);
    });
    write_starts(call.count, tables.new_starts, [&](int64_t place) {
        const int64_t chunk = checked(call.order.get(place), call.count - 1);
        wrong |= atomicExch(&tables.places[chunk], int(place)) != -1;
        return size_of(chunk);
    });
    return block_scan<THREADS, int64_t>(wrong).total > 0 || total > call.rows ? -1 : int(total);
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

    for (int64_t at = blockIdx.x * THREADS + threadIdx.x; at < call.rows;
         at += gridDim.x * THREADS) {
        const int row = int(at);
        int destination = total < 0 ? -1 : row, source = destination;
        if (row < total) {
            const auto run_holding_row = [&](const int *starts) {
                return count_while(call.count, [&](int i) { return starts[i] <= row; }) - 1;
            };
            const int chunk = run_holding_row(tables.old_starts);
            const int place = run_holding_row(tables.new_starts);
            destination += tables.new_starts[tables.places[chunk]] - tables.old_starts[chunk];
            source += tables.old_starts[call.order.get(place)] - tables.new_starts[place];
        }
        call.destination[row] = destination;
        call.source[row] = source;
    }
}

int64_t table_bytes(const moe_plan_chunks_args &args) {
    return Tables::COUNT * args.sizes.shape[0] * int64_t(sizeof(int));
}

/* No more blocks than leave each as many rows to map as chunks to read. */
int64_t block_count(const moe_plan_chunks_args &args, const gpu_device &device) {
    const int64_t blocks = args.source.shape[0] / most(args.sizes.shape[0], THREADS);
    return most(least(blocks, 2 * device.processors), 1);
}

int64_t accepts(void *device, const moe_op *op) {
    const auto &args = args_of<moe_plan_chunks_args>(op);
    const int64_t bytes = table_bytes(args);
    return bytes <= MAX_SHARED_BYTES ? 0 : bytes * block_count(args, device_of(device));
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_plan_chunks_args>(op);
    const bool shared = table_bytes(args) <= MAX_SHARED_BYTES;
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
