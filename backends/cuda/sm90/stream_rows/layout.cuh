/* What the streamed row product is asked to do, and how a block's shared memory is divided.
 *
 * A tile has up to three boxes of rows, A, by three of the weight, B. Both may have any alignment,
 * and so may the results. With paired gates, each box of B has 32 gates and then their ups. */
#ifndef MOE_SM90_STREAM_ROWS_LAYOUT_CUH
#define MOE_SM90_STREAM_ROWS_LAYOUT_CUH

#include "../boxes.cuh"
#include "../hopper.cuh"
#include "portable/products/tile.cuh"
#include "ptx/async.cuh"

namespace stream_rows {

/* Each team that does math has a box of A, and one more does the loads. */
constexpr int BOXES = 3, EDGE = BOXES * BOX, HALF_BOX = BOX / 2;
constexpr int WARP_LINES = BOX / TEAM_WARPS;
constexpr int MATH_WARPS = BOXES * TEAM_WARPS, MATH_THREADS = MATH_WARPS * WARP;

/* That so many columns of B take, or of each half if they are paired. */
__host__ __device__ constexpr int boxes_for(int columns, bool paired) {
    return ((paired ? 2 * columns : columns) + BOX - 1) >> log2_of(BOX);
}

/* ---- Factors ---- */

constexpr int SECTOR = SECTOR_BYTES / ELEMENT_BYTES;

/* A `shifted` factor lands in whole sectors, from the one in which a line begins. So each line
 * needs a sector more, its spill. Split lines have two spills, after their last box. */
constexpr int BOX_SPILL_BYTES = BOX * SECTOR_BYTES;

/* Chunks are counted in 32 bits, with room past the end. */
constexpr int MOST_CHUNKS = 1 << 30;

/* Lengths count elements. */
struct Factor {
    const char *origin; /* the sector in which it begins */
    uint32_t lead;      /* how far into that */
    uint32_t stride;
    int64_t expert_stride;
    uint32_t ups;                /* from the gates to the ups, in rows or columns; or 0 */
    int box_chunks, step_chunks; /* from a box of B to the next, and from a step to the next */
    int whole_chunks;            /* from the origin to its end */
    int last_elements;           /* that follow those */
    bool across; /* whether a line is one step of the depth, or else runs along it */
    bool shifted;
    uint32_t boxes, spills; /* where they lie in a stage */

    DEVICE bool is_paired() const { return ups > 0; }

    /* Whether the halves of a line come from two places. Each then goes on in the next box. */
    DEVICE bool has_split_lines() const { return across && is_paired(); }
};

/* In each team, a thread answers for half of a line of each box. The loads tell the math how far
 * into a sector those begin: for each box of A, and then for B. */
constexpr int LEAD_BITS = 4;

/* ---- Images: see image.cuh ---- */

constexpr int IMAGE_ROWS = 8;

/* In bytes. A line has room for whole halves of a box, from any place in a chunk on. */
struct ImageLayout {
    uint32_t apart, pitch, bytes; /* from a row's gates to its ups, to the next row, and in all */

    /* An odd number of chunks keeps the rows' banks apart. The lanes read past the ends, and a
     * tile's bias passes through too. */
    constexpr ImageLayout(int columns, int halves)
        : apart((ceil_div(columns, HALF_BOX) * HALF_LINE_CHUNKS + 1) * VECTOR_BYTES),
          pitch(halves * apart | VECTOR_BYTES),
          bytes(most<uint32_t>(IMAGE_ROWS * pitch + BOX_ROW_BYTES, EDGE * sizeof(float))) {}
};

/* ---- The call, and a block's memory ---- */

/* Cuts the outputs into pieces. If these `overlap`, a tile also works out the next one's first
 * columns, and so can write whole the sectors that they share. */
struct Pieces {
    int width, overlap, length, count;

    /* About so many. */
    constexpr Pieces(int width, int wanted, int wanted_overlap)
        : width(width), overlap(wanted > 1 ? wanted_overlap : 0),
          length(ceil_div(width - overlap, wanted * SECTOR) * SECTOR),
          count(ceil_div(width - overlap, length)) {}

    constexpr int widest() const { return least(length + overlap, width); }

    DEVICE Range operator[](int number) const {
        return {number * length, least(length + overlap, width - number * length)};
    }
};

/* A stage has the boxes of A and of B, and then their spills. */
struct RowCall {
    Factor a, b;
    const int32_t *index; /* ? */
    int source_rows, depth;
    AnyFloats bias;
    Runs runs;
    Pieces pieces;
    Divisor run_tiles, blocks;
    uint32_t stage_bytes, ring_bytes;
    ImageLayout image;
    uint32_t *fault;
};

constexpr int MOST_STAGES = 6, MOST_TILES = 80; /* of a block */

struct StageNotes {
    Barrier loaded, consumed;
    uint16_t leads[TEAM_THREADS];
};

struct alignas(16) Listed {
    Run run;
    int piece;
};

/* After these lie the stages, and then an image for each math warp. */
struct alignas(1024) Notes {
    uint16_t last_chunks[2][CHUNK]; /* of A and B */
    Listed tiles[MOST_TILES + 1];
    StageNotes stages[MOST_STAGES];
};

DEVICE Notes &notes() { return *aligned_shared<Notes>(); }
DEVICE char *stages() { return aligned_shared<char>() + sizeof(Notes); }

/* A warp's place in the ring of stages. */
struct Turn {
    uint32_t stage = 0, offset = 0, round = 0;

    /* Through a shuffle, the compiler knows that it is the same for all lanes. */
    DEVICE void align() { *this = {shuffle(stage, 0), shuffle(offset, 0), shuffle(round, 0)}; }

    DEVICE void advance(const RowCall &call) {
        stage++, offset += call.stage_bytes;
        if (offset == call.ring_bytes)
            stage = offset = 0, round++;
    }
};

} // namespace stream_rows

#endif
