/* A small batch through the experts, in one kernel with a block on every multiprocessor.
 *
 *   1. Every block routes all the tokens and sorts their slots, for itself.
 *   2. Up: the units of w1 are dealt out evenly. A unit is 8 columns of a for one expert.
 *   3. The blocks wait until a is whole.
 *   4. Down: a block owns some columns of out, for all experts, so it can combine them in slot
 * order.
 *
 * Shares of step 2 go by ticket, and a block goes on only when none is left. So it never waits for
 * a block that has not started, however little of the GPU is free. */
#ifndef MOE_SM90_DECODE_CUH
#define MOE_SM90_DECODE_CUH

#include "portable/activation.cuh"
#include "portable/route.cuh"
#include "skinny.cuh"

/* With these, the logits' kernel fits beside this one, which can then start early. */
constexpr int DECODE_REGISTERS = 192;
constexpr int DECODE_WARPS = 8, DECODE_THREADS = DECODE_WARPS * WARP;
constexpr int SLOT_BITS = 9, MOST_SLOTS = 1 << SLOT_BITS;

struct Stack {
    const uint16_t *data;
    int64_t expert_stride, row_stride;
};

struct Decode {
    int tokens, top_k, hidden, width;
    int experts, local_experts;
    Rows<const uint16_t> x, b1, b2;
    Stack w1, w2;
    Rows<uint16_t> out;
    moe_activation activation;
    AnyInts ids, expert_map; /* the ids are an input, unless the kernel routes */
    float *weights;          /* likewise */
    int32_t *counts;

    /* With these the kernel routes: [logit_runs, T, E], to be added up. */
    const float *logit_parts;
    int logit_runs;
    Router router;
    Rows<float> logits;

    uint16_t *a;     /* [S, I], in the order of the sort */
    uint2 *counters; /* the tickets taken, and the shares done */
    int block_units; /* a block owns this many times 16 columns of out */
    uint32_t *fault;
};

struct DecodeShared {
    CutSums<DECODE_WARPS> cut_sums;
    alignas(16) uint32_t keys[MOST_SLOTS]; /* by slot: the local expert, above the slot itself */
    uint32_t sorted[MOST_SLOTS];
    float weights[MOST_SLOTS];
    int16_t rows[MOST_SLOTS];       /* by slot: its place in `sorted`, or -1 */
    uint8_t tokens[MOST_SLOTS];     /* by row */
    int16_t starts[MOST_SLOTS + 1]; /* of the groups: runs of up to UNIT_ROWS rows of one expert */
    uint32_t leaders[MOST_SLOTS / WARP];
    int groups;
    uint32_t tickets[2]; /* used by turns */
    /* Then floats: first the logits, and later each row's results for this block's columns. */
};

template <class T>
struct Decoder {
    static constexpr uint32_t NO_EXPERT = MOE_MAX_EXPERTS;

    const Decode &call;
    DecodeShared &shared;

    DEVICE int slots() const { return call.tokens * call.top_k; }
    DEVICE float *floats() const { return reinterpret_cast<float *>(&shared + 1); }
    DEVICE uint32_t expert_of(int row) const { return shared.sorted[row] >> SLOT_BITS; }

    DEVICE void set_slot(int slot, int id, float weight) const {
        if (id >= 0 && call.expert_map.data)
            id = checked_index(call.expert_map.get(id), call.local_experts, call.fault);
        shared.keys[slot] = (id < 0 ? NO_EXPERT : id) << SLOT_BITS | slot;
        shared.weights[slot] = weight;
    }

    DEVICE void add_logits() const {
        const int size = call.tokens * call.experts;
        constexpr int AT_ONCE = 4;
        for (int first = int(threadIdx.x); first < size; first += AT_ONCE * DECODE_THREADS) {
            float sums[AT_ONCE] = {};
#pragma unroll 1
            for (int base = 0; base < call.logit_runs; base += AT_ONCE) {
                float parts[AT_ONCE * AT_ONCE];
#pragma unroll
                for (int i = 0; i < AT_ONCE * AT_ONCE; i++) {
                    const int run = base + i / AT_ONCE, at = first + i % AT_ONCE * DECODE_THREADS;
                    parts[i] = run < call.logit_runs && at < size
                                   ? call.logit_parts[run * size + at]
                                   : 0.0f;
                }
#pragma unroll
                for (int i = 0; i < AT_ONCE * AT_ONCE; i++)
                    sums[i % AT_ONCE] += parts[i];
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i * DECODE_THREADS < size)
                    floats()[first + i * DECODE_THREADS] = sums[i];
        }
        __syncthreads();
    }

    /* The last block has the least other work, so it writes what the caller asked for. */
    DEVICE static bool reports() { return blockIdx.x == gridDim.x - 1; }

