/* The operations: one argument struct each.
 *
 * A token (T) is an input row. A slot (S) is one token-expert pair, in token order: s = t*K + k.
 * A row (R) is a position in expert order. H is the hidden size, I the expert width, E the number
 * of experts, L the number of those that are local, and K the experts per token. W is the width of
 * h: 2I with a gate, I without.
 *
 * Zero is the default of every field, and "?" marks a tensor that may be absent. A tensor with no
 * stated dtype is f32, f16 or bf16, the same throughout one call. "int" is i32 or i64. Integer
 * tensors and per-slot or per-row scalars are contiguous. Other tensors have contiguous rows, with
 * any stride between them, and a weight or its gradient may also be moe_transposed. Outputs overlap
 * nothing unless stated.
 *
 * Sums run in f32 or better, in a fixed order, and round once. In a map, -1 means "none". Any other
 * index out of range acts as -1 and raises the index fault that moe_sync reports.
 *
 * Argument structs grow only at their end, and the structs inside them never change. */
#ifndef MOE_OPS_H
#define MOE_OPS_H

#include "tensor.h"

typedef enum moe_op_code {
    /* Primitives: a backend that has these eleven is complete. */
    MOE_OP_ROUTE = 1,
    MOE_OP_ROUTE_GRAD,
    MOE_OP_PLAN,
    MOE_OP_PLAN_CHUNKS,
    MOE_OP_GATHER,
    MOE_OP_COMBINE,
    MOE_OP_COMBINE_WGRAD,
    MOE_OP_MATMUL,
    MOE_OP_MATMUL_WGRAD,
    MOE_OP_ACT,
    MOE_OP_ACT_GRAD,
    /* A primitive that no recipe needs. */
    MOE_OP_PLAN_SORTED,
    /* Recipes: composed from smaller operations, unless the backend has a fused kernel. */
    MOE_OP_MATMUL_ACT,
    MOE_OP_MATMUL_ACT_GRAD,
    MOE_OP_ROUTER,
    MOE_OP_ROUTER_GRAD,
    MOE_OP_EXPERTS,
    MOE_OP_EXPERTS_GRAD,
    MOE_OP_LAYER,
    MOE_OP_LAYER_GRAD,
    MOE_OP_COUNT
} moe_op_code;

/* The first member of every argument struct: {sizeof args, MOE_OP_...}. */
typedef struct moe_op {
    uint32_t size;
    uint32_t code;
} moe_op;

#define MOE_MAX_EXPERTS 65536

/* ---- Routing ---- */

typedef enum moe_score { MOE_SOFTMAX, MOE_SIGMOID, MOE_SQRT_SOFTPLUS } moe_score;
typedef enum moe_group_score { MOE_GROUP_MAX, MOE_GROUP_TOP2 } moe_group_score;

typedef struct moe_routing {
    int32_t top_k;
    int32_t score;       /* a moe_score */
    int32_t renormalize; /* divide a token's weights by their sum + 1e-20 */
    float scale;         /* then multiply them by this; 0 means 1 */
    int32_t groups;      /* runs of E/groups experts; 0 means 1 */
    int32_t keep_groups; /* experts come from this many best groups; 0 means all */
    int32_t group_score; /* a moe_group_score: the largest key, or the sum of the two largest */
    int32_t replay;      /* ids are an input, and only their weights are computed */
} moe_routing;

/* p = score(logits). The key is p + bias in f32, or the logit when there are no bias and no groups.
 * ids are the K largest keys, largest first: ties go to the lower id, -0 equals 0, and NaN ranks
 * below -inf. weights = p[ids], renormalized and scaled. A replayed id of -1 or E gets weight 0. */
typedef struct moe_route_args {
    moe_op op;
    moe_routing routing;
    moe_tensor logits;       /* [T,E] */
    moe_tensor bias;         /* [E] f32 ? */
    moe_tensor ids;          /* out [T,K] int */
    moe_tensor weights;      /* out [T,K] f32 */
    moe_tensor slot_numbers; /* out [T,K] i32 ? k*T + t, as some callers number slots */
} moe_route_args;

/* dlogits = add + the gradient of route's weights. Ids may repeat; -1 and E add nothing. For a
 * renormalized softmax the weights can stand in for the logits, which then need not be kept. That
 * neglects the 1e-20, which counts only if a bias, groups or a replay chose no likely expert. */
