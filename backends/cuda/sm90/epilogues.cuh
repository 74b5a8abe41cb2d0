/* The epilogue warpgroup takes each part of a tile from shared memory to global memory, while the
 * math warpgroups work on the next tile. It reads the sums as they were rounded, so the backward
 * pass recomputes from h exactly the activation that the forward pass used. */
#ifndef MOE_SM90_EPILOGUES_CUH
#define MOE_SM90_EPILOGUES_CUH

#include "mainloop.cuh"
#include "portable/activation.cuh"

constexpr int EPILOGUE_WARPS = 4;
constexpr int EPILOGUE_THREADS = EPILOGUE_WARPS * WARP;

/* The two chunks of h behind one chunk of a: as they lie in memory, or as gate and up. */
struct Chunks {
    uint4 first, second;

    DEVICE Chunks separated() const {
        constexpr int EVEN = 0x5410, ODD = 0x7632;
        const auto take = [&](int which) {
            return make_uint4(__byte_perm(first.x, first.y, which), __byte_perm(first.z, first.w, which),
                              __byte_perm(second.x, second.y, which),
                              __byte_perm(second.z, second.w, which));
        };
        return {take(EVEN), take(ODD)};
    }

    DEVICE Chunks interleaved() const {
        constexpr int LOW = 0x5410, HIGH = 0x7632;
        const auto mix = [](uint32_t g0, uint32_t u0, uint32_t g1, uint32_t u1) {
            return make_uint4(__byte_perm(g0, u0, LOW), __byte_perm(g0, u0, HIGH),
                              __byte_perm(g1, u1, LOW), __byte_perm(g1, u1, HIGH));
        };
        return {mix(first.x, second.x, first.y, second.y), mix(first.z, second.z, first.w, second.w)};
    }
};

template <class T>
struct Epilogue {
    using Chunk = Vector<T, CHUNK>;

    const Product &product;
    Shared &shared;
    uint32_t received = 0; /* a bit for each team: the parity of the parts that it has handed over */

    DEVICE static int thread() { return int(threadIdx.x % EPILOGUE_THREADS); }
    DEVICE bool gated() const { return product.activation.gate_layout != MOE_GATE_NONE; }
    DEVICE bool interleaved() const { return product.activation.gate_layout == MOE_GATE_INTERLEAVED; }

    /* The up chunk of an activation without a gate. */
    DEVICE static uint4 ones() {
        const uint32_t pair = pack_pair<T>(1.0f, 1.0f);
        return make_uint4(pair, pair, pair, pair);
    }

    /* `chunk` counts along the whole tile. */
    DEVICE uint4 staged(int team, int row, int chunk) const {
        return load_shared(shared_address(&shared.c[team][chunk / BOX_CHUNKS]) +
                           box_offset(row, chunk % BOX_CHUNKS));
    }

    DEVICE void store(const Tile &tile, Part part, int team) const {
        for (int box = 0; box < product.boxes(tile); box++) {
            const int column = product.column(tile, box);
            int3 at = ragged_box(column, part.first, part.count);
            if (product.weight_gradient)
                at = product.transpose ? make_int3(part.first, column, tile.expert)
                                       : make_int3(column, part.first, tile.expert);
            store_box(product.c_maps[product.half(box)], at, shared_address(&shared.c[team][box]),
                      product.tune & 16 ? EVICT_FIRST : EVICT_NORMAL);
        }
    }

