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
    bool in_sectors;         /* its results, if their first row is */

    constexpr bool has_split_lines() const { return paired && across; }
    constexpr int boxes(const Pieces &pieces) const { return boxes_for(pieces.widest(), paired); }
};

struct Tiling {
    int height;
    Pieces pieces;
    bool shifts_a, shifts_b;
    double microseconds = INFINITY;
};

struct Memory {
    static constexpr int BYTES = 226 << 10; /* all but those of block_scan */
    static constexpr int FEWEST_STAGES = 3; /* to multiply, to shift and to load */

    ImageLayout image;
    uint32_t b_boxes, a_spills, b_spills, stage_bytes; /* where they lie in a stage, and its end */
    int stages;

    constexpr Memory(const Shape &shape, const Tiling &tiling)
        : image(tiling.pieces.widest(), 1 + shape.paired), b_boxes(tiling.height / BOX * BOX_BYTES),
          a_spills(b_boxes + shape.boxes(tiling.pieces) * BOX_BYTES),
          b_spills(a_spills + tiling.shifts_a * (tiling.height / BOX) * BOX_SPILL_BYTES),
          stage_bytes(b_spills + tiling.shifts_b *
                                     (shape.has_split_lines() ? 2 : shape.boxes(tiling.pieces)) *
                                     BOX_SPILL_BYTES),
          stages(least(int((BYTES - fixed_bytes()) / stage_bytes), MOST_STAGES)) {}

    constexpr size_t fixed_bytes() const { return sizeof(Notes) + MATH_WARPS * image.bytes; }
    constexpr size_t bytes() const { return fixed_bytes() + stages * stage_bytes; }
};
static_assert(Memory({EDGE / 2, true}, {EDGE, {EDGE / 2, 1, 0}, true, true}).stages >=
                  Memory::FEWEST_STAGES,
              "the largest tiling fits");

} // namespace stream_rows

#endif
