/* How wgmma's sums reach the portable epilogues. */
#ifndef MOE_SM90_LOOPS_TILE_SUMS_CUH
#define MOE_SM90_LOOPS_TILE_SUMS_CUH

#include "../boxes.cuh"
#include "portable/products/tile.cuh"

using TileSums = Sums<TILE / BOX>;

/* A warp has 16 rows. A tile is `wide` if its second half has any columns. */
DEVICE void hand_over(const TileSums &sums, int warp, int height, bool wide) {
    const auto corner = shared_address(sum_at(warp_id() * 16 + lane_id() / 4, lane_id() % 4 * 2));
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if (warp * 16 >= height || (half > 0 && !wide))
            break;
#pragma unroll
        for (int i = half * BOX_SUMS; i < (half + 1) * BOX_SUMS; i += 2) {
            const uint32_t step = sum_offset(i % 4 * 4, i / 4 * CHUNK);
            store_shared((corner ^ step % 128) + step / 128 * 128, float2{sums[i], sums[i + 1]});
        }
    }
    __syncthreads();
}

#endif
