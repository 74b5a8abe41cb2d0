/* One sum for each row of some patches, in a fixed order. Every vector leaves its term in shared
 * memory. The sums of rows that are cut into parts pass through scratch, to a second launch. */
#ifndef MOE_PORTABLE_ROW_SUMS_CUH
#define MOE_PORTABLE_ROW_SUMS_CUH

#include "patches.cuh"

static __global__ void __launch_bounds__(TILE_THREADS)
    add_row_parts(const float *parts, float *sums, Tiling tiling) {
    await_earlier_kernels();
    tiling.for_each_row([&](int row, bool exists) {
        float sum = 0.0f;
#pragma unroll 8
        for (int part = tiling.lane(); part < tiling.vectors; part += tiling.lanes())
            sum += parts[int64_t(row) * tiling.vectors + part];
        sum = warp_sum(sum, tiling.lanes());
        if (exists && tiling.lane() == 0)
            sums[row] = sum;
    });
}

struct RowSums {
    static constexpr int TERMS_PER_LANE = 16;
    float *out; /* [rows][parts], or null if nobody wants them */
    int parts, lane_shift;

    static int64_t scratch_bytes(const Patches &patches) {
        const int64_t parts = patches.parts.value;
        return parts > 1 ? patches.rows * parts * int64_t(sizeof(float)) : 0;
    }

    static size_t shared_bytes(const Patches &patches) {
        return sizeof(float) * patches.patch_rows * patches.patch_width;
    }

    /* Calls enqueue_terms(a RowSums for its kernel), and then adds up any parts. */
    template <class Enqueue>
    static moe_status run(const moe_launch *launch, const Patches &patches, float *sums,
                          Enqueue enqueue_terms) {
        const bool cut = sums && patches.parts.value > 1;
        float *out = cut ? static_cast<float *>(moe_address(launch->scratch)) : sums;
        const int shift = shift_for(ceil_div(patches.patch_width, TERMS_PER_LANE), 1, WARP);
        const moe_status status = enqueue_terms(RowSums{out, int(patches.parts.value), shift});
        if (status != MOE_OK || !cut)
            return status;
        const Tiling tiling(patches.rows, patches.parts.value, 1);
        return enqueue(launch, add_row_parts, tiling.row_grid(), TILE_THREADS, 0, out, sums,
                       tiling);
    }

    /* For the whole block. `terms` are by the spots of `summed`; the patch's other rows get 0. */
    DEVICE void write(const Patch &patch, const Patch &summed, const float *terms) const {
        __syncthreads();
        const int lanes = 1 << lane_shift, lane = int(threadIdx.x) & (lanes - 1);
#pragma unroll 1
        for (int first = warp_id() * WARP >> lane_shift; out && first < patch.rows;
             first += int(blockDim.x) >> lane_shift) {
            const int row = first + (lane_id() >> lane_shift);
            const int own = row + (patch.first_row - summed.first_row);
            const int count = own >= 0 && own < summed.rows ? patch.width : 0;
            float sum = 0.0f;
#pragma unroll 4
            for (int column = lane; column < count; column += lanes)
                sum += terms[own * patch.width + column];
            sum = warp_sum(sum, lanes);
            if (lane == 0 && row < patch.rows)
                out[int64_t(patch.first_row + row) * parts + patch.part] = sum;
        }
    }
};

#endif
