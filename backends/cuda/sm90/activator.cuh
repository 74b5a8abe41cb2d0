/* The epilogue's arithmetic: a staged part's activation, or its gradient. It reads the sums as they
 * were rounded, so the backward pass recomputes from h exactly the activation that the forward pass
 * used. */
#ifndef MOE_SM90_ACTIVATOR_CUH
#define MOE_SM90_ACTIVATOR_CUH

#include "mainloop.cuh"
#include "unaligned.cuh"

/* The two chunks of h behind one chunk of a: gate and up, or 8 interleaved pairs. */
struct Chunks {
    uint4 first, second;

    template <class T>
    DEVICE float at(int i) const {
        return Vector<T, CHUNK>{i < CHUNK ? first : second}[i % CHUNK];
    }
};

template <class T>
struct Activator {
    using Chunk = Vector<T, CHUNK>;

    const Product &product;
    Shared &shared;
    int warp; /* within the warpgroup */

    DEVICE bool gated() const { return product.activation.gate_layout != MOE_GATE_NONE; }
    DEVICE bool interleaved() const {
        return product.activation.gate_layout == MOE_GATE_INTERLEAVED;
    }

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

    /* A part's lines of a. Each chunk is staged where its gates were. */
    DEVICE StagedLines lines_of_a(const Tile &tile, Part part) const {
        const int column = tile.column >> interleaved();
        return {{product.a[part.first] + column, product.a.stride},
                part.count,
                least(product.width - column, tile.boxes * BOX >> gated()),
                {0, product.paired, interleaved()}};
    }

    /* Likewise of h, or of one half of it if boxes are paired. */
    DEVICE StagedLines lines_of_h(const Tile &tile, Part part, int half) const {
        const int column = product.column(tile, 0);
        return {{product.h[part.first] + half * product.width + column, product.h.stride},
                part.count,
                lines_of_a(tile, part).length << interleaved(),
                {half, product.paired, false}};
    }

