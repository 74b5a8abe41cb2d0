/* The gradient of route. A block builds a tile of dlogits in shared memory, with a team of its
 * threads for each token. The team fills the row as if no expert had been chosen, and then adds to
 * the entries of those that were. Each slot marks its entry, so only ids that do repeat are
 * searched for. */
#include <initializer_list>

#include "kernels.h"
#include "routing/team.cuh"
#include "routing/tile.cuh"
#include "tiling.cuh"

namespace {

/* Of a block of several teams, and of the largest team in one block. */
constexpr int GRAD_THREADS = 128, MOST_LANES = 256;
/* A thread's share of a tile. More spread its fixed costs wider, and fewer are done sooner. */
constexpr int MOST_CELLS = 48, FEW_CELLS = 4;
/* The slots that a lane keeps in registers. It reads any others twice. */
constexpr int HELD_SLOTS = 4;

struct RouteGrad {
    moe_routing routing;
    AnyFloats logits, add, dlogits;
    AnyInts ids;
    const float *dweights, *weights; /* weights, if any, stand in for the logits */
    int tokens, experts;
    uint32_t *fault;
};

struct GradLayout {
    Team team;
    int part_shift; /* log2 of a row's blocks. They are a team only where they need to be. */
    TileShape tile;
};

/* The derivative of a score by its own logit, but for softmax's denominator. */
DEVICE float slope(int32_t kind, float logit, float score) {
    if (kind == MOE_SIGMOID)
        return score * sigmoid(-logit);
    return score == 0.0f ? 0.0f : __fdividef(sigmoid(logit), 2.0f * score);
}

/* Where scores come from. Only with SOFTMAX has every logit a gradient. */
enum class Source { WEIGHTS, SOFTMAX, OWN_LOGIT };

/* As it is loaded. To widen the id would be to wait for it. */
struct Slot {
    int32_t id, id_top; /* the same word twice, for i32 */
    float dweight, weight;
};

struct ScoredSlot {
    int cell;                    /* or -1 if it is not for this thread to write */
    float dweight, score, slope; /* 0 without a route */
};

/* One thread's part in a tile. Every function is for whole warps, and the whole team. */
template <Source SOURCE>
struct Gradient {
    const RouteGrad &call;
    const GradLayout &layout;
    const LogitTile tile;
    const int lanes = layout.team.lanes(), lane = int(threadIdx.x) & (lanes - 1);
    const uint32_t row = threadIdx.x >> layout.team.lane_shift;
    const int token = tile.token + least(row, tile.rows - 1), top_k = call.routing.top_k;
    /* Each warp of a wide team goes through all the slots. */
    const int slot_lanes = least(lanes, WARP), slot_lane = lane & (WARP - 1);
    const int slots = row < tile.rows ? top_k : 0;

    /* A bit for each cell. */
    DEVICE uint32_t *marks() const {
        return reinterpret_cast<uint32_t *>(tile.cells()) + layout.tile.cells();
    }
    DEVICE void sync() const { lanes > WARP ? __syncthreads() : sync_warp(); }

    template <class Visit>
    DEVICE void for_each_held(Visit visit) const {
        for_each_lane_slot<HELD_SLOTS>(slot_lane, slot_lanes, top_k, visit);
    }

    DEVICE Slot slot_at(int k) const {
        const uint32_t at = token * top_k + k, wide = call.ids.wide;
        const int32_t *words = static_cast<const int32_t *>(call.ids.data);
        return {words[at << wide], words[at << wide | wide], call.dweights[at],
                SOURCE == Source::WEIGHTS ? call.weights[at] : 0.0f};
    }

    DEVICE int64_t id_of(Slot slot) const {
        return int64_t(uint64_t(call.ids.wide ? slot.id_top : slot.id >> 31) << 32 |
                       uint32_t(slot.id));
    }

    /* `in_tile` tells that the row is there, whole and as logits. */
    DEVICE ScoredSlot scored(Slot slot, bool exists, Scores scores, bool in_tile) const {
        const int id = checked_id(id_of(slot), call.experts, call.fault);
        if (id < 0 || !exists)
            return {-1, 0.0f, 0.0f, 0.0f};
        /* Each cell is left to one warp. */
        const uint32_t column = id - tile.column;
        const int cell = column < tile.width && lane < WARP ? int(tile.start_of(row) + column) : -1;
        if (SOURCE == Source::WEIGHTS)
            return {cell, slot.dweight, slot.weight * scores.share, slot.weight * scores.share};
        const float logit =
            in_tile ? tile.cells()[tile.start_of(row) + id] : call.logits.get(token, id);
        if (SOURCE == Source::SOFTMAX) {
            const float score = softmax_term(logit, scores.peak) * scores.share;
            return {cell, slot.dweight, score, score};
        }
        const float score = scores.kind == MOE_SIGMOID ? sigmoid(logit) : sqrt_softplus(logit);
        return {cell, slot.dweight, score, slope(scores.kind, logit, score)};
    }

