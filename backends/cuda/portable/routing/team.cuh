/* The threads that share a token: some lanes of a warp, a block, or the blocks of a cluster. */
#ifndef MOE_PORTABLE_ROUTING_TEAM_CUH
#define MOE_PORTABLE_ROUTING_TEAM_CUH

#include "scores.cuh"

struct Team {
    int lane_shift, block_shift; /* log2 of the threads in one block, and of the blocks */

    __host__ __device__ int lanes() const { return 1 << lane_shift; }
    __host__ __device__ int blocks() const { return 1 << block_shift; }
    __host__ __device__ bool wide() const { return lanes() > WARP; }

    /* ---- For a wide team, which has its blocks to itself ---- */

    DEVICE int block() const { return int(blockIdx.x) & (blocks() - 1); }
    DEVICE void sync() const { block_shift > 0 ? sync_cluster() : __syncthreads(); }

    /* The same place in the shared memory of one of the blocks, once they have met. */
    template <class T>
    DEVICE T *in_block(T *own, int block) const {
        return block_shift > 0
                   ? reinterpret_cast<T *>(shared_of_block(reinterpret_cast<int *>(own), block))
                   : own;
    }

    /* From each thread's part. The blocks must have met, and this is a barrier for them. */
    DEVICE Denominator total(Denominator part) const {
        __shared__ Denominator of_warps[WARP], of_blocks[GPU_MAX_CLUSTER];
        const auto total_of = [](const Denominator *parts, int count) {
            return (lane_id() < count ? parts[lane_id()] : Denominator::empty()).across(WARP);
        };
        part = part.across(WARP);
        if (lane_id() == 0)
            of_warps[warp_id()] = part;
        __syncthreads();
        part = total_of(of_warps, lanes() / WARP);
        if (block_shift == 0)
            return part;
        if (int(threadIdx.x) < blocks())
            *in_block(of_blocks + block(), int(threadIdx.x)) = part;
        sync_cluster();
        return total_of(of_blocks, blocks());
    }
};

/* log2 of a token's threads: `needed` or more, and up to `useful` while all tokens together have no
 * more than `threads`. Fewer do less work, and more are done sooner. */
inline int team_shift(int64_t tokens, int needed, int useful, int64_t threads) {
    int shift = 0;
    while (1 << shift < needed || (1 << shift < useful && tokens << (shift + 1) <= threads))
        shift++;
    return shift;
}

/* Each of `lanes` lanes holds up to HELD of a token's slots in registers. Calls visit(i, k) while
 * the i-th slot of any lane exists. */
template <int HELD, class Visit>
DEVICE void for_each_lane_slot(int lane, int lanes, int top_k, Visit visit) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        if (i > 0 && i * lanes >= top_k)
            break;
        visit(i, lane + i * lanes);
    }
}

#endif
