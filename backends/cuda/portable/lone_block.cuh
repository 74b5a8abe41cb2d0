/* The cluster functions of a platform whose clusters have one block. */
#ifndef MOE_PORTABLE_LONE_BLOCK_CUH
#define MOE_PORTABLE_LONE_BLOCK_CUH

DEVICE void signal_cluster_start() {}
DEVICE void await_cluster_start() {}
DEVICE void sync_cluster() { __syncthreads(); }
DEVICE int *shared_of_block(int *own, int) { return own; }

#endif
