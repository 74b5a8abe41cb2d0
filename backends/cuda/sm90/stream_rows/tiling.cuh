/* The ways in which the host can have a call run, and how each divides a block's memory. */
#ifndef MOE_SM90_STREAM_ROWS_TILING_CUH
#define MOE_SM90_STREAM_ROWS_TILING_CUH

#include "layout.cuh"

namespace stream_rows {

/* What a call is like, beside its Workload. */
struct Shape {
    int width;               /* of its outputs, or of either half */
    bool paired, across;     /* B */
    bool shifts_a, shifts_b; /* unless they are copied */
    bool in_sectors;         /* its results */

    bool has_split_lines() const { return paired && across; }
    int boxes(const Pieces &pieces) const { return ceil_div(pieces.widest() << paired, BOX); }
};

struct Tiling {
    int height;
    Pieces pieces;
    bool shifts_a, shifts_b;
    double microseconds = INFINITY;
};

struct Memory {
    uint32_t b_boxes, a_spills, b_spills, stage_bytes; /* where they lie in a stage, and its end */
    ImageLayout image;
    int stages;

    Memory(const Shape &shape, const Tiling &tiling)
        : image(tiling.pieces.widest(), 1 + shape.paired) {
        constexpr int BYTES = 226 << 10; /* all but those of block_scan */
        const int rows = tiling.height / BOX, columns = shape.boxes(tiling.pieces);
        b_boxes = rows * BOX_BYTES;
        a_spills = b_boxes + columns * BOX_BYTES;
        b_spills = a_spills + tiling.shifts_a * rows * BOX_SPILL_BYTES;
        stage_bytes =
            b_spills + tiling.shifts_b * (shape.has_split_lines() ? 2 : columns) * BOX_SPILL_BYTES;
        stages = least(int((BYTES - fixed_bytes()) / stage_bytes), MOST_STAGES);
    }

    size_t fixed_bytes() const { return sizeof(Notes) + MATH_WARPS * image.bytes; }
    size_t bytes() const { return fixed_bytes() + stages * stage_bytes; }
};

} // namespace stream_rows

#endif
