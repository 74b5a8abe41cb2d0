/* What the grouped GEMM is asked to do, and how that work is cut up.
 *
 * Every product is C[m,n] = sum over k of A[m,k] B[n,k]:
 *
 *                      m                 n                  k
 *   row product        rows              the weight's out   the weight's in
 *   weight gradient    features of A     features of B      an expert's rows
 *
 * A tile is 256 x 256 of C, and belongs to a cluster of two blocks. Each of their four math
 * warpgroups takes one part of 64 along m. They all share B, which the blocks multicast to each
 * other. Each has its own A, and only A can be gathered or unaligned. */
#ifndef MOE_SM90_PRODUCT_CUH
#define MOE_SM90_PRODUCT_CUH

#include "boxes.cuh"
#include "portable/combine.cuh"
#include "portable/products/runs.cuh"
#include "ptx/access.cuh"
#include "ptx/async.cuh"

constexpr int CLUSTER_BLOCKS = 2;
constexpr int TEAMS = 2; /* math warpgroups in a block */
constexpr int EPILOGUE_WARPS = 4, EPILOGUE_THREADS = EPILOGUE_WARPS * WARP;
constexpr int TILE_M = CLUSTER_BLOCKS * TEAMS * BOX;
constexpr int TILE_BOXES = 4; /* along n, at most */

DEVICE int epilogue_thread() { return int(threadIdx.x % EPILOGUE_THREADS); }

/* Tiles that run together should share operands in L2. 66 clusters make a square of about 8 x 8, so
 * tiles go by bands of about this many along m, with m the faster index. */
constexpr int BAND_TILES = 8;

/* Where the sums go. */
enum Output {
    STORE,          /* rounded to 16 bits */
    UNALIGNED,      /* likewise, to rows that the copy engine cannot address */
    ACTIVATE,       /* likewise as h, if it is wanted, and their activation as a */
    TEAMS_ACTIVATE, /* the same, but the math teams activate: under a short k they have the time */
    DEACTIVATE,     /* they are da, for the activation's gradient */
    WIDE            /* unrounded: for results in f32, and results that accumulate */
};

/* A run of rows that one expert owns. */
struct alignas(16) Band {
    int expert;
    int begin, end;
    int first; /* of a row product: how many tiles along m come before it */
};

DEVICE Band band_of(int expert, Range rows, int first) {
    return {expert, rows.begin, rows.begin + rows.count, first};
}

constexpr int UNOWNED = -1; /* the expert of rows that are to be zeroed */
constexpr int NO_MORE = -2; /* the expert of the tile after a product's last */

/* With more experts than this, none is a long job, and none is cut. */
constexpr int MOST_SORTED = 1024;

/* Written by the scheduling kernel. */
struct Schedule {
    uint32_t claimed;
    int count;
    Band bands[1]; /* and more: one for each tile along m, or for each matrix of a gradient */
};

/* One math warpgroup's share of a tile along m. */
struct Part {
    int first, count;
};

/* The blocks take parts by turns, so that a tile with half the rows takes half the time. */
DEVICE int team_spacing(bool solo) { return solo ? BOX : CLUSTER_BLOCKS * BOX; }

/* A tile as one block sees it. */
struct Tile {
    int expert;
    int begin, end; /* rows: along m in a row product, along k in a weight gradient */
    uint16_t m, n;  /* which tile; in a row product m counts runs of k instead */

    /* These follow from the above. The poster works them out, as the others have no time to. */
    int steps;
    uint8_t boxes;
    bool solo;
    uint8_t counts[TEAMS];
    int first;  /* along m, of the first team */
    int column; /* along n */

    DEVICE Part part(int team) const {
        return team ? Part{first + team_spacing(solo), counts[1]} : Part{first, counts[0]};
    }
};

/* C as the epilogue's threads reach it. */
struct Target {
    AnyFloats rows; /* of C, or of its transpose */
    int64_t stride; /* between experts, or runs */
    bool quads;     /* every run of four elements is whole and aligned */
    bool accumulate;
};

struct Product {
    CUtensorMap a_map, b_map;
    CUtensorMap c_maps[2]; /* the second is for the up half of a concatenated h */

    bool weight_gradient;
    bool shifted; /* A has rows of any alignment */
    Major b_major;
    int rows;
    int m_width; /* of a weight gradient */
    int n_width; /* for paired boxes, of one half */
    int k_width; /* of a row product */
    int m_tiles, n_tiles;
    int tile_boxes, wider_tiles; /* the first tiles have one more box, or pair of boxes */
    bool paired;                 /* B's boxes come by turns from the gate half and the up half */

    bool eager;     /* tiles are claimed in advance */
    bool by_tokens; /* a gradient's runs are in the order of their tokens, not of their sizes */
    int passes;     /* over the experts, each on some of the gathered rows or columns */
    int runs, run_steps; /* k may be cut into runs that each give their own C */

    /* An A that is gathered, or shifted, or both. */
    const int32_t *index;
    const char *source;
    uint32_t source_stride; /* bytes */
    int source_rows;
    uint32_t *fault;

