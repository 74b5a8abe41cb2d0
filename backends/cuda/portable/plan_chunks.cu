/* The maps of a reordering of runs of rows, in three stages. The first sums the sizes within each
 * part of the chunks, in the old order and in the new. The second checks the order, and works out
 * where each chunk starts and how far it moves. The third maps the rows.
 *
 * A few chunks are one part and take one launch, in which every block does the first two stages for
 * itself. More take a launch for each stage, with the tables in scratch. */
#include "kernels.h"
#include "search.cuh"

namespace {

constexpr int THREADS = 512, FEW_CHUNKS = 1536;

/* Together, so that the search for a start fetches its shift. */
struct __align__(8) Chunk {
    uint32_t start, shift; /* its first row, and from its rows to those in the other order */
};

/* The chunks in one of the two orders. */
struct Side {
    int *within; /* by chunk: where it starts in its part */
    Chunk *chunks;
    int *totals; /* by part: its rows; in the old order, -1 if they are wrong */
};

struct Tables {
    Side old_side, new_side;
    int *places;   /* by chunk: where the order names it */
    int *verdicts; /* by part: the rows in all chunks, or -1 if anything is wrong */

    static int64_t bytes(int64_t count, int parts) {
        return (7 * count + 3 * parts) * int64_t(sizeof(int));
    }

    DEVICE Tables(int *memory, int count, int parts) {
        const auto take = [&](int64_t length) { return (memory += length) - length; };
        auto *chunks = reinterpret_cast<Chunk *>(take(4 * int64_t(count)));
        old_side = {take(count), chunks, take(parts)};
        new_side = {take(count), chunks + count, take(parts)};
        places = take(count);
        verdicts = take(parts);
    }
};

struct Chunks {
    AnyInts sizes, order;
    int32_t *destination, *source;
    int *scratch;
    int count, rows;
    int parts, part_shift; /* at most THREADS; and log2 of their chunks */
    uint32_t *fault;

    DEVICE uint32_t end_of(uint32_t part) const { return least((part + 1) << part_shift, count); }

