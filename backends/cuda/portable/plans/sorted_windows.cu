/* plan_sorted for many slots, where scattering the words of row_of_slot would take too long.
 *
 * In the first launch a block takes a tile of the places. It writes their rows' maps, and lists
 * their slots and rows by window of the slots. In the second a block collects a window from all the
 * tiles in shared memory, and writes it in order. */
#include "../kernels.h"
#include "../search.cuh"
#include "../segments.cuh"
#include "sorted.cuh"

namespace {

constexpr int THREADS = 512, STEPS = 8, TILE = STEPS * THREADS;

struct Windows {
    Sort sort;
    uint32_t tiles;
    int count, shift; /* at most THREADS; and log2 of their slots */
    int piece_shift;  /* likewise, of the part of one that a block has room for */
    uint2 *list;      /* slots and their rows */
    int32_t *ends;    /* [tiles][count]: where each window ends in a tile of the list */
};

/* For some blocks, which have a lane or more for each expert and one more. Those take the rows that
 * an expert does not fill, and the rows after the last expert's. */
DEVICE void clear_padding(const Sort &sort, uint32_t block, uint32_t blocks) {
    const uint32_t warp = block * (THREADS / WARP) + warp_id();
    const uint32_t groups = sort.experts / WARP + 1, turns = blocks * (THREADS / WARP) / groups;
    const auto expert = int(warp % groups * WARP + lane_id());
    Span unused = {0, 0};
    if (expert < sort.experts)
        unused = {sort.stretch_of(expert).end_row(), sort.rows_of(expert).end};
    else if (expert == sort.experts)
        unused = {expert > 0 ? sort.rows_of(expert - 1).end : sort.stretch_of(0).end_row(),
                  sort.rows};
    if (warp / groups < turns)
        share_spans(unused.begin, least(unused.end, sort.rows), warp / groups, turns,
                    [&](uint32_t row) { sort.set_row(row, -1); });
}

DEVICE void list_tile(const Windows &windows, uint32_t tile) {
    __shared__ uint32_t counts[THREADS];
    __shared__ uint2 sorted[TILE];
    const Sort &sort = windows.sort;
    const uint32_t begin = tile * TILE + warp_id() * STEPS * WARP;
    const uint32_t end = least(begin + STEPS * WARP, sort.slots);
    const auto place = [&](int i) { return begin + i * WARP + lane_id(); };
    int64_t entries[STEPS];
    sort.order.get_all(entries, [&](int i) { return least(place(i), sort.slots - 1); });
    int known = -1;
    Stretch stretch = {};
    search_run(
        begin, end, sort.experts, [&](int expert) { return sort.ends.get(expert); },
        [&](uint32_t at, int expert) {
            if (expert != known)
                stretch = sort.stretch_of(known = expert);
            sorted[at % TILE].y = stretch.row_at(int(at));
        });
    counts[threadIdx.x] = 0;
    __syncthreads();

    int slots[STEPS], rows[STEPS];
    uint32_t ranks[STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
        rows[i] = place(i) < end ? int(sorted[place(i) % TILE].y) : -1;
        slots[i] = checked_index(rows[i] < 0 ? -1 : entries[i], sort.slots, sort.fault);
        sort.set_row(rows[i], slots[i]);
        ranks[i] = slots[i] < 0 ? 0 : atomicAdd(&counts[slots[i] >> windows.shift], 1u);
    }
    __syncthreads();
    const uint32_t count = counts[threadIdx.x];
    const Scan<uint32_t> start = block_scan(count);
    counts[threadIdx.x] = start.before;
    if (int(threadIdx.x) < windows.count)
        windows.ends[tile * windows.count + threadIdx.x] = int(start.before + count);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < STEPS; i++)
        if (slots[i] >= 0)
            sorted[counts[slots[i] >> windows.shift] + ranks[i]] = make_uint2(slots[i], rows[i]);
    __syncthreads();
#pragma unroll 4
    for (uint32_t at = threadIdx.x; at < start.total; at += THREADS)
        windows.list[tile * TILE + at] = sorted[at];
}