    /* A thread takes one chunk of a in every few rows. It stores them, or else stages them. */
    template <bool INTERLEAVED, class Function>
    DEVICE void activate(const StagedLines &lines, int team, const Function &activation) const {
        constexpr int BATCH = 4;
        const int shift = line_shift(lines.length), step = EPILOGUE_THREADS >> shift;
        const int chunk = epilogue_thread() & ((1 << shift) - 1), top = epilogue_thread() >> shift;
        if (chunk * CHUNK >= lines.length)
            return;
        const auto staged = [&](uint32_t offset) {
            return reinterpret_cast<uint4 *>(shared.c[team]->bytes + offset);
        };
        const int stored_rows = product.unaligned ? 0 : lines.count;
        uint16_t *a_row = lines.to[top] + chunk * CHUNK;
        uint32_t places[BATCH];
        Chunks h[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            places[i] = lines.order.offset(top + i * step, chunk);
            h[i].second = ones();
        }
#pragma unroll 1
        for (int row = top; row < lines.count; row += BATCH * step) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                h[i].first = *staged(places[i]);
                if (INTERLEAVED || product.paired)
                    h[i].second =
                        *staged(INTERLEAVED ? places[i] ^ VECTOR_BYTES : places[i] + BOX_BYTES);
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++, a_row += step * lines.to.stride) {
                float a[CHUNK];
#pragma unroll
                for (int j = 0; j < CHUNK; j++)
                    a[j] =
                        activation.value(h[i].template at<T>(INTERLEAVED ? 2 * j : j),
                                         h[i].template at<T>(INTERLEAVED ? 2 * j + 1 : j + CHUNK));
                const uint4 words = Chunk::of(a).words;
                store_if(row + i * step < stored_rows, a_row, words);
                if (product.unaligned)
                    *staged(places[i]) = words;
                places[i] += BATCH * step * BOX_ROW_BYTES;
            }
        }
    }

    /* Where a's column lies in h: the first chunk, and how much further the second. */
    DEVICE int2 place_in_h(int column) const {
        return interleaved() ? make_int2(2 * column, CHUNK) : make_int2(column, product.width);
    }

    /* A warp takes 16 rows, in turns of one, or of more if they are short. It works on four turns
     * while the next four of h load. There is one warp to a scheduler and nothing hides its stalls,
     * so the loop has no branch and little addressing. */
    template <bool INTERLEAVED, class Function>
    DEVICE void deactivate(const Tile &tile, Part part, int team,
                           const Function &activation) const {
        constexpr int WARP_ROWS = BOX / EPILOGUE_WARPS, BATCH = 4;
        const int row_shift = line_shift(tile.boxes * BOX), row_lanes = 1 << row_shift;
        const int shift = 5 - row_shift; /* from turns to rows */
        const int lane = opaque(lane_id()), chunk = lane & (row_lanes - 1), top = warp * WARP_ROWS;
        const int rows = least(part.count - top, WARP_ROWS), own = lane >> row_shift;
        const int first_row = part.first + top, turns = (rows - own + (1 << shift) - 1) >> shift;
        const int column = product.column(tile, 0) + chunk * CHUNK;
        const bool inside = chunk < tile.boxes * BOX_CHUNKS && column < product.width;
        const int2 place = place_in_h(column);
        const float scales = product.scale && lane < rows ? product.scale[first_row + lane] : 1.0f;

        const int first_turns = inside ? turns : 0, second_turns = gated() ? first_turns : 0;
        const int a_turns = product.a.data ? first_turns : 0;
        const uint16_t *h_row = product.h[first_row + own] + place.x;
        uint16_t *dh_row = product.dh[first_row + own] + place.x;
        uint16_t *a_row = product.a[first_row + own] + column;
        Chunks next[BATCH];
        const auto fetch = [&](int base) {
#pragma unroll
            for (int i = 0; i < BATCH; i++, h_row += product.h.stride << shift) {
                load_if(base + i < first_turns, next[i].first, h_row);
                load_if(base + i < second_turns, next[i].second,
                        h_row + (INTERLEAVED ? CHUNK : place.y));
            }
        };
#pragma unroll
        for (Chunks &chunks : next)
            chunks = {ones(), ones()};
        fetch(0);
#pragma unroll 1
        for (int base = 0; base << shift < rows; base += BATCH) {
            Chunks h[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                h[i] = next[i];
            fetch(base + BATCH);
            float dots[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH;
                 i++, dh_row += product.dh.stride << shift, a_row += product.a.stride << shift) {
                const int turn = base + i, row = (turn << shift) + own;
                const Chunk da = {staged(team, top + row, chunk)};
                const float scale = shuffle(scales, row);
                float dh[2][CHUNK], a[CHUNK], dot = 0;
#pragma unroll
                for (int j = 0; j < CHUNK; j++) {
                    const int g = INTERLEAVED ? 2 * j : j, u = INTERLEAVED ? g + 1 : g + CHUNK;
                    const ActivationGradient at = activation.gradient(
                        h[i].template at<T>(g), h[i].template at<T>(u), scale * da[j]);
                    dot = fmaf(da[j], at.a, dot);
                    a[j] = scale * at.a;
                    dh[g / CHUNK][g % CHUNK] = at.dg;
                    dh[u / CHUNK][u % CHUNK] = at.du;
                }
                dots[i] = inside ? dot : 0.0f;
                store_if(turn < first_turns, dh_row, Chunk::of(dh[0]).words);
                store_if(turn < second_turns, dh_row + (INTERLEAVED ? CHUNK : place.y),
                         Chunk::of(dh[1]).words);
                store_if(turn < a_turns, a_row, Chunk::of(a).words);
            }
            const float dot = sums_of_four(dots, row_lanes);
            if (product.dscale_parts && chunk < BATCH && base + chunk < turns)
                product.dscale_parts[int64_t(tile.n) * product.rows +
                                     uint32_t(first_row + ((base + chunk) << shift) + own)] = dot;
        }
    }

    /* Lane i of each group of `lanes` gets its sum of values[i], in six shuffles for all four. */
    DEVICE static float sums_of_four(const float (&values)[4], int lanes) {
        const auto trade = [](float low, float high, int bit) {
            const bool upper = lane_id() & bit;
            return (upper ? high : low) + shuffle_xor(upper ? low : high, bit);
        };
        float sum = trade(trade(values[0], values[2], 2), trade(values[1], values[3], 2), 1);
#pragma unroll
        for (int bit = 4; bit < WARP; bit *= 2) {
            const float other = shuffle_xor(sum, bit);
            sum += bit < lanes ? other : 0.0f;
        }
        return sum;
    }
};

#endif
