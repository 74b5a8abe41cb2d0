/* The math warpgroups. Each multiplies its part of a tile, leaves the rounded result in shared
 * memory for the epilogue, and goes straight on to the next tile. */
#ifndef MOE_SM90_MAINLOOP_CUH
#define MOE_SM90_MAINLOOP_CUH

#include "plain_swiglu.cuh"
#include "shifted_a.cuh"
#include "tiles.cuh"
#include "wide.cuh"

/* The row of 16 bytes that a lane names, when its warp moves 16 x 16 elements between registers and
 * a box: the warp's 16 along m, and the first 16 along the other axis. */
template <Major MAJOR>
DEVICE uint32_t slice_offset() {
    const int lane = lane_id(), warp = warp_id() % TEAM_WARPS;
    if (MAJOR == K_MAJOR)
        return box_offset(16 * warp + lane % 16, lane / 16);
    return box_offset(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
}

/* Sums, once they are rounded. */
constexpr int BOX_PAIRS = BOX_SUMS / 2;
template <int BOXES>
using Pairs = uint32_t[BOXES * BOX_PAIRS];

/* Where a team is in the rings of barriers. It carries over from one product to the next. */
struct Progress {
    uint32_t clock, a_offset, b_offset, handed;
};

template <class T, Major A, Major B, bool SHIFTED>
struct MathTeam {
    static constexpr bool WEIGHT_GRADIENT = A == MN_MAJOR;

    const Chain &chain;
    const Product &product;
    Shared &shared;
    int team;
    Progress &progress;
    uint32_t consumed = in_block(shared.consumed[0].address(), lane_id() % CLUSTER_BLOCKS);
    uint32_t &clock = progress.clock, &a_offset = progress.a_offset, &b_offset = progress.b_offset;
    bool gathered = shuffle(product.index != nullptr, 0);
    /* Where this lane stages its first slice. Behind a shuffle, it is not worked out every tile. */
    uint32_t staging =
        shuffle(shared_address(&shared.c[team]) +
                    (product.transpose ? slice_offset<MN_MAJOR>() : slice_offset<K_MAJOR>()),
                lane_id());

    /* Takes a step: waits for its operands, calls multiply(a, b) on their descriptors, and gives
     * the stage back. The teams issue by turns, so that one keeps the tensor cores busy while the
     * other waits for its results or stages them. Waiting within the step frees the stage soonest.
     */
    template <bool IDLE = false, class Multiply>
    DEVICE void take_step(Multiply multiply) {
        const uint32_t barrier = clock % RING_BARRIERS, phase = clock / RING_BARRIERS;
        const auto &stage = *reinterpret_cast<ShiftedStage *>(shared.pool + a_offset);
        const uint32_t a = descriptor_of(shared.pool + team * BOX_BYTES) + (a_offset >> 4);
        const uint32_t b = descriptor_of(shared.pool) + (b_offset >> 4);
        clock++, a_offset = chain.a_ring.after(a_offset), b_offset = chain.b_ring.after(b_offset);
        shared.loaded[barrier].wait(phase);
        if (SHIFTED && !IDLE)
            shift_box(stage, team);
        if (SHIFTED || gathered)
            fence_async_proxy();
        await_turn(team);
        multiply(a, b);
        pass_turn(1 - team);
        wgmma_wait<0>();
        arrive_in_cluster_if(lane_id() < CLUSTER_BLOCKS, consumed + barrier * sizeof(Barrier));
    }

    /* N = 256 goes as two halves, as one wgmma may not name more registers than a launch grants. */
    template <int BOXES>
    DEVICE void multiply(Sums<BOXES> &sums, int steps) {
        constexpr int AT_ONCE = BOXES == TILE_BOXES ? BOXES / 2 : BOXES;
        const auto step = [&](bool first) {
            take_step([&](uint32_t a, uint32_t b) {
                wgmma_begin();
#pragma unroll
                for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
                    for (int box = 0; box < BOXES; box += AT_ONCE)
                        wgmma<T, AT_ONCE * BOX, A, B>(
                            &sums[box * BOX_SUMS], slice_of<A>(a, slice),
                            slice_of<B>(b + box * (BOX_BYTES >> 4), slice), !first || slice > 0);
                wgmma_commit();
            });
        };
        step(true);
#pragma unroll 1
        while (--steps > 0)
            step(false);
    }

    /* A warp holds a tile's bias in pairs: 32 of them a box, one a lane. */
    template <int BOXES>
    DEVICE void fetch_bias(const Tile &tile, uint32_t (&pairs)[BOXES]) const {
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
            const int column = product.column(tile, box) + 2 * lane_id();
            const uint16_t *row =
                product.bias[tile.expert] + product.half(box) * product.bias_width;
            pairs[box] =
                column < product.bias_width ? *reinterpret_cast<const uint32_t *>(row + column) : 0;
        }
    }

    template <int BOXES>
    DEVICE static void add_bias(Sums<BOXES> &sums, const uint32_t (&pairs)[BOXES]) {
#pragma unroll
        for (int chunk = 0; chunk < BOXES * BOX_CHUNKS; chunk++) {
            const float2 bias = unpack_pair<T>(
                shuffle(pairs[chunk / BOX_CHUNKS], chunk % BOX_CHUNKS * 4 + lane_id() % 4));
            sums[4 * chunk] += bias.x;
            sums[4 * chunk + 1] += bias.y;
            sums[4 * chunk + 2] += bias.x;
            sums[4 * chunk + 3] += bias.y;
        }
    }

    template <int BOXES>
    DEVICE static void round(Pairs<BOXES> &pairs, const Sums<BOXES> &sums) {
#pragma unroll
        for (int i = 0; i < BOXES * BOX_PAIRS; i++)
            pairs[i] = pack_pair<T>(sums[2 * i], sums[2 * i + 1]);
    }

    /* Box j gets columns 64j to 64j + 63: along its rows, or transposed, as its rows. */
    template <int BOXES, bool TRANSPOSE>
    DEVICE void stage(const Pairs<BOXES> &pairs) const {
        const uint32_t first = opaque(staging);
#pragma unroll
        for (int box = 0; box < BOXES; box++) {
#pragma unroll
            for (int chunk = 0; chunk < BOX_CHUNKS; chunk += 2) {
                const uint32_t *p = &pairs[box * BOX_PAIRS + 2 * chunk];
                const uint32_t row =
                    TRANSPOSE ? first + chunk * CHUNK * BOX_ROW_BYTES : first ^ chunk * 16;
                store_matrices<TRANSPOSE>(row + box * BOX_BYTES, {p[0], p[1], p[2], p[3]});
            }
        }
    }

    /* Boxes `first` and the next, unrounded. */
    template <int BOXES, bool TRANSPOSE>
    DEVICE void stage_wide(const Sums<BOXES> &sums, int first) const {
        const uint32_t thread = opaque(threadIdx.x % TEAM_THREADS);
        const uint32_t m = thread / WARP * 16 + thread % WARP / 4, n = thread % 4 * 2;
        char *c = shared.c[team][0].bytes;
#pragma unroll
        for (int chunk = 0; chunk < least(BOXES - first, WIDE_BOXES) * BOX_CHUNKS; chunk++) {
#pragma unroll
            for (int down = 0; down < 2; down++) {
                const float *s = &sums[first * BOX_SUMS + 4 * chunk + 2 * down];
                /* Eight lines further, or a box further along them, the swizzle is the same. */
                if constexpr (TRANSPOSE) {
                    char *lines = c + wide_offset(chunk * CHUNK, 0);
                    *reinterpret_cast<float *>(lines + wide_offset(n, m + 8 * down)) = s[0];
                    *reinterpret_cast<float *>(lines + wide_offset(n + 1, m + 8 * down)) = s[1];
                } else {
                    const int at = chunk * CHUNK % BOX_FLOATS;
                    char *box = c + wide_offset(8 * down, chunk * CHUNK - at);
                    *reinterpret_cast<float2 *>(box + wide_offset(m, at + n)) = {s[0], s[1]};
                }
            }
        }
    }

    DEVICE void stage_zeros() const {
        uint4 *c = reinterpret_cast<uint4 *>(&shared.c[team]);
        for (uint32_t i = threadIdx.x % TEAM_THREADS; i < TILE_BOXES * BOX_BYTES / sizeof *c;
             i += TEAM_THREADS)
            c[i] = {};
    }

    template <class Stage>
    DEVICE void hand_over(Stage fill) {
        shared.drained[team].wait(progress.handed++ - 1);
        fill();
        shared.staged[team].arrive();
    }

    /* Hands over h, if it is wanted, and then a. */
    template <int BOXES>
    DEVICE void activate(const Pairs<BOXES> &h) {
        if (product.h.data)
            hand_over([&] { stage<BOXES, false>(h); });
        Pairs<BOXES / 2> a;
#pragma unroll
        for (int i = 0; i < BOXES / 2 * BOX_PAIRS; i++) {
            const uint32_t *gates = &h[i / BOX_PAIRS * BOX_PAIRS + i];
            const float2 g = unpack_pair<T>(gates[0]), u = unpack_pair<T>(gates[BOX_PAIRS]);
            a[i] = pack_pair<T>(PlainSwiglu().value(g.x, u.x), PlainSwiglu().value(g.y, u.y));
        }
        hand_over([&] { stage<BOXES / 2, false>(a); });
    }

    template <int BOXES, bool TRANSPOSE>
    DEVICE void finish(const Tile &tile, const Sums<BOXES> &sums) {
        if (WEIGHT_GRADIENT ? tile.expert < product.first_rounded : product.output == WIDE) {
#pragma unroll
            for (int box = 0; box < BOXES; box += WIDE_BOXES)
                hand_over([&] { stage_wide<BOXES, TRANSPOSE>(sums, box); });
            return;
        }
        Pairs<BOXES> pairs;
        round<BOXES>(pairs, sums);
        if constexpr (!WEIGHT_GRADIENT && BOXES % 2 == 0)
            if (product.output == TEAMS_ACTIVATE)
                return activate<BOXES>(pairs);
        hand_over([&] { stage<BOXES, TRANSPOSE>(pairs); });
    }

    template <int BOXES>
    DEVICE void take(const Tile &tile, int steps) {
        const bool biased = !WEIGHT_GRADIENT && product.bias.data && tile.m == 0;
        uint32_t bias[BOXES];
        if (biased && !SHIFTED)
            fetch_bias(tile, bias);

        Sums<BOXES> sums;
        multiply<BOXES>(sums, steps);
        pin_sums(sums);
        if (biased && SHIFTED) /* which has no registers to hold it meanwhile */
            fetch_bias(tile, bias);
        if (biased)
            add_bias(sums, bias);

        if (WEIGHT_GRADIENT && product.transpose)
            finish<BOXES, true>(tile, sums);
        else
            finish<BOXES, false>(tile, sums);
    }

    DEVICE void operator()(const Tile &tile) {
        const int steps = tile.steps, boxes = tile.boxes;
        clock = shuffle(clock, 0), a_offset = shuffle(a_offset, 0), b_offset = shuffle(b_offset, 0);
        const bool idle = tile.part(team).count == 0;
        if (__builtin_expect(!idle && steps > 0 && boxes == 4, true)) {
            take<4>(tile, steps);
        } else if (idle) {
#pragma unroll 1
            for (int step = 0; step < steps; step++)
                take_step<true>([](uint32_t, uint32_t) {});
        } else if (steps == 0) {
            for (int box = 0; box < boxes; box += product.output == WIDE ? WIDE_BOXES : TILE_BOXES)
                hand_over([&] { stage_zeros(); });
        } else if (boxes == 3) {
            take<3>(tile, steps);
        } else if (boxes == 2) {
            take<2>(tile, steps);
        } else {
            take<1>(tile, steps);
        }
    }
};

template <class T, bool SHIFTED>
DEVICE void multiply_chain(const Chain &chain, Shared &shared, int team) {
    Tiles tiles = {shared};
    Progress progress = {0, chain.a_ring.begin, chain.b_ring.begin, 0};
    if (chain.links[0].weight_gradient)
        return tiles.for_each(MathTeam<T, MN_MAJOR, MN_MAJOR, SHIFTED>{chain, chain.links[0],
                                                                       shared, team, progress});
#pragma unroll 1
    for (int link = 0; link < (SHIFTED ? 1 : chain.length); link++) {
        const Product &product = chain.links[link];
        if (product.b_major == K_MAJOR)
            tiles.for_each(
                MathTeam<T, K_MAJOR, K_MAJOR, SHIFTED>{chain, product, shared, team, progress});
        else
            tiles.for_each(
                MathTeam<T, K_MAJOR, MN_MAJOR, SHIFTED>{chain, product, shared, team, progress});
    }
}

template <class T>
DEVICE void do_math(const Chain &chain, Shared &shared, int team) {
    if (team == 1)
        pass_turn(0);
    if (chain.links[0].shifted)
        multiply_chain<T, true>(chain, shared, team);
    else
        multiply_chain<T, false>(chain, shared, team);
}

#endif
