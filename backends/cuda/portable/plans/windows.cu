/* plan for any number of experts, which are cut into windows of up to PLAN_WINDOW.
 *
 * The first launch sorts each run of the slots by window, into a list. Then each window gets blocks
 * in proportion to its slots, so that no routing leaves the work to a few. They count its experts
 * in a second launch, and place its slots in a third. Where counts are rounded up, a launch between
 * those two sums the rows of each window.
 *
 * A window's slots lie far apart in row_of_slot. So where they are many, that map first holds their
 * places in the list, their rows are left there, and a last launch fetches them. */
#include "../kernels.h"
#include "../segments.cuh"
#include "maps.cuh"

namespace {

/* A word of the list is a slot, counted from its run's first, and below it a key of its window. */
constexpr int KEY_BITS = log2_of(PLAN_WINDOW);
constexpr uint32_t LONGEST_RUN = 1u << (32 - KEY_BITS);

/* Narrow windows make a short table, and few of them long segments of the list. */
constexpr int NARROWEST_SHIFT = 6, USUAL_WINDOWS = 128;
/* For each processor: beyond them, a launch that fetches the rows pays. */
constexpr int MANY_SLOTS = 2048;

struct Windows {
    PlanCall call;
    int count = 0, shift = NARROWEST_SHIFT; /* log2 of the experts in one */
    uint32_t runs = 0;
    Divisor run_length{1};
    bool fetches_rows = false;
    int least_blocks = 0; /* of a window */
    uint32_t *list = nullptr;
    int32_t *ends = nullptr;  /* [runs][count]: where each window ends in a run of the list */
    int32_t *table = nullptr; /* [blocks][1 << shift]: their counts */
    int32_t *rows = nullptr;  /* [count], with their padding; null unless counts are rounded */
};

/* ---- From the slots to the list ---- */

struct Listing {
    const Windows &windows;
    ItemRun run;

    DEVICE int keys() const { return windows.count; }

    template <int STEPS>
    DEVICE void read(Lane lane, Items<STEPS> &items) const {
        windows.call.source.read(lane, items);
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const uint32_t within = items.keys[i] & ((1 << windows.shift) - 1);
            items.words[i] = (items.words[i] - run.begin) << KEY_BITS | within;
            items.keys[i] >>= windows.shift;
        }
    }

    DEVICE uint32_t assign(uint32_t slot, uint32_t, int key, uint32_t place) const {
        if (slot != NO_ITEM && (key < 0 || windows.fetches_rows) && windows.call.row_of_slot)
            windows.call.row_of_slot[slot] = key < 0 ? -1 : int(place);
        return place;
    }

    template <int N>
    DEVICE void put(const uint2 (&sorted)[N]) const {
#pragma unroll
        for (const uint2 item : sorted)
            if (item.x != NO_ROW)
                windows.list[item.x] = item.y;
    }
};

template <int STEPS>
__global__ void __launch_bounds__(FILLING_THREADS, 1) plan_list(Windows windows) {
    await_earlier_kernels();
    const ItemRun run = ItemRun::cut(windows.call.slots, windows.run_length.value, blockIdx.x);
    const Listing pass = {windows, run};
    const bool one_tile = STEPS == 1 || windows.run_length.value <= STEPS * PLAN_THREADS;
    const int counted = one_tile ? 0 : count_run<STEPS>(pass, run);
    Sorter<STEPS, Listing> sorter(pass, run);
    const int count = one_tile ? sorter.count : counted;
    const int start = one_tile ? sorter.start.before : block_scan(count).before;
    if (int(threadIdx.x) < windows.count)
        windows.ends[blockIdx.x * windows.count + threadIdx.x] = start + count;
    sorter.finish(run.begin + start);
}

/* ---- From the list to the maps ---- */

/* Where a block stands. A window's slots are numbered in their order, through all the runs. */
struct Standing {
    int window;
    uint32_t first_block, end_block;
    int slots_before, slots, listed; /* in earlier windows, in this one and in all */
    Segments<PLAN_THREADS> segments; /* of the window, one in each run */

    /* For the whole block, in shared memory. */
    DEVICE void find(const Windows &windows) {
        const int own = int(threadIdx.x);
        uint32_t *ends = segments.ends;
        const int end = ends[own] =
            sum_columns<PLAN_THREADS>(windows.ends, windows.count, windows.runs, 0).total;
        __syncthreads();
        const int begin = own > 0 ? ends[own - 1] : 0, all = ends[windows.count - 1];
        const auto spare = int(gridDim.x) - windows.count * windows.least_blocks;
        const float share = __fdividef(float(spare), float(most(all, 1)));
        const auto blocks_before = [&](int number, int earlier) {
            const int extra = number == windows.count ? spare : int(float(earlier) * share);
            return uint32_t(number * windows.least_blocks + least(extra, spare));
        };
        const uint32_t first = blocks_before(own, begin), last = blocks_before(own + 1, end);
        if (own < windows.count && blockIdx.x >= first && blockIdx.x < last) {
            window = own;
            first_block = first;
            end_block = last;
            slots_before = begin;
            slots = end - begin;
            listed = all;
        }
        __syncthreads();
        segments.take(windows.ends, windows.count, window, 0, windows.runs,
                      windows.run_length.value);
    }
};