typedef struct moe_route_grad_args {
    moe_op op;
    moe_routing routing;
    moe_tensor logits;   /* [T,E] ? */
    moe_tensor ids;      /* [T,K] int */
    moe_tensor weights;  /* [T,K] f32 ? read only if the logits are absent */
    moe_tensor dweights; /* [T,K] f32 */
    moe_tensor add;      /* [T,E] f32 ? */
    moe_tensor dlogits;  /* out [T,E], of any float dtype */
} moe_route_grad_args;

/* ---- Plans ---- */

/* Where each slot lies in expert order. All are i32. */
typedef struct moe_maps {
    moe_tensor counts;       /* [L] slots per expert, before any are dropped */
    moe_tensor offsets;      /* [L+1] expert e owns rows offsets[e] up to offsets[e+1] */
    moe_tensor row_of_slot;  /* shaped like ids; -1 for a slot with no row */
    moe_tensor slot_of_row;  /* [R]; -1 for padding, and from offsets[L] on */
    moe_tensor token_of_row; /* [R]; likewise */
    moe_tensor slot_offsets; /* [T+1], when ids are [S]: token t owns the slots from
                                slot_offsets[t] up to slot_offsets[t+1] */
} moe_maps;

/* A stable counting sort of slots by local expert. Ids -1 and E get no row, nor does an expert
 * that expert_map sends to -1. Tokens that are out of range get none either; they, and tokens out
 * of order, raise the index fault.
 *
 * With keep_unrouted, in a packed plan of ids [T,K], slots with no local expert follow from row
 * offsets[L] on, sorted by id. Any id out of range sorts as 0 and is no fault. Only row_of_slot
 * lists those rows: the other maps keep what they held there. */
typedef struct moe_plan_args {
    moe_op op;
    int32_t align;           /* round each expert's rows up to a multiple of this; 0 means 1 */
    int32_t capacity;        /* or give each exactly this many rows, for its earliest slots */
    int32_t keep_unrouted;   /* give the slots with no local expert rows too */
    moe_tensor ids;          /* [T,K] int, or [S] with tokens */
    moe_tensor tokens;       /* [S] int ? ascending: each slot's token */
    moe_tensor expert_map;   /* [E] int ? each expert's local number; without it E = L */
    moe_maps maps;           /* out; counts ? slot_of_row ? token_of_row ? R >= moe_plan_rows */
    moe_tensor offsets_copy; /* out [L+1] int ? */
} moe_plan_args;

/* The rows that a plan needs for the worst routing. */
static inline int64_t moe_plan_rows(int64_t slots, int64_t experts, int32_t align,
                                    int32_t capacity) {
    if (capacity > 0)
        return experts * capacity;
    return slots + (align > 1 ? (experts < slots ? experts : slots) * (align - 1) : 0);
}

/* The maps of a reordering of runs of rows: output chunk j is input chunk order[j], and rows past
 * sum(sizes) stay in place. If a size is negative, the sizes add up to more than N, or order is no
 * permutation, both maps are all -1 and the index fault is raised. */
typedef struct moe_plan_chunks_args {
    moe_op op;
    moe_tensor sizes;       /* [C] int */
    moe_tensor order;       /* [C] int */
    moe_tensor destination; /* out [N] i32: where each source row goes */
    moe_tensor source;      /* out [N] i32: where each destination row comes from */
} moe_plan_chunks_args;

/* The maps of a sort that is already done. Expert e has the slots from order[ends[e-1]] up to
 * order[ends[e]]. They fill its rows in that order, and those that do not fit get none. Its rows
 * run from row_ends[e-1] up to row_ends[e], or else there are `capacity` of them. Without ends, row
 * r has slot order[r]. A slot that gets two rows, and ends that descend, raise the index fault and
 * leave the maps unspecified. */
typedef struct moe_plan_sorted_args {
    moe_op op;
    int32_t capacity;
    moe_tensor order;        /* [S] int */
    moe_tensor ends;         /* [L] int ? */
    moe_tensor row_ends;     /* [L] int ? */
    moe_tensor row_of_slot;  /* out [T,K] i32 */
    moe_tensor slot_of_row;  /* out [R] i32 ? of the first R rows, for any R */
    moe_tensor token_of_row; /* out [R] i32 ? likewise */
} moe_plan_sorted_args;

/* ---- Row movement ---- */

