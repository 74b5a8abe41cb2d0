/* A block's stable counting sort of a run of items by small keys, which is most of plan.
 *
 * It goes a tile at a time through shared memory, so that it writes each key's rows together:
 * scattered words would cost five times as much. Each warp takes consecutive items, 32 a step. An
 * item's place in the tile is its key's first, plus that key's items in earlier warps, in earlier
 * steps and in earlier lanes. What is sorted, and where to, is up to a `Pass`:
 *
 *     keys()                          how many there are, at most one for each thread
 *     read(lane, items)               fills in a lane's items
 *     assign(item, word, key, row)    hears the row of an item, or of NO_ITEM; returns it or NO_ROW
 *     put(sorted)                     takes some of a thread's rows and words, in the new order
 */
#ifndef MOE_PORTABLE_PLANS_TILE_CUH
#define MOE_PORTABLE_PLANS_TILE_CUH

#include "../elements.cuh"
#include "../warp.cuh"

/* A block has a thread for each key, so it is larger than usual where keys are many. */
constexpr int PLAN_THREADS = 512, MOST_PLAN_THREADS = 1024;

/* The most experts that a usual block can see. */
constexpr int PLAN_WINDOW = PLAN_THREADS;

constexpr uint32_t NO_ROW = ~0u, NO_ITEM = ~0u;

struct ItemRun {
    uint32_t begin, end;

    /* Run `number` of those of this length that cover `count` items. */
    DEVICE static ItemRun cut(uint32_t count, uint32_t length, uint32_t number) {
        const uint32_t begin = least(number * length, count);
        return {begin, least(begin + length, count)};
    }
};

/* Where a lane's items lie in the first tile of a run. A short tile has fewer steps. */
struct Lane {
    uint32_t first;
    int left;  /* from the first to the end of the warp's */
    int warps; /* that have any */

    /* Tiles of several steps are for blocks of a power of two. */
    DEVICE Lane(ItemRun run, int tile_steps, int least_steps = 1) {
        const uint32_t length = run.end - run.begin;
        uint32_t steps = tile_steps;
        warps = int(blockDim.x / WARP);
        if (length < tile_steps * blockDim.x) {
            const uint32_t needed = (length + blockDim.x - 1) >> (31 - __clz(blockDim.x));
            steps = tile_steps == 1 ? 1 : least(most(needed, least_steps), tile_steps);
            warps = int(ceil_div(length, steps * WARP));
        }
        const uint32_t skipped = warp_id() * steps * WARP;
        first = run.begin + skipped + lane_id();
        left = least(int(length - skipped), int(steps) * WARP) - lane_id();
    }

    DEVICE uint32_t operator[](int step) const { return first + step * WARP; }
    DEVICE bool has(int step) const { return step * WARP < left; }
    DEVICE bool warp_has(int step) const { return step * WARP < left + lane_id(); }
};

/* A key is -1 for an item that gets no row, and past the run's end. */
template <int STEPS>
struct Items {
    int keys[STEPS];
    uint32_t words[STEPS];
};

/* A tile's shared memory has a row and a word for each place. Then each key has a shift from places
 * to rows, and a counter for each warp: an odd number of words, which spreads keys over the banks.
 * Items with no key count into those of -1 to -32, one for each lane, which takes no branch. */
__host__ __device__ constexpr int key_words(int threads) { return (1 + threads / WARP) | 1; }
__host__ __device__ constexpr size_t tile_bytes(int steps, int threads, int keys) {
    return size_t(steps) * threads * sizeof(uint2) +
           size_t(WARP + keys) * key_words(threads) * sizeof(int);
}

/* A kernel has this much other shared memory for each thread. */
constexpr size_t OTHER_THREAD_BYTES = 20;
inline bool tile_fits(int steps, int threads, int keys, const gpu_device &device) {
    return tile_bytes(steps, threads, keys) + OTHER_THREAD_BYTES * threads <=
           size_t(device.shared_bytes);
}

