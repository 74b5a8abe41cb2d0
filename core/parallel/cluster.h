/* The parts of the expert-parallel layer. P is the number of ranks.
 *
 * A rank's work comes in pieces. Piece 0 is its own tokens, which never move. Every later piece is
 * a chunk: the tokens from a run of ranks, by their distance around the ring. A token arrives with
 * all K of its ids and weights, so each piece is a plain call of the experts with an expert map. */
#ifndef MOE_CORE_PARALLEL_CLUSTER_H
#define MOE_CORE_PARALLEL_CLUSTER_H

#include "link.h"
#include "pool.h"

enum { MAX_PIECES = MOE_MAX_CHUNKS + 1 };

struct moe_cluster {
    rank_link link;
    pool spare;
    moe_allocator allocator;
    parcel *parcels;
    moe_traffic traffic;
    int64_t passes; /* that have been made */

    /* See destinations.c. */
    moe_mem tables;
    int32_t *placement; /* the one in the tables */
    int64_t experts;
    moe_tensor local_of_expert;
};

typedef struct piece {
    int32_t nearest, end; /* the distances of its ranks */
    int64_t tokens, slots;
    moe_tensor x, weights, h;
    moe_maps maps;
} piece;

struct moe_pass {
    moe_cluster *cluster;
    terms agreed;
    int64_t number, token_count, slot_count;
    moe_mem routing_block, pieces_block;

    moe_tensor logits, router_ids, router_weights; /* for those that the caller did not ask for */
    /* Ragged slots are spread into cells, K to a token. */
    int64_t top_k;
    moe_tensor cell_weights, cell_of_slot;
    moe_maps trips; /* a plan whose "experts" are ranks, and whose rows are the tokens sent */

    int piece_count;
    piece pieces[MAX_PIECES];
    share shares[]; /* P sent, then P received */
};

/* One forward or backward call. */
typedef struct call {
    moe_cluster *cluster;
    moe_parallel_args args;
    moe_parallel_grad_args grad;
    terms wanted;
    bool training;
    moe_pass *making;     /* in a forward call */
    const moe_pass *pass; /* in either */
    moe_exec exec;
    moe_walk work; /* runs the steps, on memory that lasts for the call */
    moe_walk kept; /* only hands out memory that lasts with the pass */
    moe_mem work_block;

    moe_tensor ids;    /* [T,K] i32 */
    moe_tensor counts; /* [E+P] slots for each expert, then tokens for each rank */
    int32_t *ragged;   /* on the host: S tokens, then S ids */
} call;

static inline int32_t ranks_of(const call *run) { return run->cluster->link.transport.ranks; }
static inline bool has_experts(const call *run) { return run->args.params.w1.shape[0] > 0; }

static inline moe_tensor given_or(moe_tensor given, moe_tensor otherwise) {
    return moe_present(&given) ? given : otherwise;
}

/* The weights [T,K] of this rank's own tokens, if there are any. */
static inline moe_tensor own_weights(const call *run) {
    return given_or(run->pass->cell_weights,
                    given_or(run->args.weights, run->pass->router_weights));
}

/* Rows of the same dtype and width; absent if `like` is. */
static inline moe_tensor rows_like(moe_walk *walk, moe_tensor like, int64_t rows) {
    return moe_present(&like) ? walk_matrix(walk, like.dtype, rows, like.shape[1]) : like;
}

/* ---- cluster.c ---- */

/* Orders the call after the cluster's earlier ones, whatever their stream. */
moe_status begin_call(call *run, moe_cluster *cluster, void *stream);
moe_status end_call(call *run, moe_status status);

/* Makes the later work of one stream wait for the work that another has so far. */
moe_status follow(moe_device *device, void *later, void *earlier);

/* A phase is walked twice. prepare_phase checks its steps and allocates what they take, and
 * launch_phase enqueues them. */
typedef void (*phase)(call *run);
moe_status prepare_phase(call *run, phase steps, moe_mem *kept_block);
moe_status launch_phase(call *run, phase steps);

/* ---- arguments.c ---- */

/* Each copies the caller's arguments into the call, checks them, and lists the terms. */
moe_status take_forward(call *run, const moe_parallel_args *args);
moe_status take_backward(call *run, const moe_parallel_args *args,
                         const moe_parallel_grad_args *grad);

/* ---- backward.c ---- */

moe_router_grad_args router_grad_args(const call *run, moe_tensor dweights, moe_tensor dx);

/* ---- ragged.c ---- */

/* Reads the slots, and finds the most that one token has. */
moe_status measure_ragged(call *run, int64_t *longest);
/* Steps that give call->ids and the pass's cells. */
void spread_ragged(call *run);

/* ---- destinations.c ---- */

moe_status create_tables(moe_cluster *cluster);
/* Routes this rank's tokens, plans their trips, waits, and fills in the shares sent. */
moe_status find_destinations(call *run);

/* ---- pipeline.c ---- */

/* A tensor with a row for each token that travels: at home in the order of the trips, and away in
 * the piece that it joins. away[0] is this rank's own tensor. All are absent, or none. */
typedef struct cargo {
    moe_tensor home;
    moe_tensor away[MAX_PIECES];
} cargo;

enum { MAX_CARGO = 3 };

typedef struct shipment {
    cargo outward[MAX_CARGO], homeward[MAX_CARGO];
    void (*compute)(call *run, const struct shipment *load, int at);
} shipment;

/* Divides the other ranks' tokens into chunks, given the shares received. */
void cut_pieces(call *run);

/* Steps that copy each token of `own` once for every rank that it goes to. */
cargo pack(call *run, moe_tensor own, moe_walk *away);
/* Room for results that end up in `own`. They may come home into `spent`, which has left by then.
 */
cargo expect_back(call *run, moe_tensor own, const cargo *spent);

/* Sends the outward cargo, computes each piece, and adds the homeward cargo to its own tensors. */
void run_pipeline(call *run, const shipment *load);

#endif
