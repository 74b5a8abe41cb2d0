/* The portable products on the wgmma loop, and when they beat the GEMM.
 *
 * The GEMM is the faster by far once its tiles of 256 x 256 are full and many. These start sooner,
 * can cut any depth, and need no padded copy. "wgmma.tiled" takes the calls where that was measured
 * to count, before the GEMM sees them; "wgmma.general" takes what the GEMM leaves. */
#include "gemm_setup.cuh"
#include "portable/products/activate.cuh"
#include "portable/products/column_product.cuh"
#include "portable/products/differentiate.cuh"
#include "portable/products/store.cuh"
#include "wgmma_loop.cuh"

namespace {

constexpr int SHORT_DEPTH = 4 * BOX, LONG_DEPTH = 24 * BOX;

template <class Epilogue>
bool suits_rows(const void *device, const typename Epilogue::Args &args, bool needs_copy) {
    const RowOperands operands = Epilogue::operands_of(args);
    const int64_t width = args.w.shape[1], depth = args.w.shape[2];
    const int64_t runs = operands.runs(TILE).likely(), tiles = runs * ceil_div(width, TILE);
    const int64_t places = WgmmaLoops::BLOCKS * device_of(device).processors;
    const bool dense = !moe_present(&operands.offsets), one_round = tiles <= places;
    const auto runs_within = [&](int rows) { return operands.rows() <= rows * runs; };

    /* The GEMM's epilogues for f32 and for the activation's gradient take as long over a narrow
     * tile as over a whole one. */
    if constexpr (std::is_same_v<Epilogue, Differentiate>)
        if (one_round ? width <= 2 * TILE || runs_within(BOX) || depth <= 2 * SHORT_DEPTH
                      : width <= TILE && depth <= 2 * SHORT_DEPTH)
            return true;
    if constexpr (std::is_same_v<Epilogue, Store>)
        if (args.out.dtype == MOE_F32 &&
            (one_round ? depth <= 4 * SHORT_DEPTH : width <= TILE && depth <= SHORT_DEPTH))
            return true;

    /* A copy would cost a launch, or treble the traffic of an x that is read only once. */
    if (needs_copy && one_round && (dense || runs_within(BOX)))
        return true;
    if (!loadable(operands.x, operands.index) && operands.rows() <= 2 * operands.x.shape[0] &&
        (width <= TILE || (depth <= BOX && width <= 6 * TILE)))
        return true;

    if (one_round && width <= TILE && depth <= SHORT_DEPTH)
        return true;
    return !dense &&
           ((one_round && runs_within(BOX / 2)) || (4 * tiles <= places && depth >= LONG_DEPTH));
}

bool suits_columns(const void *device, const moe_matmul_wgrad_args &args, bool needs_copy) {
    constexpr int FEW_ROWS = 16, MANY_ROWS = 2048; /* of an expert */
    constexpr int64_t CACHED_ELEMENTS = 16 << 20;
    const int64_t experts = args.dw.shape[0], rows = row_count(args);
    const int64_t narrow = least(args.dw.shape[1], args.dw.shape[2]);
    const int64_t wide = most(args.dw.shape[1], args.dw.shape[2]);
    const bool dense = !moe_present(&args.offsets);

    /* Largely zeros, or a part of one tile for each expert. */
    if (2 * rows <= 3 * experts || (rows <= FEW_ROWS * experts && wide <= TILE_M))
        return true;
    /* The GEMM gives a tile all of an expert's rows, which would leave most clusters idle. */
    const int64_t gemm_tiles = experts * ceil_div(narrow, TILE_M) * ceil_div(wide, TILE_M);
    if (!dense && (needs_copy ? 3 : 2) * gemm_tiles <= clusters_of(device) &&
        rows >= MANY_ROWS * experts)
        return true;
    return needs_copy && narrow <= TILE &&
           (dense || rows * wide > CACHED_ELEMENTS || (wide <= TILE_M && rows <= BOX * experts));
}

/* KERNEL, for the calls that suit it better than they do GEMM. */
template <class Kernel, const moe_kernel &GEMM, auto SUITS>
int64_t accepts_suited(void *device, const moe_op *op) {
    const bool needs_copy = GEMM.accepts(device, op) == MOE_DECLINE;
    return SUITS(device, args_of<typename Kernel::Args>(op), needs_copy)
               ? Kernel::accepts(device, op)
               : MOE_DECLINE;
}

template <class Kernel, const moe_kernel &GEMM, auto SUITS>
constexpr sm90_tiled_pair pair_of() {
    constexpr uint32_t SIZE = sizeof(typename Kernel::Args);
    return {{"wgmma.tiled", SIZE, accepts_suited<Kernel, GEMM, SUITS>, Kernel::run},
            {"wgmma.general", SIZE, Kernel::accepts, Kernel::run}};
}

template <class Epilogue, const moe_kernel &GEMM>
constexpr sm90_tiled_pair row_pair() {
    return pair_of<RowKernel<WgmmaLoops, Epilogue>, GEMM, suits_rows<Epilogue>>();
}

} // namespace

const sm90_tiled_pair sm90_tiled_matmul = row_pair<Store, sm90_matmul>();
const sm90_tiled_pair sm90_tiled_matmul_act = row_pair<Activate, sm90_matmul_act>();
const sm90_tiled_pair sm90_tiled_matmul_act_grad = row_pair<Differentiate, sm90_matmul_act_grad>();
const sm90_tiled_pair sm90_tiled_matmul_wgrad =
    pair_of<ColumnKernel<WgmmaLoops>, sm90_matmul_wgrad, suits_columns>();