struct FromList : Placing {
    const Windows &windows;
    const Standing &standing;

    DEVICE FromList(const Windows &all, const Standing &own)
        : Placing{all.call, own.window << all.shift,
                  least(all.call.source.local_experts - (own.window << all.shift), 1 << all.shift),
                  blockIdx.x - own.first_block, own.end_block - own.first_block},
          windows(all), standing(own) {}

    DEVICE ItemRun run() const {
        return ItemRun::cut(standing.slots, ceil_div(uint32_t(standing.slots), blocks), block);
    }

    template <int STEPS>
    DEVICE void read(Lane lane, Items<STEPS> &items) const {
        int runs[STEPS];
        standing.segments.find([&](int i) { return lane[i]; }, lane.warp_has(0) ? windows.runs : 0,
                               runs);
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            items.words[i] =
                lane.has(i) ? windows.list[standing.segments.shifts[runs[i]] + lane[i]] : 0;
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            items.keys[i] = lane.has(i) ? int(items.words[i] % PLAN_WINDOW) : -1;
            items.words[i] = runs[i] * windows.run_length.value + (items.words[i] >> KEY_BITS);
        }
    }

    DEVICE uint32_t assign(uint32_t item, uint32_t slot, int key, uint32_t row) const {
        if (!windows.fetches_rows)
            return Placing::assign(item, slot, key, row);
        return give_row(item, key, row, [&](uint32_t own) {
            windows.list[standing.segments.shifts[windows.run_length.quotient(slot)] + item] = own;
        });
    }

    /* Thread k gets the slots of key k in the window's earlier blocks, and in all of them. */
    DEVICE Scan<int> read_table() const {
        return sum_columns<PLAN_THREADS>(windows.table + (standing.first_block << windows.shift),
                                         1 << windows.shift, blocks, block);
    }

    /* The rows of the earlier windows, and of all. */
    DEVICE Scan<int> rows_of_windows() const {
        if (call.packed())
            return {standing.slots_before, standing.listed};
        if (!windows.rows)
            return {first_expert * call.capacity, call.source.local_experts * call.capacity};
        const int rows = int(threadIdx.x) < windows.count ? windows.rows[threadIdx.x] : 0;
        return {block_scan(int(threadIdx.x) < standing.window ? rows : 0).total,
                block_scan(rows).total};
    }
};

template <int STEPS>
__global__ void __launch_bounds__(FILLING_THREADS, 1) plan_count_window(Windows windows) {
    __shared__ Standing standing;
    await_earlier_kernels();
    standing.find(windows);
    const FromList pass(windows, standing);
    const int count = count_run<STEPS>(pass, pass.run());
    if (threadIdx.x < 1u << windows.shift)
        windows.table[(blockIdx.x << windows.shift) + threadIdx.x] = count;
}

/* This and the next start only once the list is ready, since plan_count_window has waited for it.
 */
__global__ void __launch_bounds__(PLAN_THREADS) plan_round_window(Windows windows) {
    __shared__ Standing standing;
    standing.find(windows);
    await_earlier_kernels();
    const FromList pass(windows, standing);
    if (pass.block > 0)
        return;
    const int rows = block_scan(pass.rows_for(pass.read_table().total)).total;
    if (threadIdx.x == 0)
        windows.rows[standing.window] = rows;
}

template <int STEPS>
__global__ void __launch_bounds__(FILLING_THREADS, 1) plan_place_window(Windows windows) {
    __shared__ Standing standing;
    windows.call.write_slot_offsets();
    standing.find(windows);
    const FromList pass(windows, standing);
    Sorter<STEPS, FromList> sorter(pass, pass.run());
    await_earlier_kernels();
    const Scan<int> slots = pass.read_table(), rows = pass.rows_of_windows();
    const int first_row = rows.before + block_scan(pass.rows_for(slots.total)).before;
    pass.write_expert(first_row, slots.total);
    windows.call.write_end(rows.total);
    sorter.finish(uint32_t(first_row) + slots.before);
}

/* The slots of a block have their places in few lines of the list, which its cache then holds. */
constexpr int FETCHED = MOST_STEPS * PLAN_THREADS;
__global__ void __launch_bounds__(PLAN_THREADS) plan_fetch_rows(Windows windows) {
    await_earlier_kernels();
    const Lane lane(ItemRun::cut(windows.call.slots, FETCHED, blockIdx.x), MOST_STEPS);
    int32_t *const map = windows.call.row_of_slot + lane.first;
    int rows[MOST_STEPS];
#pragma unroll
    for (int i = 0; i < MOST_STEPS; i++)
        rows[i] = lane.has(i) ? map[i * WARP] : -1;
#pragma unroll
    for (int &row : rows)
        row = row < 0 ? -1 : int(windows.list[row]);
#pragma unroll
    for (int i = 0; i < MOST_STEPS; i++)
        if (lane.has(i))
            map[i * WARP] = rows[i];
}