    DEVICE void route() const {
        const bool touches_ids = reports() || call.router.routing.replay;
#pragma unroll 1
        for (int token = warp_id(); token < call.tokens; token += DECODE_WARPS) {
            const float *logits = floats() + token * call.experts;
            const Route route = route_token(
                call.router, [&](int expert) { return logits[expert]; },
                touches_ids ? call.ids : AnyInts{}, reports() ? call.weights : nullptr,
                token * call.top_k);
            if (lane_id() < call.top_k)
                set_slot(token * call.top_k + lane_id(), route.id, route.weight);
            if (reports() && call.logits.data)
                for (int expert = lane_id(); expert < call.experts; expert += WARP)
                    call.logits[token][expert] = logits[expert];
        }
    }

    DEVICE void read_routes() const {
        for (int slot = int(threadIdx.x); slot < slots(); slot += DECODE_THREADS)
            set_slot(slot, checked_id(call.ids.get(slot), call.experts, call.fault),
                     call.weights ? call.weights[slot] : 1.0f);
    }

    /* The first row of an expert, or of the next one that has any. */
    DEVICE int first_row(uint32_t expert) const {
        int row = 0;
#pragma unroll 1
        for (int step = MOST_SLOTS; step > 0; step /= 2)
            if (row + step <= slots() && expert_of(row + step - 1) < expert)
                row += step;
        return row;
    }

    /* A slot's row is the number of keys below its own. */
    DEVICE void sort() const {
        if (threadIdx.x < 3 && slots() + threadIdx.x < MOST_SLOTS)
            shared.keys[slots() + threadIdx.x] = UINT32_MAX;
        __syncthreads();
        for (int slot = int(threadIdx.x); slot < slots(); slot += DECODE_THREADS) {
            const uint32_t key = shared.keys[slot];
            int row = 0;
#pragma unroll 2
            for (int other = 0; other < slots(); other += 4) {
                const uint4 keys = *reinterpret_cast<const uint4 *>(&shared.keys[other]);
                row += (keys.x < key) + (keys.y < key) + (keys.z < key) + (keys.w < key);
            }
            shared.sorted[row] = key;
            shared.tokens[row] = uint8_t(slot / call.top_k);
            shared.rows[slot] = int16_t(key >> SLOT_BITS == NO_EXPERT ? -1 : row);
        }
        __syncthreads();
    }

    /* A leader is the first row of a group, or the first row of no expert. */
    DEVICE void find_groups() const {
        const int words = ceil_div(slots(), WARP);
        for (int word = warp_id(); word < words; word += DECODE_WARPS) {
            const int row = word * WARP + lane_id();
            const uint32_t expert = row < slots() ? expert_of(row) : 0;
            const bool leads = row < slots() && (row == 0 || expert_of(row - 1) != expert ||
                                                 (row >= UNIT_ROWS && expert != NO_EXPERT &&
                                                  expert_of(row - UNIT_ROWS) == expert &&
                                                  (row - first_row(expert)) % UNIT_ROWS == 0));
            shared.leaders[word] = warp_ballot(leads);
        }
        __syncthreads();
        for (int word = warp_id(); word < words; word += DECODE_WARPS) {
            const int before =
                __reduce_add_sync(~0u, lane_id() < word ? __popc(shared.leaders[lane_id()]) : 0);
            const uint32_t leaders = shared.leaders[word];
            if (leaders >> lane_id() & 1)
                shared.starts[before + __popc(leaders & earlier_lanes())] =
                    int16_t(word * WARP + lane_id());
            if (word == words - 1 && lane_id() == 0) {
                shared.starts[before + __popc(leaders)] = int16_t(slots());
                shared.groups = before + __popc(leaders) - (expert_of(slots() - 1) == NO_EXPERT);
            }
        }
        __syncthreads();
    }

    DEVICE const T *weight_row(const Stack &stack, int first_row, int row) const {
        return reinterpret_cast<const T *>(stack.data + expert_of(first_row) * stack.expert_stride +
                                           row * stack.row_stride);
    }

    DEVICE bool gated() const { return call.activation.gate_layout != MOE_GATE_NONE; }

    /* The two columns of h that a lane takes. With a gate they are behind one column of a. */
    DEVICE int2 h_columns(int column) const {
        if (call.activation.gate_layout == MOE_GATE_INTERLEAVED)
            return {2 * column, 2 * column + 1};
        return {column, column + (gated() ? call.width : OCTET)};
    }

    DEVICE void activate(const Unit<T> &unit, int row, float low, float high) const {
        if (call.b1.data) {
            const uint16_t *bias = call.b1[expert_of(row)];
            low += to_float(T{bias[h_columns(unit.column).x]});
            high += unit.high ? to_float(T{bias[h_columns(unit.column).y]}) : 0.0f;
        }
        const float2 h = unpack_pair<T>(pack_pair<T>(low, high)); /* rounded, as in training */
        uint16_t *a = call.a + row * call.width + unit.column;
        with_activation<true>(call.activation, [&](const auto &activation) {
            a[0] = from_float<T>(activation.value(h.x, gated() ? h.y : 1.0f)).bits;
            if (!gated() && unit.high)
                a[OCTET] = from_float<T>(activation.value(h.y, 1.0f)).bits;
        });
    }