    Rows<const uint16_t> bias;
    int bias_width; /* like n_width, but either may be of a padded copy */

    Output output;
    bool stores;    /* through c_maps */
    bool transpose; /* m is C's contiguous axis */
    Target c;
    int first_rounded; /* of a weight gradient's matrices; those before it are WIDE */

    moe_activation activation;
    int width;      /* I */
    bool unaligned; /* h or a is not in whole, aligned chunks */
    Rows<uint16_t> a, h, dh;
    const float *scale;
    float *dscale_parts; /* [n_tiles, rows] */

    __host__ __device__ int boxes_of(int n) const {
        return tile_boxes + (n < wider_tiles ? 1 + paired : 0);
    }

    /* For each entry of the schedule, or of what stands for it. */
    __host__ __device__ int run_tiles() const {
        return n_tiles * (weight_gradient ? m_tiles : runs);
    }

    /* Of a row product. */
    DEVICE int k_of(const Tile &tile, int step) const { return (tile.m * run_steps + step) * BOX; }

    /* The first column of a box, within its half if boxes are paired. */
    DEVICE int column(const Tile &tile, int box) const {
        return tile.column + (box >> paired) * BOX;
    }

    /* Whether C is a matrix for each expert or run, and not one of rows that may end anywhere. */
    __host__ __device__ bool stacked() const { return weight_gradient || runs > 1; }

    DEVICE int half(int box) const { return box & int(paired); }
};

/* The stages of one operand, in bytes of Shared::pool. */
struct Ring {
    uint32_t stages, stage_bytes, begin, end;

    DEVICE uint32_t after(uint32_t offset) const {
        return offset + stage_bytes == end ? begin : offset + stage_bytes;
    }
};

/* What one launch does. A second product reads the rows that the first leaves, tile by tile as
 * they are finished, so no cluster idles between the two. It has the same offsets, gathers nothing,
 * and only stores its result. Neither is shifted, and the epilogue activates. */
struct Chain {
    Product links[2];
    int length;
    Ring a_ring, b_ring;
    Runs row_runs;      /* a gradient's cuts, or else the tiles along m */
    Schedule *schedule; /* null if the clusters find their tiles by themselves */
    uint32_t *finished; /* for each tile of rows, how much of the first product is done */

    Target whole; /* where k is cut, for the experts that are not. Their numbers follow the runs' */

    Combine<uint16_t> rider; /* for the epilogue's spare time */
    int rider_tokens;

    CUtensorMap activated_map; /* of a, if the teams activate */

    /* Under any routing. */
    __host__ __device__ int most_bands() const {
        return links[0].weight_gradient && links[0].runs == 1 ? row_runs.experts : row_runs.limit;
    }

    /* An expert's tiles start in different runs of TILE_M rows, and after earlier experts' do. */
    DEVICE uint32_t *finished_of(const Tile &tile) const {
        return finished + tile.expert + uint32_t(tile.begin) / TILE_M;
    }

    /* Each epilogue warp of the cluster counts once for each tile. */
    DEVICE uint32_t all_finished() const {
        return links[0].n_tiles * CLUSTER_BLOCKS * EPILOGUE_WARPS;
    }
};

/* Where a box lies in the two kinds of map that tensor_map.cuh makes. */
constexpr int RAGGED_SPAN = 1 << 30;

DEVICE int4 ragged_box(int column, int row, int count) {
    return {column, RAGGED_SPAN - count, row + count, RAGGED_SPAN};
}

DEVICE int4 stack_box(int column, int row, int expert) { return {column, row, expert, 0}; }

/* ---- Shared memory ---- */

constexpr int SWIZZLE_BYTES = 1024; /* its period, to which boxes are aligned */
constexpr int POOL_BYTES = 162 * SWIZZLE_BYTES;
constexpr int RING_BARRIERS = 8; /* step s uses the barriers s % RING_BARRIERS */
constexpr int TILE_SLOTS = 4;

struct alignas(SWIZZLE_BYTES) Box {
    char bytes[BOX_BYTES];
};

struct Shared {
    Box c[TEAMS][TILE_BOXES];
    char pool[POOL_BYTES];
    uint4 tiles[TILE_SLOTS][2];
    Barrier loaded[RING_BARRIERS], consumed[RING_BARRIERS];
    Barrier staged[TEAMS], drained[TEAMS];
    Barrier posted[TILE_SLOTS], taken[TILE_SLOTS], wanted;
    uint32_t rider_claimed;
};

/* A load warp's way round a ring. */
struct Filler {
    Shared &shared;
    const Ring &ring;
    uint32_t clock = 0, offset = ring.begin;

    DEVICE char *boxes() const { return shared.pool + offset; }
    DEVICE Barrier &loaded() const { return shared.loaded[clock % RING_BARRIERS]; }

    /* Waits until both blocks are done with what the stage held before. */
    DEVICE void await_room() const {
        const uint32_t earlier = clock - ring.stages;
        shared.consumed[earlier % RING_BARRIERS].wait(earlier / RING_BARRIERS);
    }

    DEVICE void advance() { clock++, offset = ring.after(offset); }
};

#endif