    /* -1 if the order has no chunk there. */
    DEVICE int chunk_at(uint32_t place) const {
        const int64_t chunk = order.get(place);
        return uint64_t(chunk) < uint64_t(count) ? int(chunk) : -1;
    }
};

/* A size that is out of range counts as more than all the rows. */
DEVICE void sum_part(const Chunks &call, const Tables &tables, uint32_t part) {
    int64_t old_rows = 0;
    uint32_t new_rows = 0;
    const uint32_t end = call.end_of(part);
#pragma unroll 1
    for (uint32_t first = part << call.part_shift; first < end; first += THREADS) {
        const uint32_t at = first + threadIdx.x;
        const uint64_t size = at < end ? call.sizes.get(at) : 0;
        const int chunk = at < end ? call.chunk_at(at) : -1;
        const uint32_t moved = chunk < 0 ? 0 : uint32_t(call.sizes.get(chunk));
        const auto old_scan = block_scan(int64_t(least(size, call.rows + 1u)));
        const auto new_scan = block_scan(moved);
        if (at < end) {
            tables.old_side.within[at] = int(old_rows + old_scan.before);
            tables.new_side.within[at] = int(new_rows + new_scan.before);
        }
        if (chunk >= 0)
            tables.places[chunk] = int(at);
        old_rows += old_scan.total;
        new_rows += new_scan.total;
    }
    if (threadIdx.x == 0) {
        tables.old_side.totals[part] = old_rows > call.rows ? -1 : int(old_rows);
        tables.new_side.totals[part] = int(new_rows);
    }
}

/* A thread has a chunk and the place of the same number. If every chunk has a place that names it,
 * the order is a permutation. What was noted for a chunk that has none is left from before. */
DEVICE void link_part(const Chunks &call, const Tables &tables, uint32_t part) {
    __shared__ uint32_t old_origins[THREADS], new_origins[THREADS];
    const auto own = int(threadIdx.x);
    const Side &old_side = tables.old_side, &new_side = tables.new_side;
    Scan<int64_t> old_rows = {0, uint32_t(own < call.parts ? old_side.totals[own] : 0)};
    const uint32_t new_rows = own < call.parts ? new_side.totals[own] : 0;
    bool wrong = false;
    const uint32_t begin = part << call.part_shift, end = call.end_of(part);
    uint32_t first = begin;
    do {
        const uint32_t at = first + own;
        const uint32_t chunk = at < end ? most(call.chunk_at(at), 0) : 0;
        const uint32_t place = at < end ? least(uint32_t(tables.places[at]), call.count - 1) : 0;
        const int old_within = at < end ? old_side.within[at] : 0;
        const int new_within = at < end ? new_side.within[at] : 0;
        const int from = at < end ? old_side.within[chunk] : 0;
        const int to = at < end ? new_side.within[place] : 0;
        wrong |= at < end && call.chunk_at(place) != int(at);
        if (first == begin) {
            old_rows = call.parts > 1 ? block_scan(old_rows.total) : old_rows;
            old_origins[own] = uint32_t(old_rows.before);
            new_origins[own] = call.parts > 1 ? block_scan(new_rows).before : 0;
            __syncthreads();
        }
        if (at < end) {
            const uint32_t old_start = old_origins[part] + old_within;
            const uint32_t new_start = new_origins[part] + new_within;
            old_side.chunks[at] = {old_start,
                                   new_origins[place >> call.part_shift] + to - old_start};
            new_side.chunks[at] = {new_start,
                                   old_origins[chunk >> call.part_shift] + from - new_start};
        }
    } while ((first += THREADS) < end);
    wrong = __syncthreads_or(wrong || old_rows.total > call.rows);
    if (own == 0)
        tables.verdicts[part] = wrong ? -1 : int(old_rows.total);
}

/* Every other block writes each map. */
DEVICE void map_rows(const Chunks &call, const Tables &tables) {
    const int total = tables.verdicts[least(int(threadIdx.x), call.parts - 1)];
    const bool wrong = __syncthreads_or(total < 0), is_old = blockIdx.x % 2 == 0;
    if (wrong && threadIdx.x == 0)
        raise_fault(call.fault);
    const Chunk *chunks = is_old ? tables.old_side.chunks : tables.new_side.chunks;
    int32_t *map = is_old ? call.destination : call.source;
    search_all(
        0, call.rows, blockIdx.x / 2, gridDim.x / 2, wrong ? 0 : call.count,
        [&](int chunk) { return chunks[chunk].start; },
        [&](int row, int started) {
            map[row] = wrong ? -1 : row < total ? int(row + chunks[started - 1].shift) : row;
        });
}

__global__ void __launch_bounds__(THREADS) plan_few_chunks(Chunks call) {
    call.parts = 1;
    const Tables tables(reinterpret_cast<int *>(dynamic_shared()), call.count, 1);
    await_earlier_kernels();
    sum_part(call, tables, 0);
    __syncthreads();
    link_part(call, tables, 0);
    __syncthreads();
    map_rows(call, tables);
}

__global__ void __launch_bounds__(THREADS) plan_chunks_sum(Chunks call) {
    await_earlier_kernels();
    sum_part(call, Tables(call.scratch, call.count, call.parts), blockIdx.x);
}

__global__ void __launch_bounds__(THREADS) plan_chunks_link(Chunks call) {
    await_earlier_kernels();
    link_part(call, Tables(call.scratch, call.count, call.parts), blockIdx.x);
}

__global__ void __launch_bounds__(THREADS) plan_chunks_map(Chunks call) {
    await_earlier_kernels();
    map_rows(call, Tables(call.scratch, call.count, call.parts));
}

int part_shift_of(int64_t count) {
    int shift = log2_of(THREADS);
    while (count > int64_t(count <= FEW_CHUNKS ? 1 : THREADS) << shift)
        shift++;
    return shift;
}

int parts_of(int64_t count) { return int(ceil_div(most(count, 1), 1 << part_shift_of(count))); }

int64_t accepts(void *, const moe_op *op) {
    const int64_t count = args_of<moe_plan_chunks_args>(op).sizes.shape[0];
    return parts_of(count) > 1 ? Tables::bytes(count, parts_of(count)) : 0;
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_plan_chunks_args>(op);
    const int64_t count = args.sizes.shape[0], rows = args.source.shape[0];
    const int parts = parts_of(count);
    const Chunks call = {ints_of(args.sizes),
                         ints_of(args.order),
                         data_of<int32_t>(args.destination),
                         data_of<int32_t>(args.source),
                         parts > 1 ? static_cast<int *>(moe_address(launch->scratch)) : nullptr,
                         int(count),
                         int(rows),
                         parts,
                         part_shift_of(count),
                         device_of(launch).fault};
    /* Blocks that fill tables of their own are fewer, unless they have many rows to map. */
    constexpr int64_t MANY_ROWS = 1 << 21;
    const int processors = device_of(launch).processors;
    const int64_t pairs = parts > 1 || rows > MANY_ROWS ? 2 * processors : most(processors / 2, 1);
    const auto blocks = unsigned(2 * least(ceil_div(most(rows, 1), THREADS), pairs));
    if (parts == 1)
        return enqueue(launch, plan_few_chunks, blocks, THREADS, Tables::bytes(count, 1), call);
    moe_status status = enqueue(launch, plan_chunks_sum, parts, THREADS, 0, call);
    if (status == MOE_OK)
        status = enqueue(launch, plan_chunks_link, parts, THREADS, 0, call);
    return status == MOE_OK ? enqueue(launch, plan_chunks_map, blocks, THREADS, 0, call) : status;
}

} // namespace

moe_kernel portable_plan_chunks = {"portable.search", sizeof(moe_plan_chunks_args), accepts, run};
