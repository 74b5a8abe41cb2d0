/* Expert parallelism: a layer whose experts are spread over the ranks of a cluster.
 *
 * Each rank has its own device, of any backend, its own T tokens and its own L experts. Either
 * number may be 0. A token travels once to each other rank that holds one of its experts, and one
 * row comes back. How much arrives depends on the routing, so unlike moe_run these calls wait for
 * the device and allocate, and cannot be captured in a graph.
 *
 * Every rank makes the same calls in the same order, from one thread at a time. If a rank has a bad
 * argument or too little memory, or the ranks disagree, the call fails with the same message on all
 * of them, and the cluster stays usable. MOE_DEVICE_ERROR is the exception: it means that a device
 * or a rank is lost. End the process then without closing anything, so that the job ends too. */
#ifndef MOE_PARALLEL_H
#define MOE_PARALLEL_H

#include "transport.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Clusters ---- */

/* One rank's end of a cluster. It serves any number of layers. */
typedef struct moe_cluster moe_cluster;

/* Device memory from the caller. A block may be given back while the call's stream still uses it.
 */
typedef struct moe_allocator {
    void *user;
    moe_status (*take)(void *user, uint64_t bytes, moe_mem *mem, moe_error *error);
    void (*give_back)(void *user, moe_mem mem);
} moe_allocator;

/* The device and the transport must outlive the cluster. With no allocator, the cluster takes
 * memory from moe_alloc and keeps it for later calls. */
MOE_API moe_status moe_cluster_open(moe_device *device, const moe_transport *transport,
                                    const moe_allocator *allocator, moe_cluster **cluster);
/* Free its passes first. */
MOE_API void moe_cluster_close(moe_cluster *cluster);

/* Stands in for a forward or backward call that this rank cannot make: that call fails on every
 * other rank, with this reason. */
MOE_API moe_status moe_cluster_refuse(moe_cluster *cluster, const char *reason);

/* Between this rank and the others, in the latest call. */
typedef struct moe_traffic {
    int64_t tokens_sent, slots_sent;         /* a token counts once for each rank it went to */
    int64_t tokens_received, slots_received; /* a row went back for each of these tokens */
    int64_t bytes_sent;                      /* all of that, with ids and weights */
} moe_traffic;

MOE_API moe_traffic moe_cluster_traffic(const moe_cluster *cluster);

/* ---- The layer ---- */

#define MOE_MAX_CHUNKS 16

/* With a router, this is the layer of ops.h, and logits, ids and weights are outputs, each ?.
 * Without, it is the experts, and ids, tokens and weights are as there. Ids are those of the whole
 * cluster, and one that is out of range fails the call. */
typedef struct moe_parallel_args {
    uint32_t size; /* sizeof(moe_parallel_args) */
    /* The other ranks' tokens arrive in up to this many chunks, each while the one before it is
     * computed. 0 chooses by the amount of work. */
    int32_t chunks;
    int64_t experts;          /* E */
    const int32_t *placement; /* [E] on the host: each expert's rank */
    moe_routing routing;
    moe_activation activation;
    moe_tensor x;                         /* [T,H] */
    moe_tensor router, router_bias, bias; /* ? */
    moe_tensor logits, ids, tokens, weights;
    moe_params params; /* this rank's experts, in the order of their ids */
    moe_tensor counts; /* out [E] i32 ? this rank's slots for each expert */
    moe_tensor out;    /* out [T,H] */
} moe_parallel_args;

/* An absent gradient is not computed. drouter and drouter_bias cover this rank's tokens: sum them
 * over the ranks, as for any replicated weight. dparams cover the tokens of all ranks. */
typedef struct moe_parallel_grad_args {
    uint32_t size;                    /* sizeof(moe_parallel_grad_args) */
    int32_t accumulate;               /* add to drouter, drouter_bias and dparams */
    moe_tensor dout;                  /* [T,H] */
    moe_tensor dlogits;               /* ? as in router_grad */
    moe_tensor dx;                    /* out [T,H] ? */
    moe_tensor dweights;              /* out f32 ? shaped like weights; without a router */
    moe_tensor drouter, drouter_bias; /* out ? as in router_grad */
    moe_params dparams;               /* out */
} moe_parallel_grad_args;

/* What a forward call keeps for the backward one: the tokens that came, their h, and the plans. */
typedef struct moe_pass moe_pass;

/* Results are ready when the stream has finished. `pass` is NULL in inference. */
MOE_API moe_status moe_parallel_forward(moe_cluster *cluster, const moe_parallel_args *args,
                                        void *stream, moe_pass **pass);

/* `args` are those of the forward call, with the same contents; out and counts are not used. */
MOE_API moe_status moe_parallel_backward(moe_cluster *cluster, const moe_parallel_args *args,
                                         const moe_parallel_grad_args *grad, void *stream,
                                         const moe_pass *pass);

MOE_API void moe_pass_free(moe_pass *pass);

/* ---- Placement ---- */

/* Places experts so that the ranks finish at about the same time. The same input gives the same
 * placement on every rank.
 *
 *   loads   [experts] in any unit, such as the sum of `counts` over ranks; NULL means equal
 *   speeds  [ranks] in any unit, such as tokens per second; a rank of speed 0 gets no expert
 *   room    [ranks] the most experts that each can hold; NULL means any number */
MOE_API moe_status moe_place(int64_t experts, const double *loads, int32_t ranks,
                             const double *speeds, const int32_t *room, int32_t *placement);

#ifdef __cplusplus
}
#endif
#endif