    DEVICE Scores softmax_of_row() const {
        const bool out_of_reach = layout.part_shift > layout.team.block_shift;
        const Denominator own = out_of_reach ? denominator_of(TokenLogits{call.logits, token},
                                                              {lane, lanes, call.experts})
                                             : tile.denominator(row, lane, lanes);
        return (lanes > WARP ? layout.team.total(own) : own.across(lanes)).scores();
    }

    /* Turns the row's logits into their terms times a factor. 0 also clears those that are NaN. */
    DEVICE void scale_terms(float peak, float factor) const {
        tile.walk(row, lane, lanes, [&](auto &cells) {
            auto own = cells;
#pragma unroll
            for (float &value : own.values)
                value = factor == 0.0f ? 0.0f : softmax_term(value, peak) * factor;
            cells = own;
        });
    }

    /* Of the slots that name the same expert as slot k, the first gets the sum of their dweight -
     * center - shift. Returns whether k is that one. */
    DEVICE bool sum_repeats(int k, float center, float shift, float &dscore) const {
        const int64_t id = id_of(slot_at(k));
        dscore = 0.0f;
#pragma unroll 1
        for (int other = 0; other < top_k; other++)
            if (const Slot slot = slot_at(other); id_of(slot) == id) {
                if (other < k)
                    return false;
                dscore += slot.dweight - center - shift;
            }
        return true;
    }

    DEVICE void differentiate(const Slot (&loaded)[HELD_SLOTS]) const {
        const moe_routing &routing = call.routing;
        const Scores scores = SOURCE == Source::SOFTMAX
                                  ? softmax_of_row()
                                  : Scores{routing.score, 0.0f, __fdividef(1.0f, routing.scale)};
        const auto for_each_later = [&](int first, auto visit) {
#pragma unroll 1
            for (int k = first; k < slots; k += slot_lanes)
                visit(k, scored(slot_at(k), true, scores, false));
        };
        const int first_later = slot_lane + HELD_SLOTS * slot_lanes;

        /* Renormalized, only differences between dweights count. Taking the first slot's out
         * beforehand keeps them exact when that slot has nearly all the weight. */
        float center = 0.0f, sum = 0.0f, weighted = 0.0f;
        uint32_t marked = 0;
        const auto count = [&](int, ScoredSlot slot) {
            sum += slot.score;
            weighted += slot.score == 0.0f ? 0.0f : slot.score * (slot.dweight - center);
            if (slot.cell >= 0)
                marked |= atomicOr(marks() + (slot.cell >> 5), 1u << (slot.cell & 31)) >>
                          (slot.cell & 31);
        };
        ScoredSlot held[HELD_SLOTS];
        for_each_held([&](int i, int k) {
            held[i] = scored(loaded[i], k < slots, scores,
                             SOURCE == Source::SOFTMAX && layout.part_shift == 0);
            if (i == 0 && routing.renormalize)
                center = shuffle(held[0].dweight, lane_id() - slot_lane);
            count(k, held[i]);
        });
        for_each_later(first_later, count);
        const bool repeats = warp_ballot(marked & 1);
#pragma unroll 1
        for (int step = 1; step < slot_lanes; step *= 2) {
            sum += shuffle_xor(sum, step);
            weighted += shuffle_xor(weighted, step);
        }

        /* A slot's score has the gradient (dweight - center - shift) * factor. `mean` is the sum of
         * those times their scores, which softmax takes from every expert's. */
        float shift = 0.0f, factor = routing.scale, mean = routing.scale * weighted;
        if (routing.renormalize) {
            const float inverse = fast_reciprocal(sum + RENORMALIZE_EPSILON),
                        slack = RENORMALIZE_EPSILON * inverse;
            shift = weighted * inverse - center * slack;
            factor *= inverse;
            mean = routing.scale * (center + shift) * slack;
        }
        if (SOURCE == Source::SOFTMAX) {
            sync();
            scale_terms(scores.peak, mean == 0.0f ? 0.0f : -mean * scores.share);
            sync();
        }
        if (!repeats)
            for_each_held([&](int i, int) {
                if (held[i].cell >= 0)
                    tile.cells()[held[i].cell] +=
                        held[i].slope * factor * (held[i].dweight - center - shift);
            });
        for_each_later(repeats ? slot_lane : first_later, [&](int k, ScoredSlot slot) {
            float dscore = slot.dweight - center - shift;
            if (slot.cell >= 0 && (!repeats || sum_repeats(k, center, shift, dscore)))
                tile.cells()[slot.cell] += slot.slope * factor * dscore;
        });
    }