    /* A thread takes one chunk of a, in every 8th row with a gate and every 4th without. */
    template <class Function>
    DEVICE void activate(const Tile &tile, Part part, int team, const Function &activation) const {
        constexpr int ROWS_AT_ONCE = 4;
        const int shift = gated(), row_chunks = TILE_BOXES * BOX_CHUNKS >> shift;
        const int chunk = thread() & (row_chunks - 1), row_step = EPILOGUE_WARPS << shift;
        const int tile_width = product.tile_boxes * BOX >> shift;
        const int column = tile.n * tile_width + chunk * CHUNK;
        if (chunk * CHUNK >= tile_width || column >= product.width)
            return;
        const int first = product.paired ? chunk + chunk / BOX_CHUNKS * BOX_CHUNKS : chunk << shift;
        const int second = first + (product.paired ? BOX_CHUNKS : 1);

        for (int top = thread() >> (5 - shift); top < part.count; top += ROWS_AT_ONCE * row_step) {
            Chunks h[ROWS_AT_ONCE];
#pragma unroll
            for (int i = 0; i < ROWS_AT_ONCE; i++) {
                h[i].first = staged(team, top + i * row_step, first);
                h[i].second = gated() ? staged(team, top + i * row_step, second) : ones();
            }
            if (interleaved()) {
#pragma unroll
                for (Chunks &chunks : h)
                    chunks = chunks.separated();
            }
#pragma unroll
            for (int i = 0; i < ROWS_AT_ONCE; i++) {
                const Chunk g = {h[i].first}, u = {h[i].second};
                float a[CHUNK];
#pragma unroll
                for (int j = 0; j < CHUNK; j++)
                    a[j] = activation.value(g[j], u[j]);
                const int row = top + i * row_step;
                if (row < part.count)
                    *reinterpret_cast<uint4 *>(product.a[part.first + row] + column) = Chunk::of(a).words;
            }
        }
    }

    /* Where a's column lies in h: the first chunk, and how much further the second. */
    DEVICE int2 place_in_h(int column) const {
        return interleaved() ? make_int2(2 * column, CHUNK) : make_int2(column, product.width);
    }

    /* A thread asks L2 for one row of h, for this team or the other. */
    DEVICE void prefetch_h(const Tile &tile) const {
        const Part part(product, tile, thread() / BOX);
        const int column = product.column(tile, 0);
        const int bytes = least(product.width - column, product.tile_boxes * BOX) * int(sizeof(T));
        if (thread() % BOX >= part.count)
            return;
        const uint16_t *h = product.h[part.first + thread() % BOX] + place_in_h(column).x;
        prefetch_bytes(h, bytes << interleaved());
        if (gated() && !interleaved())
            prefetch_bytes(h + product.width, bytes);
    }