    DEVICE void up(uint32_t share) const {
        const int unit_columns = gated() ? OCTET : UNIT_WEIGHT_ROWS;
        const uint32_t group_units = ceil_div(call.width, unit_columns),
                       units = group_units * shared.groups;
        const uint32_t each = units / gridDim.x, more = units % gridDim.x;
        const uint32_t first = share * each + least(share, more);
        for_each_unit<DECODE_WARPS>(
            int(each + (share < more)), {0, call.hidden}, shared.cut_sums,
            [&](int number) {
                const int group = int((first + number) / group_units), row = shared.starts[group];
                const int column =
                    int((first + number) % group_units) * unit_columns + lane_id() / 4;
                const int2 columns = h_columns(column);
                return Unit<T>{weight_row(call.w1, row, columns.x),
                               gated() || columns.y < call.width
                                   ? weight_row(call.w1, row, columns.y)
                                   : nullptr,
                               row, shared.starts[group + 1] - row, column};
            },
            [&](int row) { return reinterpret_cast<const T *>(call.x[shared.tokens[row]]); },
            [&](const Unit<T> &unit, int row, float low, float high) {
                activate(unit, row, low, high);
            });
    }

    DEVICE int block_columns() const { return call.block_units * UNIT_WEIGHT_ROWS; }
    DEVICE int first_column() const { return int(blockIdx.x) * block_columns(); }
    DEVICE int own_columns() const {
        return most(least(call.hidden - first_column(), block_columns()), 0);
    }
    DEVICE int own_units() const { return ceil_div(own_columns(), UNIT_WEIGHT_ROWS); }

    DEVICE Unit<T> down_unit(int number) const {
        const int group = number / own_units(), row = shared.starts[group];
        const int column = number % own_units() * UNIT_WEIGHT_ROWS + lane_id() / 4;
        const T *low = weight_row(call.w2, row, first_column() + column);
        return {low, column + OCTET < own_columns() ? low + OCTET * call.w2.row_stride : nullptr,
                row, shared.starts[group + 1] - row, column};
    }

    DEVICE void down() const {
        for_each_unit<DECODE_WARPS>(
            own_units() * shared.groups, {0, call.width}, shared.cut_sums,
            [&](int number) { return down_unit(number); },
            [&](int row) { return reinterpret_cast<const T *>(call.a + row * call.width); },
            [&](const Unit<T> &unit, int row, float low, float high) {
                float *y = floats() + row * block_columns() + unit.column;
                y[0] = low, y[OCTET] = high;
            });
        __syncthreads();
    }

    DEVICE void combine() const {
        for (int at = int(threadIdx.x); at < call.tokens * own_columns(); at += DECODE_THREADS) {
            const int token = at / own_columns(), column = at % own_columns();
            float sum = 0;
#pragma unroll 8
            for (int slot = token * call.top_k; slot < (token + 1) * call.top_k; slot++) {
                const int row = shared.rows[slot];
                const float y = floats()[most(row, 0) * block_columns() + column];
                const float bias =
                    call.b2.data && row >= 0
                        ? to_float(T{call.b2[expert_of(row)][first_column() + column]})
                        : 0.0f;
                sum = row < 0 ? sum : fmaf(shared.weights[slot], y + bias, sum);
            }
            call.out[token][first_column() + column] = from_float<T>(sum).bits;
        }
    }

    DEVICE void count() const {
        for (int expert = int(threadIdx.x); expert < call.local_experts; expert += DECODE_THREADS)
            call.counts[expert] = first_row(expert + 1) - first_row(expert);
    }

    DEVICE void run() const {
        constexpr int CLERK = DECODE_THREADS - 1; /* in the warp that routes the fewest tokens */
        const uint32_t ticket = threadIdx.x == CLERK ? atomicAdd(&call.counters->x, 1) : 0;
        if (call.logit_parts) {
            add_logits();
            route();
        } else {
            read_routes();
        }
        if (threadIdx.x == CLERK)
            shared.tickets[0] = ticket;
        sort();
        find_groups();

        for (int turn = 0; shared.tickets[turn] < gridDim.x; turn ^= 1) {
            up(shared.tickets[turn]);
            if (threadIdx.x == 0)
                shared.tickets[turn ^ 1] = atomicAdd(&call.counters->x, 1);
            __syncthreads();
            if (threadIdx.x == CLERK)
                release_count(&call.counters->y);
        }
        if (reports() && call.counts)
            count();
        if (threadIdx.x == CLERK)
            await_count(&call.counters->y, gridDim.x);
        __syncthreads();
        down();
        combine();
    }
};

#endif