/* out[r] = src[index[r]] * weight, or zeros where there is no source. Without weights it copies the
 * bytes of any dtype. row_of_slot, the inverse of index, lets a kernel read each token once. */
typedef struct moe_gather_args {
    moe_op op;
    moe_tensor src;          /* [T,H] */
    moe_tensor index;        /* [R] i32 ? absent means index[r] = r */
    moe_tensor weights;      /* f32 ? [T,K] or [S] through slot_of_row, else [R] */
    moe_tensor slot_of_row;  /* [R] i32 ? a row with no slot gives zeros */
    moe_tensor row_of_slot;  /* [T,K] i32 ? or [S] with slot_offsets */
    moe_tensor slot_offsets; /* [T+1] i32 ? */
    moe_tensor offsets;      /* [L+1] i32 ? a row outside offsets[0]..offsets[L] gives zeros */
    moe_tensor row_count;    /* [1] int ? rows from this one on are left as they are */
    moe_tensor out;          /* out [R,H] */
} moe_gather_args;

/* out[t] = add[t] + the sum, in slot order, of weights[s] * src[row_of_slot[s]]. The weight of a
 * slot with no row is not used. */
typedef struct moe_combine_args {
    moe_op op;
    moe_tensor src;          /* [R,H] */
    moe_tensor row_of_slot;  /* [T,K] i32, or [S] with slot_offsets */
    moe_tensor slot_offsets; /* [T+1] i32 ? */
    moe_tensor weights;      /* f32 ? shaped like row_of_slot; absent means 1 */
    moe_tensor add;          /* [T,H] ? may be out itself */
    moe_tensor offsets;      /* [L+1] i32 ? a row outside offsets[0]..offsets[L] is out of range */
    moe_tensor row_count;    /* [1] int ? rows from this one on count as -1 */
    moe_tensor out;          /* out [T,H] */
} moe_combine_args;

/* dweights[s] = dot(src[row_of_slot[s]], dout[t]), or 0 for a slot with no row. */
typedef struct moe_combine_wgrad_args {
    moe_op op;
    moe_tensor src;          /* [R,H] */
    moe_tensor row_of_slot;  /* [T,K] i32, or [S] with slot_offsets */
    moe_tensor slot_offsets; /* [T+1] i32 ? */
    moe_tensor dout;         /* [T,H] */
    moe_tensor dweights;     /* out f32, shaped like row_of_slot */
} moe_combine_wgrad_args;

/* ---- Grouped products ----
 *
 * Expert e owns rows offsets[e] up to offsets[e+1]. Offsets that descend or leave 0..R are clamped,
 * none past the last, and raise the index fault. Without offsets one expert owns every row, and
 * weights and biases may drop their first axis. An operand with an index is read as x[index[r]]; -1
 * reads zeros. */

/* out[r] = w[e] x[r] + bias[e]. A row that no expert owns becomes zeros. */
typedef struct moe_matmul_args {
    moe_op op;
    int32_t skip_unowned; /* the caller never reads unowned rows, so a kernel may skip them */
    moe_tensor x;         /* [R,in], or [T,in] with index */
    moe_tensor index;     /* [R] i32 ? */
    moe_tensor offsets;   /* [L+1] i32 ? */
    moe_tensor w;         /* [L,out,in] */
    moe_tensor bias;      /* [L,out] ? */
    moe_tensor out;       /* out [R,out], like x or f32 */
} moe_matmul_args;

/* Over the rows of expert e: dw[e] = sum of g[r] x[r]^T, and dbias[e] = sum of scale[r] g[r]. */
typedef struct moe_matmul_wgrad_args {
    moe_op op;
    int32_t accumulate; /* add to dw and dbias; an expert with no rows keeps its bits */
    moe_tensor g;       /* [R,out], or [T,out] with g_index */
    moe_tensor g_index; /* [R] i32 ? */
    moe_tensor x;       /* [R,in], or [T,in] with x_index; ? unless dw is given */
    moe_tensor x_index; /* [R] i32 ? */
    moe_tensor offsets; /* [L+1] i32 ? */
    moe_tensor scale;   /* [R] f32 ? for dbias alone; absent means 1 */
    moe_tensor dw;      /* out [L,out,in] ? like g or f32 */
    moe_tensor dbias;   /* out [L,out] ? like g or f32 */
} moe_matmul_wgrad_args;

/* ---- Activations ---- */

