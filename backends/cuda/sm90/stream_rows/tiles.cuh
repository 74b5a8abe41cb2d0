/* Which tiles a block takes. They are dealt to the blocks in turn, a run's pieces together, and
 * each block lists its own when it starts, so no kernel has to schedule them. */
#ifndef MOE_SM90_STREAM_ROWS_TILES_CUH
#define MOE_SM90_STREAM_ROWS_TILES_CUH

#include "layout.cuh"

namespace stream_rows {

/* How many of the first so many runs' tiles are this block's. */
DEVICE int own_tiles(const RowCall &call, int runs) {
    return int(call.blocks.quotient(runs * call.run_tiles.value + gridDim.x - 1 - blockIdx.x));
}

/* For the whole block, which then has to meet. The list ends in an entry with no rows. At
 * first an entry has all of its group's rows, and the number of that one's first run. */
DEVICE void list_tiles(const RowCall &call) {
    const Runs &runs = call.runs;
    Listed *const list = notes().tiles;
    if (threadIdx.x <= MOST_TILES) {
        const bool whole = !runs.grouped && int(threadIdx.x) < own_tiles(call, runs.limit);
        list[threadIdx.x] = {{0, {0, whole ? runs.rows : 0}}, 0};
    }
    if (runs.grouped)
        runs.walk_by_block(call.fault, [&](int group, Range rows, Range own) {
            const int end = own_tiles(call, own.begin + own.count);
#pragma unroll 1
            for (int i = own_tiles(call, own.begin); i < end; i++)
                list[i] = {{runs.expert_of(group), rows}, own.begin};
        });
    __syncthreads();
    if (threadIdx.x < MOST_TILES && list[threadIdx.x].run.rows.count > 0) {
        const auto [group, first_run] = list[threadIdx.x];
        const uint32_t tile = threadIdx.x * gridDim.x + blockIdx.x,
                       run = call.run_tiles.quotient(tile);
        list[threadIdx.x] = {{group.expert, runs.piece(group.rows, run - first_run)},
                             int(tile - run * call.run_tiles.value)};
    }
}

struct Tile {
    int expert; /* or -1 */
    Range rows; /* none, past the block's last tile */
    int piece;
    Range columns;
};

DEVICE Tile listed_tile(const RowCall &call, int number) {
    const Listed listed = notes().tiles[number];
    const Run run = as_lane_has(listed.run, 0);
    const int piece = shuffle(listed.piece, 0);
    return {run.expert, run.rows, piece, call.pieces[piece]};
}

/* Unowned rows are a product of no depth. */
DEVICE int depth_of(const RowCall &call, const Tile &tile) {
    return tile.expert >= 0 ? call.depth : 0;
}

/* Where a position along B's edge lies: in which half of the outputs, and how far into a piece. */
struct Column {
    int half, at;

    DEVICE Column(const Factor &b, int box, int position)
        : half(b.is_paired() ? position / HALF_BOX : 0),
          at(b.is_paired() ? box * HALF_BOX + position % HALF_BOX : box * BOX + position) {}

    /* Given how far the halves are apart. */
    DEVICE uint32_t in(uint32_t apart) const { return half * apart + at; }
};

/* The boxes of B that have any columns from this position on. */
DEVICE int boxes_of(const RowCall &call, const Tile &tile, int position = 0) {
    return boxes_for(tile.columns.count - Column(call.b, 0, position).at, call.b.is_paired());
}

} // namespace stream_rows

#endif