/* Small tiles are sorted sooner, and the largest do not fit every device. */
constexpr int USUAL_STEPS = 4, MOST_STEPS = 8;
inline int most_steps(int threads, int keys, const gpu_device &device) {
    return tile_fits(MOST_STEPS, threads, keys, device) ? MOST_STEPS : USUAL_STEPS;
}

/* Returns body(the steps of a tile), for runs of this length. A tile of one step is a whole run. */
template <class Body>
moe_status with_steps(int64_t length, int threads, int keys, const gpu_device &device, Body body) {
    if (length <= threads)
        return body(std::integral_constant<int, 1>());
    if (length <= USUAL_STEPS * threads || most_steps(threads, keys, device) == USUAL_STEPS)
        return body(std::integral_constant<int, USUAL_STEPS>());
    return body(std::integral_constant<int, MOST_STEPS>());
}

/* Thread k gets the run's items with key k. */
template <int STEPS, class Pass>
DEVICE int count_run(const Pass &pass, ItemRun run) {
    __shared__ uint32_t counts[MOST_PLAN_THREADS];
    counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 1
    for (; run.begin < run.end; run.begin += STEPS * blockDim.x) {
        Items<STEPS> items;
        pass.read(Lane(run, STEPS), items);
#pragma unroll
        for (int key : items.keys)
            if (key >= 0)
                atomicAdd(&counts[key], 1u);
    }
    __syncthreads();
    return int(counts[threadIdx.x]);
}

/* Counts one step into `counter`, and returns how many items it has counted before this lane's. For
 * a moment it serves to tell which lanes share it. */
DEVICE uint32_t count_step(uint32_t &counter) {
    const uint32_t before = counter;
    sync_warp();
    atomicAdd(&counter, 1u << lane_id());
    sync_warp();
    const uint32_t sharing = counter - before, rank = before + __popc(sharing & earlier_lanes());
    sync_warp();
    if (sharing >> lane_id() == 1)
        counter = rank + 1;
    sync_warp();
    return rank;
}

/* Every call is for the whole block. */
template <int STEPS, class Pass>
struct Sorter {
    const Pass &pass;
    ItemRun run; /* from the tile on */
    Items<STEPS> items;
    int count;       /* thread k: the tile's items with key k */
    Scan<int> start; /* thread k: their first place; and the places in all */

    /* Gets as far with the first tile as it can without rows. */
    DEVICE Sorter(const Pass &own, ItemRun whole) : pass(own), run(whole) { count_tile(); }

    /* Thread k gives the row of the run's first item with key k. */
    DEVICE void finish(uint32_t row) {
        write_tile(row);
#pragma unroll 1
        while (STEPS > 1 && (run.begin += STEPS * blockDim.x) < run.end) {
            row += count;
            count_tile();
            write_tile(row);
        }
    }

  private:
    /* Registers are short, so a key comes to have the item's rank in its warp below it. */
    static constexpr int RANK_BITS = 16, RANKS = 1 << RANK_BITS;
    DEVICE int key_of(int step) const { return items.keys[step] >> RANK_BITS; }

    DEVICE static uint2 *sorted() { return reinterpret_cast<uint2 *>(dynamic_shared()); }
    DEVICE static uint32_t *memory(int key) {
        return reinterpret_cast<uint32_t *>(dynamic_shared() + tile_bytes(STEPS, blockDim.x, 0)) +
               key * key_words(blockDim.x);
    }
    DEVICE static uint32_t &shift(int key) { return memory(key)[0]; }
    DEVICE static uint32_t &counter(int key) { return memory(key)[1 + warp_id()]; }

    /* Each warp that has items has all the keys to clear and to sum, so many keys want few. */
    DEVICE Lane own_lane() const {
        constexpr int KEYS_PER_STEP = 128;
        return {run, STEPS, 1 + pass.keys() / KEYS_PER_STEP};
    }