typedef enum moe_function { MOE_SILU, MOE_GELU, MOE_GELU_TANH, MOE_RELU, MOE_RELU2 } moe_function;

typedef enum moe_gate_layout {
    MOE_GATE_CONCATENATED, /* g is the first half of h, and u the second */
    MOE_GATE_INTERLEAVED,  /* g is at the even places of h, and u at the odd ones */
    MOE_GATE_NONE
} moe_gate_layout;

/* With a gate, a = f(min(g, limit)) * (clamp(u, -limit, limit) + beta). Without, a = f(h).
 * NaN passes through. A value that equals the limit still takes a gradient; relu's is 0 at 0. */
typedef struct moe_activation {
    int32_t function;    /* a moe_function */
    int32_t gate_layout; /* a moe_gate_layout */
    float alpha;         /* silu is g * sigmoid(alpha * g); 0 means 1 */
    float beta;
    float limit; /* 0 means none */
} moe_activation;

/* a = activation(h). With offsets, a kernel may skip rows outside offsets[0]..offsets[L]. */
typedef struct moe_act_args {
    moe_op op;
    moe_activation activation;
    moe_tensor h;       /* [R,W] */
    moe_tensor offsets; /* [L+1] i32 ? */
    moe_tensor a;       /* out [R,I] */
} moe_act_args;

/* The gradient of scale[r] * activation(h[r]), given da. With offsets, a row outside
 * offsets[0]..offsets[L] gets dscale 0, and a kernel may skip the rest of it. */
typedef struct moe_act_grad_args {
    moe_op op;
    moe_activation activation;
    moe_tensor h;        /* [R,W] */
    moe_tensor da;       /* [R,I] */
    moe_tensor scale;    /* [R] f32 ? absent means 1 */
    moe_tensor offsets;  /* [L+1] i32 ? */
    moe_tensor dh;       /* out [R,W] may be h itself */
    moe_tensor scaled_a; /* out [R,I] ? scale[r] * a[r] */
    moe_tensor dscale;   /* out [R] f32 ? dot(da[r], a[r]) */
} moe_act_grad_args;

/* ---- Recipes ---- */

/* matmul, then act. Unowned rows of h and a hold nothing of use afterwards. */
typedef struct moe_matmul_act_args {
    moe_op op;
    moe_activation activation;
    moe_tensor x, index, offsets; /* as in matmul */
    moe_tensor w;                 /* [L,W,H] */
    moe_tensor bias;              /* [L,W] ? */
    moe_tensor h;                 /* out [R,W] ? */
    moe_tensor a;                 /* out [R,I] */
} moe_matmul_act_args;

/* da = matmul(g, w), then act_grad. */
typedef struct moe_matmul_act_grad_args {
    moe_op op;
    moe_activation activation;
    moe_tensor g, index, offsets;    /* as x, index and offsets in matmul */
    moe_tensor w;                    /* [L,I,H]: w2, transposed */
    moe_tensor h, scale;             /* as in act_grad */
    moe_tensor dh, scaled_a, dscale; /* out, as in act_grad: dh may be h itself */
} moe_matmul_act_grad_args;

/* logits = x router^T + router_bias, then route, then a packed plan. Without x and router, the
 * logits are an input of any float dtype. */
typedef struct moe_router_args {
    moe_op op;
    moe_routing routing;
    moe_tensor x;           /* [T,H] ? */
    moe_tensor router;      /* [E,H] ? */
    moe_tensor router_bias; /* [E] ? */
    moe_tensor bias;        /* [E] f32 ? as in route */
    moe_tensor expert_map;  /* [E] int ? as in plan */
    moe_tensor logits;      /* out [T,E] f32 */
    moe_tensor ids;         /* out [T,K] int */
    moe_tensor weights;     /* out [T,K] f32 */
    moe_maps maps;          /* out, as in plan */
} moe_router_args;

typedef struct moe_router_grad_args {
    moe_op op;
    moe_routing routing;
    int32_t accumulate;                /* add to drouter and drouter_bias */
    moe_tensor x, router, logits, ids; /* as in router */
    moe_tensor weights;                /* [T,K] f32 ? in place of the logits, as in route_grad */
    moe_tensor dweights;               /* [T,K] f32 */
    moe_tensor dlogits;                /* [T,E] f32 ? from a loss on the logits themselves */
    moe_tensor dx;                     /* out [T,H] ? */
    moe_tensor drouter;                /* out [E,H] ? like x or f32 */
    moe_tensor drouter_bias;           /* out [E] ? like x or f32 */
} moe_router_grad_args;