__global__ void __launch_bounds__(THREADS, 2) plan_sorted_list(Windows windows) {
    await_earlier_kernels();
    if (blockIdx.x < windows.tiles)
        list_tile(windows, blockIdx.x);
    else
        clear_padding(windows.sort, blockIdx.x - windows.tiles, gridDim.x - windows.tiles);
}

__global__ void __launch_bounds__(THREADS) plan_sorted_collect(Windows windows) {
    __shared__ Segments<THREADS> segments;
    int *rows = reinterpret_cast<int *>(dynamic_shared());
    const uint32_t origin = blockIdx.x << windows.piece_shift;
    const uint32_t slots = least(windows.sort.slots - origin, 1u << windows.piece_shift);
    for (uint32_t at = threadIdx.x; at < slots; at += THREADS)
        rows[at] = -1;
    await_earlier_kernels();
    bool twice = false;
#pragma unroll 1
    for (uint32_t tile = 0; tile < windows.tiles; tile += THREADS) {
        const uint32_t entries = segments.take(
            windows.ends, windows.count, int(origin >> windows.shift), tile, windows.tiles, TILE);
#pragma unroll 1
        for (uint32_t first = threadIdx.x; first < entries; first += TILE) {
            const auto number = [&](int i) { return first + i * THREADS; };
            int holders[STEPS];
            segments.find(number, least(windows.tiles - tile, THREADS), holders);
            uint2 listed[STEPS];
#pragma unroll
            for (int i = 0; i < STEPS; i++)
                listed[i] = number(i) < entries
                                ? windows.list[segments.shifts[holders[i]] + number(i)]
                                : make_uint2(~0u, 0);
#pragma unroll
            for (const uint2 entry : listed)
                if (entry.x - origin < slots)
                    twice |= atomicExch(&rows[entry.x - origin], int(entry.y)) != -1;
        }
    }
    if (twice)
        raise_fault(windows.sort.fault);
    __syncthreads();
#pragma unroll 4
    for (uint32_t at = threadIdx.x; at < slots; at += THREADS)
        windows.sort.row_of_slot[origin + at] = rows[at];
}

Windows windows_of(const moe_op *op, const gpu_device &device) {
    const Sort sort = sort_of(args_of<moe_plan_sorted_args>(op), device);
    const int64_t slots = sort.slots;
    constexpr int OTHER_BYTES = 8 << 10;
    const int room = log2_of((device.shared_bytes - OTHER_BYTES) / int(sizeof(int)));
    int shift = log2_of(TILE);
    while (slots > int64_t(THREADS) << shift)
        shift++;
    return {sort,
            uint32_t(ceil_div(slots, TILE)),
            int(ceil_div(slots, 1 << shift)),
            shift,
            least(shift, room),
            nullptr,
            nullptr};
}

int64_t accepts(void *device, const moe_op *op) {
    constexpr int64_t MANY_SLOTS = 6000; /* for each processor */
    const Windows windows = windows_of(op, device_of(device));
    if (windows.sort.slots < MANY_SLOTS * device_of(device).processors)
        return MOE_DECLINE;
    return windows.tiles * int64_t(TILE * sizeof(uint2) + windows.count * sizeof(int32_t));
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    Windows windows = windows_of(op, device_of(launch));
    windows.list = static_cast<uint2 *>(moe_address(launch->scratch));
    windows.ends = reinterpret_cast<int32_t *>(windows.list + int64_t(windows.tiles) * TILE);
    const int64_t slots = windows.sort.slots;
    const int64_t clearing =
        most(windows.sort.experts / THREADS + 1,
             least(ceil_div(int64_t(windows.sort.rows), TILE), device_of(launch).processors / 2));
    const moe_status status =
        enqueue(launch, plan_sorted_list, unsigned(windows.tiles + clearing), THREADS, 0, windows);
    if (status != MOE_OK)
        return status;
    return enqueue(launch, plan_sorted_collect, unsigned(ceil_div(slots, 1 << windows.piece_shift)),
                   THREADS, sizeof(int) << windows.piece_shift, windows);
}

} // namespace

moe_kernel portable_plan_sorted_windows = {"portable.windows", sizeof(moe_plan_sorted_args),
                                           accepts, run};
