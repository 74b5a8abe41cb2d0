/* What the streamed gradient is asked to do, and how a block's shared memory is divided.
 *
 * A block holds the sums of one tile, from 704 x 48 to 256 x 144, and the rows stream past them.
 * One factor is A, along the first of those edges, and the other B:
 *
 *   A   lies in shared memory as it does in global memory, and reaches wgmma through registers
 *   B   lies in boxes, where its rows are shifted into place
 *
 * So both may be gathered and have any alignment, and neither is copied first. */
#ifndef MOE_SM90_STREAM_LAYOUT_CUH
#define MOE_SM90_STREAM_LAYOUT_CUH

#include <type_traits>

#include "../boxes.cuh"
#include "../hopper.cuh"
#include "portable/products/partials.cuh"
#include "ptx/async.cuh"

namespace stream {

/* ---- Tiles ---- */

/* The math warps take A in bands, with one wgmma for each of their two warpgroups. */
constexpr int MATH_WARPS = 8, WARP_COLUMNS = 16, BAND_COLUMNS = MATH_WARPS * WARP_COLUMNS;

/* wgmma's N, which is B's width rounded up to one of these. */
constexpr int WIDTHS[] = {32, 48, 56, 72, 96, 120, 144};
constexpr int WIDEST_A = 704, WIDEST_B = WIDTHS[std::extent_v<decltype(WIDTHS)> - 1];

/* Of A beside such an N. */
__host__ __device__ constexpr int most_columns(int n) {
    constexpr int SUMS = 144; /* that a thread has registers for */
    return least(2 * SUMS / n * BAND_COLUMNS, WIDEST_A);
}

/* ---- Steps ---- */

/* A step takes a few groups of rows through one of the stages. A group has two slices. */
constexpr int STAGES = 4, STAGE_BYTES = 50 << 10, MOST_GROUPS = 4, GROUP_ROWS = 2 * SLICE_DEPTH;
constexpr int SLICE_BOX_BYTES = SLICE_DEPTH * BOX_ROW_BYTES;

/* A stage has B first, as the boxes of one slice after another, and then the rows of A. */
struct StageLayout {
    uint32_t b_slice_bytes, a_pitch;

    /* The pitch leaves room for a row to start anywhere in a sector, and is an odd number of
     * those. */
    constexpr StageLayout(int a_columns, int b_columns, bool b_aligned)
        : b_slice_bytes(ceil_div(b_columns + (b_aligned ? 0 : CHUNK - 1), BOX) * SLICE_BOX_BYTES),
          a_pitch((a_columns * ELEMENT_BYTES + SECTOR_BYTES) | SECTOR_BYTES) {}

    /* A warpgroup reads all of its 64 columns, which may reach past the last row. */
    constexpr int most_groups() const {
        return least(
            int((STAGE_BYTES - BOX_ROW_BYTES) / (2 * b_slice_bytes + GROUP_ROWS * a_pitch)),
            MOST_GROUPS);
    }
};
static_assert(StageLayout(WIDEST_A, 48, false).most_groups() > 0);

/* A step is the LAST that a block takes of its expert, or INNER. NO_STEP follows the block's last.
 */
enum StepKind : int { INNER, LAST, NO_STEP };

/* The loads' word to the math warps. */
struct alignas(16) StepNote {
    int groups;
    int target; /* the expert, or ~ the number of a partial */
    StepKind kind;
};

struct StageNotes {
    StepNote step;
    uint32_t a_rows[MOST_GROUPS * GROUP_ROWS]; /* where each starts, in the order of a_row_number */
    Barrier ready, consumed;
};

/* A math lane takes the rows 2q, 2q + 1, 2q + 8 and 2q + 9 of a slice, and finds them together. */
DEVICE int a_row_number(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

/* ---- The call, and a block's memory ---- */

struct Factor {
    const char *first;
    const int32_t *index; /* ? */
    uint32_t stride;      /* bytes */
    int rows;
    uint32_t safe_rows; /* those whose chunks end within the tensor */
    int most_lead;      /* how far into a cache line a tile's row may start */
    bool aligned;       /* to chunks */
    TilePieces pieces;
};

/* The grid has a block along x for each share of the rows, and along y for each tile. */
struct Gradient {
    Factor a, b;
    Divisor b_tiles;
    int n; /* one of WIDTHS */
    StageLayout stage;
    Runs steps;
    Divisor step_rows;
    int gap; /* in steps: about what it takes to end an expert */
    Matrices dw, partials;
    bool a_along_rows; /* of those, as they are stored */
    bool accumulate;
    PendingSum *pending; /* ? */
    uint32_t *fault;
};

constexpr int PATCH_FLOATS = 640; /* see results.cuh */

struct Shared {
    char stages[STAGES][STAGE_BYTES];
    float patches[MATH_WARPS][PATCH_FLOATS];
    StageNotes notes[STAGES];
    Run first; /* the expert in which the block's share begins */
};

} // namespace stream

#endif