/* The experts' parameters. Their gradients have the same shapes; each is ?, and like x or f32. */
typedef struct moe_params {
    moe_tensor w1; /* [L,W,H] */
    moe_tensor b1; /* [L,W] ? */
    moe_tensor w2; /* [L,H,I] */
    moe_tensor b2; /* [L,H] ? */
} moe_params;

/* h = w1[e] x[t] + b1[e], and out[t] = the sum over slots of weights[s] * (w2[e] act(h) + b2[e]).
 * The routing comes in one of three ways:
 *   - ids. The maps are outputs, each ?, with R = S. Training asks for all but the counts.
 *   - maps from plan or router, and no ids. A row that no expert owns is out of range.
 *   - maps.offsets alone: x is already grouped by expert, R = T, and weights are [R]. A row that no
 *     expert owns becomes zeros. */
typedef struct moe_experts_args {
    moe_op op;
    moe_activation activation;
    moe_tensor x;                       /* [T,H] */
    moe_tensor ids, tokens, expert_map; /* ? as in plan */
    moe_tensor weights;                 /* f32 ? [T,K] or [S]; absent means 1 */
    moe_params params;
    moe_maps maps;
    moe_tensor h;   /* out [R,W] ? kept for the gradient; absent in inference */
    moe_tensor out; /* out [T,H] */
} moe_experts_args;

/* Takes the x, weights, maps and h of a call to experts. An absent gradient is not computed. */
typedef struct moe_experts_grad_args {
    moe_op op;
    moe_activation activation;
    int32_t accumulate;  /* add to dparams */
    int32_t overwrite_h; /* h becomes an output with nothing of use, and the workspace shrinks */
    moe_tensor x, weights;
    moe_params params;
    moe_maps maps;
    moe_tensor h;
    moe_tensor dout;     /* [T,H] */
    moe_tensor dx;       /* out [T,H] ? */
    moe_tensor dweights; /* out f32 ? shaped like weights */
    moe_params dparams;  /* out */
} moe_experts_grad_args;

/* router, then experts. Every output but out is ?. Training asks for all but the counts. */
typedef struct moe_layer_args {
    moe_op op;
    moe_routing routing;
    moe_activation activation;
    moe_tensor x, router, router_bias, bias, expert_map; /* as in router */
    moe_params params;
    moe_tensor logits, ids, weights; /* out, as in router */
    moe_maps maps;                   /* out, with R = T*K */
    moe_tensor h, out;               /* out, as in experts */
} moe_layer_args;

/* Takes the inputs and outputs of a call to layer. An absent gradient is not computed. */
typedef struct moe_layer_grad_args {
    moe_op op;
    moe_routing routing;
    moe_activation activation;
    int32_t accumulate;  /* add to drouter, drouter_bias and dparams */
    int32_t overwrite_h; /* as in experts_grad */
    moe_tensor x, router;
    moe_params params;
    moe_tensor logits, ids, weights; /* logits ? as in route_grad */
    moe_maps maps;
    moe_tensor h;
    moe_tensor dout;                      /* [T,H] */
    moe_tensor dlogits;                   /* [T,E] f32 ? as in router_grad */
    moe_tensor dx, drouter, drouter_bias; /* out, as in router_grad */
    moe_params dparams;                   /* out */
} moe_layer_grad_args;

/* Room for the arguments of any operation. */
typedef union moe_any_args {
    moe_op op;
    moe_route_args route;
    moe_route_grad_args route_grad;
    moe_plan_args plan;
    moe_plan_chunks_args plan_chunks;
    moe_plan_sorted_args plan_sorted;
    moe_gather_args gather;
    moe_combine_args combine;
    moe_combine_wgrad_args combine_wgrad;
    moe_matmul_args matmul;
    moe_matmul_wgrad_args matmul_wgrad;
    moe_act_args act;
    moe_act_grad_args act_grad;
    moe_matmul_act_args matmul_act;
    moe_matmul_act_grad_args matmul_act_grad;
    moe_router_args router;
    moe_router_grad_args router_grad;
    moe_experts_args experts;
    moe_experts_grad_args experts_grad;
    moe_layer_args layer;
    moe_layer_grad_args layer_grad;
} moe_any_args;

#endif