/* ---- Launching ---- */

struct Job {
    Windows windows;
    unsigned blocks = 0; /* of the launches that follow the list's */
    int64_t scratch_bytes = 0;

    Job(const moe_op *op, const gpu_device &device, void *scratch)
        : windows{plan_call_of(args_of<moe_plan_args>(op), device)} {
        const PlanCall &call = windows.call;
        const int experts = most(call.source.local_experts, 1);
        while (windows.shift < KEY_BITS && experts > USUAL_WINDOWS << windows.shift)
            windows.shift++;
        windows.count = ceil_div(experts, 1 << windows.shift);
        windows.fetches_rows = call.row_of_slot && call.slots > MANY_SLOTS * device.processors;
        cut_runs(device);
        share_blocks(device);

        const auto take = [&](auto *&array, int64_t length) {
            constexpr int LINE = 256; /* apart, as a kernel reads some while others are written */
            const uintptr_t address = reinterpret_cast<uintptr_t>(scratch) + scratch_bytes;
            array = reinterpret_cast<std::decay_t<decltype(array)>>(address);
            scratch_bytes += ceil_div(length * int64_t(sizeof *array), LINE) * LINE;
        };
        take(windows.list, call.slots);
        take(windows.ends, int64_t(windows.runs) * windows.count);
        take(windows.table, int64_t(blocks) << windows.shift);
        if (call.align > 1 && call.capacity == 0)
            take(windows.rows, windows.count);
    }

    /* A processor gets a second block once the first has a whole tile. */
    static int64_t filling_blocks(int64_t work, const gpu_device &device) {
        const bool second = work > int64_t(device.processors) * MOST_STEPS * PLAN_THREADS;
        return least(device.processors * (1 + second), PLAN_THREADS);
    }

    /* Every later block reads all the ends, so runs are short only while those are few. */
    void cut_runs(const gpu_device &device) {
        constexpr int FEW_ENDS = 8 << 10;
        const int64_t slots = windows.call.slots,
                      few = least(FEW_ENDS / windows.count, device.processors);
        const int tile = slots <= few * PLAN_THREADS ? PLAN_THREADS : USUAL_STEPS * PLAN_THREADS;
        const int64_t runs = least(ceil_div(slots, tile), filling_blocks(slots, device));
        windows.runs = uint32_t(most(runs, slots / LONGEST_RUN + 1));
        windows.run_length = Divisor(ceil_div(slots, windows.runs * WARP) * WARP);
    }

    /* Spare blocks go where the slots are. Padding is taken to be spread evenly. */
    void share_blocks(const gpu_device &device) {
        const PlanCall &call = windows.call;
        const int64_t work = most(call.work(), 1);
        const int64_t room =
            filling_blocks(work + int64_t(windows.count) * USUAL_STEPS * PLAN_THREADS, device) -
            windows.count;
        const int64_t spare =
            least(ceil_div(work, USUAL_STEPS * PLAN_THREADS), most(room, device.processors / 2));
        blocks = unsigned(windows.count + spare);
        windows.least_blocks =
            1 + int(spare * most(call.rows - call.slots, 0) / work / windows.count);
    }
};

int64_t accepts(void *device, const moe_op *op) {
    return Job(op, device_of(device), nullptr).scratch_bytes;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const gpu_device &device = device_of(launch);
    const Job job(op, device, moe_address(launch->scratch));
    const Windows &windows = job.windows;
    moe_status status = MOE_OK;
    const auto then = [&](void (*kernel)(Windows), unsigned blocks, size_t shared_bytes) {
        if (status == MOE_OK)
            status = enqueue(launch, kernel, blocks, PLAN_THREADS, shared_bytes, windows);
        return status;
    };
    with_steps(windows.run_length.value, PLAN_THREADS, windows.count, device, [&](auto steps) {
        constexpr int STEPS = decltype(steps)::value;
        return then(plan_list<STEPS>, windows.runs, tile_bytes(STEPS, PLAN_THREADS, windows.count));
    });
    const int keys = 1 << windows.shift;
    /* A block's slots are not known here, so it must be ready for several tiles. */
    const int64_t usual = int64_t(windows.call.slots) / job.blocks * 5 / 4;
    return with_steps(usual, PLAN_THREADS, keys, device, [&](auto steps) {
        constexpr int STEPS = most(decltype(steps)::value, USUAL_STEPS);
        then(plan_count_window<STEPS>, job.blocks, 0);
        then(plan_round_window, windows.rows ? job.blocks : 0, 0);
        then(plan_place_window<STEPS>, job.blocks, tile_bytes(STEPS, PLAN_THREADS, keys));
        return then(plan_fetch_rows,
                    windows.fetches_rows ? ceil_div(uint32_t(windows.call.slots), FETCHED) : 0, 0);
    });
}

} // namespace

moe_kernel portable_plan_windows = {"portable.windows", sizeof(moe_plan_args), accepts, run};