    DEVICE void count_tile() {
        const Lane lane = own_lane();
        pass.read(lane, items);
#pragma unroll 4
        for (int key = lane_id(); key < pass.keys() && lane.warp_has(0); key += WARP)
            counter(key) = 0;
        sync_warp();
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const int key = items.keys[i] < 0 ? ~lane_id() : items.keys[i];
            const uint32_t rank = lane.warp_has(i) ? count_step(counter(key)) : 0;
            items.keys[i] = key * RANKS + int(rank % RANKS);
        }
        __syncthreads();
        sum_warps(int(threadIdx.x) < pass.keys() ? lane.warps : 0);
    }

    /* Replaces each warp's count of a key by the place of its first such item. */
    DEVICE void sum_warps(int warps) {
        constexpr int BATCH = 8;
        uint32_t *counters = memory(threadIdx.x) + 1;
        count = 0;
#pragma unroll 1
        for (int first = 0; first < warps; first += BATCH)
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                count += first + i < warps ? counters[first + i] : 0;
        start = block_scan(count);
        uint32_t place = start.before;
#pragma unroll 1
        for (int first = 0; first < warps; first += BATCH) {
            uint32_t counts[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                counts[i] = first + i < warps ? counters[first + i] : 0;
#pragma unroll
            for (int i = 0; i < BATCH; place += counts[i++])
                if (first + i < warps)
                    counters[first + i] = place;
        }
    }

    DEVICE void write_tile(uint32_t row) {
        constexpr int BATCH = least(STEPS, USUAL_STEPS);
        if (int(threadIdx.x) < pass.keys())
            shift(threadIdx.x) = row - start.before;
        __syncthreads();
        const Lane lane = own_lane();
#pragma unroll
        for (int first = 0; first < STEPS && lane.warp_has(first); first += BATCH) {
            uint32_t places[STEPS], rows[STEPS];
#pragma unroll
            for (int i = first; i < first + BATCH; i++) {
                places[i] = counter(key_of(i)) + uint32_t(items.keys[i]) % RANKS;
                rows[i] = places[i] + shift(key_of(i));
            }
#pragma unroll
            for (int i = first; i < first + BATCH; i++) {
                rows[i] = pass.assign(lane.has(i) ? lane[i] : NO_ITEM, items.words[i], key_of(i),
                                      rows[i]);
                if (key_of(i) >= 0)
                    sorted()[places[i]] = make_uint2(rows[i], items.words[i]);
            }
        }
        __syncthreads();
#pragma unroll 1
        for (int first = int(threadIdx.x); first < start.total; first += BATCH * int(blockDim.x)) {
            uint2 own[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const int place = first + i * int(blockDim.x);
                own[i] = sorted()[place];
                own[i].x = place < start.total ? own[i].x : NO_ROW;
            }
            pass.put(own);
        }
    }
};

/* Thread k gets the sums of a table's column k, over the rows before `own` and over all. Threads
 * beyond a short row take some of the rows. The threads are a power of two. */
template <int MOST_THREADS>
DEVICE Scan<int> sum_columns(const int32_t *table, uint32_t length, uint32_t rows, uint32_t own) {
    constexpr int IN_FLIGHT = 16;
    __shared__ Scan<int> parts[MOST_THREADS];
    const int shift = 32 - __clz(most(length, WARP) - 1), width = 1 << shift;
    const int column = int(threadIdx.x) & (width - 1);
    const uint32_t step = (blockDim.x >> shift) * length, end = rows * length;
    Scan<int> sums = {0, 0};
#pragma unroll 1
    for (uint32_t row = (threadIdx.x >> shift) * length; row < end; row += IN_FLIGHT * step) {
        const uint32_t first = row + column;
        int counts[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            counts[i] = first + i * step < end ? table[first + i * step] : 0;
            /* Last first, or the compiler may add each as it comes, and wait for each in turn. */
#pragma unroll
        for (int i = IN_FLIGHT - 1; i >= 0; i--) {
            sums.before += first + i * step < own * length ? counts[i] : 0;
            sums.total += counts[i];
        }
    }
    parts[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x >= length)
        return {0, 0};
#pragma unroll 4
    for (int other = column + width; other < int(blockDim.x); other += width) {
        sums.before += parts[other].before;
        sums.total += parts[other].total;
    }
    return sums;
}

#endif