    DEVICE void run() const {
        Slot loaded[HELD_SLOTS];
        for_each_held([&](int i, int k) { loaded[i] = slot_at(least(k, top_k - 1)); });
#pragma unroll 1
        for (int i = int(threadIdx.x); i * 32 < layout.tile.cells(); i += int(blockDim.x))
            marks()[i] = 0;
        const AnyFloats add = {call.add.data, call.add.stride, MOE_F32};
        if (SOURCE == Source::SOFTMAX)
            tile.load(call.logits);
        else if (add.data)
            tile.load(add);
        else
            tile.clear();
        __syncthreads();
        differentiate(loaded);
        __syncthreads();
        if (SOURCE == Source::SOFTMAX && add.data) {
            tile.load<true>(add);
            __syncthreads();
        }
        tile.store(call.dlogits);
    }
};

template <Source SOURCE>
__global__ void __launch_bounds__(MOST_LANES)
    route_grad(RouteGrad call, GradLayout layout, int first_token) {
    if (SOURCE == Source::SOFTMAX && layout.team.block_shift > 0)
        sync_cluster();
    await_earlier_kernels();
    const int token = first_token + int(blockIdx.x >> layout.part_shift) * layout.tile.rows;
    const int part = int(blockIdx.x & ((1 << layout.part_shift) - 1));
    const int column = least(part * layout.tile.width, call.experts);
    const LogitTile tile(layout.tile, call.dlogits, token, column, call.tokens, call.experts);
    Gradient<SOURCE>{call, layout, tile}.run();
}

GradLayout layout_of(const moe_route_grad_args &args, bool softmax, const gpu_device &device) {
    constexpr int LARGEST = GPU_MAX_CLUSTER * MOST_LANES, BUSY_THREADS = 512;
    const int experts = int(args.dlogits.shape[1]);
    int needed =
        most(ceil_div(experts, MOST_CELLS), least(ceil_div(args.routing.top_k, HELD_SLOTS), WARP));
    /* Rows that lie far apart get a block each. */
    for (const moe_tensor *matrix : {&args.logits, &args.add, &args.dlogits})
        if (!TileShape::reaches(matrix->stride[0], GRAD_THREADS))
            needed = most(needed, 2 * WARP);
    /* A cluster's barriers take as long as a block does over this many cells. */
    const bool alone = softmax && experts <= MOST_LANES * 4 * FEW_CELLS;
    const int useful = least(most(experts / FEW_CELLS, least(args.routing.top_k, WARP)),
                             alone ? MOST_LANES : LARGEST);
    const int shift = team_shift(args.dlogits.shape[0], least(needed, LARGEST), useful,
                                 int64_t(device.processors) * BUSY_THREADS);
    const int lane_shift = least(shift, log2_of(MOST_LANES)), part_shift = shift - lane_shift;
    const bool clustered = softmax && 1 << part_shift <= gpu_cluster_limit(device);
    const int rows = 1 << lane_shift > WARP ? 1 : GRAD_THREADS >> lane_shift;
    const int width = part_shift > 0 ? ceil_div(experts, WARP << part_shift) * WARP : experts;
    return {{lane_shift, clustered ? part_shift : 0},
            part_shift,
            TileShape::of(args.dlogits, rows, width, softmax ? 1 << lane_shift : WARP)};
}

moe_status run(const moe_launch *launch, const moe_op *op) {
    const auto &args = args_of<moe_route_grad_args>(op);
    const RouteGrad call = {args.routing,
                            floats_of(args.logits),
                            floats_of(args.add),
                            floats_of(args.dlogits),
                            ints_of(args.ids),
                            data_of<float>(args.dweights),
                            data_of<float>(args.weights),
                            int(args.dlogits.shape[0]),
                            int(args.dlogits.shape[1]),
                            device_of(launch).fault};
    const bool softmax = !call.weights && args.routing.score == MOE_SOFTMAX;
    const auto kernel = call.weights ? route_grad<Source::WEIGHTS>
                        : softmax    ? route_grad<Source::SOFTMAX>
                                     : route_grad<Source::OWN_LOGIT>;
    const GradLayout layout = layout_of(args, softmax, device_of(launch));
    const int rows = layout.tile.rows, cells = layout.tile.cells();
    const int64_t at_once = (MAX_GRID_X >> layout.part_shift) * rows;
    moe_status status = MOE_OK;
    for (int64_t first = 0; first < call.tokens && status == MOE_OK; first += at_once) {
        const auto tiles = unsigned(ceil_div(least(call.tokens - first, at_once), rows));
        status = enqueue(launch, kernel, Grid(tiles << layout.part_shift, layout.team.blocks()),
                         rows * layout.team.lanes(), cells * sizeof(float) + cells / 8, call,
                         layout, int(first));
    }
    return status;
}

} // namespace

moe_kernel portable_route_grad = {"portable.by_token", sizeof(moe_route_grad_args), accepts_all,
                                  run};
