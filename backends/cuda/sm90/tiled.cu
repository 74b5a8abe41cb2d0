/* The portable products on the wgmma loop.
 *
 * The GEMM is the faster by far once its tiles of 256 x 256 are full and many. These start sooner,
 * can cut any depth, and need no padded copy. "wgmma.tiled" takes the calls that it is expected to
 * end sooner, before the GEMM sees them; "wgmma.general" takes what the GEMM leaves. */
#include "estimates/wgmma_tiles.cuh"
#include "portable/products/column_product.cuh"
#include "portable/products/padding.cuh"
#include "row_factors.cuh"
#include "weight_gradient.cuh"

namespace {

/* Aligns an operand of which the tiles would shift this many elements, if its copy costs less. */
void pad_if_repaid(moe_tensor &operand, const moe_tensor &stored, double reads, Padding &padding) {
    constexpr double SHIFTS = 3e6; /* in a microsecond */
    if (!rows_aligned(stored, VECTOR_BYTES) &&
        reads / SHIFTS > 1 + Workload::copying(double(moe_elements(&stored))))
        padding.align(operand);
}

/* The two kinds of product. X is the left factor. */
template <class Epilogue, moe_tensor Epilogue::Args::*X>
struct ByRows {
    using Args = typename Epilogue::Args;
    using Kernel = RowKernel<WgmmaLoops, Epilogue, WgmmaTiles<WgmmaLoops>>;

    static double on_gemm(const void *device, const Args &args) {
        return RowFactors::of(device, args).cut.microseconds;
    }

    static void pad(Args &args, Padding &padding) {
        const Workload work = Workload::of(args);
        const double depth = double(work.depth);
        pad_if_repaid(args.*X, args.*X, depth * double(work.rows) * pieces_of<Epilogue>(args, TILE),
                      padding);
        pad_if_repaid(args.w, as_stored(args.w), depth * double(work.width) * work.runs(TILE),
                      padding);
    }
};

struct ByColumns {
    using Args = moe_matmul_wgrad_args;
    using Kernel = ColumnKernel<WgmmaLoops, WgmmaTiles<WgmmaLoops>>;

    static double on_gemm(const void *device, const Args &args) {
        return WeightGradient(device, args).cut.microseconds;
    }

    static void pad(Args &args, Padding &padding) {
        const int64_t rows = row_count(args), outs = args.dw.shape[1], ins = args.dw.shape[2];
        pad_if_repaid(args.g, args.g, reads_of(rows, outs, ins, TILE), padding);
        pad_if_repaid(args.x, args.x, reads_of(rows, ins, outs, TILE), padding);
    }
};

template <class Kind>
using General = Padded<typename Kind::Kernel, Kind::pad>;

/* A call as the loop would get it. */
template <class Kind>
struct PaddedCall {
    typename Kind::Args args;
    Padding padding;

    PaddedCall(const void *device, const typename Kind::Args &given)
        : args(given), padding(device) {
        Kind::pad(args, padding);
    }

    double microseconds() const {
        return Kind::Kernel::tiles_of(device_of(padding.device), args).microseconds +
               Workload::copying(double(padding.bytes()) / ELEMENT_BYTES);
    }
};

/* Unlike General, it also takes activations that would be sooner apart, if the GEMM is slower
 * still. */
template <class Kind>
int64_t accepts_suited(void *device, const moe_op *op) {
    const auto &args = args_of<typename Kind::Args>(op);
    if (!Kind::Kernel::can_take(device, args))
        return MOE_DECLINE;
    const PaddedCall<Kind> call(device, args);
    return call.microseconds() < Kind::on_gemm(device, args)
               ? call.padding.bytes() + Kind::Kernel::scratch_bytes(device, call.args)
               : MOE_DECLINE;
}

template <class Kind>
constexpr sm90_pair pair_of() {
    return {{"wgmma.tiled", sizeof(typename Kind::Args), accepts_suited<Kind>, General<Kind>::run},
            General<Kind>::named("wgmma.general")};
}

template <class Kind>
double sooner_of(const void *device, const moe_op *op) {
    const auto &args = args_of<typename Kind::Args>(op);
    return least(PaddedCall<Kind>(device, args).microseconds(), Kind::on_gemm(device, args));
}

using Plain = ByRows<Store, &Store::Args::x>;
using Activated = ByRows<Activate, &Activate::Args::x>;

} // namespace

double sm90_tiled_microseconds(const void *device, const moe_matmul_args *args) {
    return PaddedCall<Plain>(device, *args).microseconds();
}

double sm90_rival_microseconds(const void *device, const moe_op *op) {
    return op->code == MOE_OP_MATMUL       ? sooner_of<Plain>(device, op)
           : op->code == MOE_OP_MATMUL_ACT ? sooner_of<Activated>(device, op)
                                           : sooner_of<ByColumns>(device, op);
}

const sm90_pair sm90_tiled_matmul = pair_of<Plain>();
const sm90_pair sm90_tiled_matmul_act = pair_of<Activated>();
const sm90_pair sm90_tiled_matmul_act_grad =
    pair_of<ByRows<Differentiate, &Differentiate::Args::g>>();
const sm90_pair sm90_tiled_matmul_wgrad = pair_of<ByColumns>();