    /* A warp takes 16 rows, one after the other, with the loads of h four rows ahead. */
    template <class Function>
    DEVICE void deactivate(const Tile &tile, Part part, int team, const Function &activation) const {
        constexpr int WARP_ROWS = BOX / EPILOGUE_WARPS, AHEAD = 4;
        const int lane = lane_id(), top = warp_id() % EPILOGUE_WARPS * WARP_ROWS;
        const int rows = least(part.count - top, WARP_ROWS), first_row = part.first + top;
        const int column = product.column(tile, 0) + lane * CHUNK;
        const bool inside = lane < product.tile_boxes * BOX_CHUNKS && column < product.width;
        const int2 place = place_in_h(column);
        const float scales = product.scale && lane < rows ? product.scale[first_row + lane] : 1.0f;

        Chunks h[AHEAD];
        const auto fetch = [&](Chunks &chunks, int row) {
            if (!inside || row >= rows)
                return;
            const uint16_t *from = product.h[first_row + row] + place.x;
            chunks.first = __ldcs(reinterpret_cast<const uint4 *>(from));
            if (gated())
                chunks.second = __ldcs(reinterpret_cast<const uint4 *>(from + place.y));
        };
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            h[i] = {ones(), ones()};
            fetch(h[i], i);
        }
#pragma unroll 1
        for (int base = 0; base < rows; base += AHEAD) {
            float dots[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                const int row = base + i;
                const Chunks parts = interleaved() ? h[i].separated() : h[i];
                const Chunk g = {parts.first}, u = {parts.second}, da = {staged(team, top + row, lane)};
                const float scale = shuffle(scales, row);
                float dg[CHUNK], du[CHUNK], a[CHUNK], dot = 0;
#pragma unroll
                for (int j = 0; j < CHUNK; j++) {
                    const ActivationGradient at = activation.gradient(g[j], u[j], scale * da[j]);
                    dot = fmaf(da[j], at.a, dot);
                    a[j] = scale * at.a, dg[j] = at.dg, du[j] = at.du;
                }
                fetch(h[i], row + AHEAD);
                dots[i] = inside ? dot : 0.0f;
                Chunks dh = {Chunk::of(dg).words, Chunk::of(du).words};
                if (interleaved())
                    dh = dh.interleaved();
                const uint4 scaled = Chunk::of(a).words;
                const bool writes = inside && row < rows;
                uint16_t *to = product.dh[first_row + row] + place.x;
                if (writes)
                    *reinterpret_cast<uint4 *>(to) = dh.first;
                if (writes && gated())
                    *reinterpret_cast<uint4 *>(to + place.y) = dh.second;
                if (writes && product.a.data)
                    *reinterpret_cast<uint4 *>(product.a[first_row + row] + column) = scaled;
            }
            const float dot = sums_of_four(dots);
            const int row = base + lane / 8;
            if (product.dscale_parts && lane % 8 == 0 && row < rows)
                product.dscale_parts[int64_t(tile.n) * product.rows + first_row + row] = dot;
        }
    }

    /* Lanes 8i to 8i + 7 get the warp's sum of values[i], in six shuffles for all four. */
    DEVICE static float sums_of_four(const float (&values)[4]) {
        const auto trade = [](float low, float high, int bit) {
            const bool upper = lane_id() & bit;
            return (upper ? high : low) + shuffle_xor(upper ? low : high, bit);
        };
        return warp_sum(trade(trade(values[0], values[2], 16), trade(values[1], values[3], 16), 8), 8);
    }

    /* Calls write(address, sum) on a round of unrounded sums, with lanes along C's contiguous axis. */
    template <class Element, class Write>
    DEVICE void for_each_wide(const Tile &tile, Part part, int team, int box, Write write) const {
        const float *c = reinterpret_cast<const float *>(&shared.c[team]);
        const int column = product.column(tile, box);
        const int columns = least(product.n_width - column, least(product.boxes(tile) - box, WIDE_BOXES) * BOX);
        const int64_t stride = product.wide.stride;
        Element *to = static_cast<Element *>(product.wide.data) + tile.expert * product.wide_expert_stride;
        if (product.transpose) {
            const int m = thread() % BOX;
            to += column * stride + part.first + m;
#pragma unroll 8
            for (int n = thread() / BOX; n < (m < part.count ? columns : 0); n += EPILOGUE_THREADS / BOX)
                write(to + n * stride, c[wide_place(m, n)]);
        } else {
            to += part.first * stride + column + thread();
#pragma unroll 16
            for (int m = 0; m < (thread() < columns ? part.count : 0); m++)
                write(to + m * stride, c[wide_place(m, thread())]);
        }
    }

    /* Each element has one writer, so adding in L2 is as repeatable as a load and a store, and the
     * warp need not wait for it. */
    DEVICE void store_wide(const Tile &tile, Part part, int team, int box) const {
        if (!product.accumulate)
            for_each_wide<float>(tile, part, team, box, [](float *to, float sum) { *to = sum; });
        else if (tile.begin == tile.end)
            return;
        else if (product.wide.dtype == MOE_F32)
            for_each_wide<float>(tile, part, team, box, [](float *to, float sum) { add_to_global(to, sum); });
        else
            for_each_wide<T>(tile, part, team, box,
                             [](T *to, float sum) { *to = from_float<T>(to_float(*to) + sum); });
    }

    DEVICE void operator()(const Tile &tile) {
        const int rounds = product.output == WIDE ? ceil_div(product.boxes(tile), WIDE_BOXES) : 1;
#pragma unroll 1
        for (int turn = 0; turn < rounds * TEAMS; turn++) {
            const int team = turn % TEAMS;
            const Part part(product, tile, team);
            if (part.count == 0)
                continue;
            shared.staged[team].wait(received >> team);
            received ^= 1 << team;

            const bool stores = product.stores && thread() == 0;
            if (stores)
                store(tile, part, team);
            sync_warp();
            if (product.output == DEACTIVATE && team == 0)
                prefetch_h(tile);
            if (product.output == WIDE)
                store_wide(tile, part, team, turn / TEAMS * WIDE_BOXES);
            else if (product.output != STORE)
                with_activation<true>(product.activation, [&](const auto &activation) {
                    if (product.output == ACTIVATE)
                        activate(tile, part, team, activation);
                    else
                        deactivate(tile, part, team, activation);
                });
            if (stores)
                await_box_reads();
            sync_warp();
            if (lane_id() == 0)
                shared.drained[team].arrive();
        }
    }
};

#endif
