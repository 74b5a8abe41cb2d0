/* The f32 products on Hopper.
 *
 * The split loop has the faster arithmetic, and the portable one starts sooner and has smaller
 * tiles. "sm90.fma" is the portable kernel, for the calls that it is expected to end sooner;
 * "wgmma.split" takes the others. */
#include "estimates/wgmma_tiles.cuh"
#include "portable/products/column_product.cuh"
#include "portable/products/fma_tiles.cuh"

namespace {

/* `tiles` is FmaTiles' time, which leaves out all that is the same for every size of tile. */
double fma_microseconds(const Workload &work, double tiles) {
    constexpr double LAUNCH = 2.9, TILES = 0.76, UNALIGNED = 0.15,
                     FINISH[FINISHES] = {3.1e-8, 2.8e-7, 3.2e-7, 2.6e-6};
    const int unaligned = !work.left.aligned + !work.right.aligned;
    const double busy = tiles * (TILES + unaligned * UNALIGNED) + work.sums() * FINISH[work.finish];
    return LAUNCH + work.finding() + hypot(busy, work.streaming()) + work.adding_dscale();
}

/* The weights then only stream through, which the split loop does no faster, and often worse than
 * its estimate: it has few blocks, and their number hangs on the routing. */
bool is_decoding(const Workload &work) {
    return !work.gradient && work.left.aligned && work.right.aligned &&
           work.rows <= 2 * work.experts;
}

/* Fma is PORTABLE without its padding. */
template <class Split, class Fma, moe_kernel &PORTABLE>
struct Rivals {
    static int64_t accepts_fma(void *device, const moe_op *op) {
        const auto &args = args_of<typename Split::Args>(op);
        const gpu_device &gpu = device_of(device);
        if (!Split::can_take(device, args))
            return MOE_DECLINE;
        const Workload work = Workload::of(args);
        const bool is_sooner =
            is_decoding(work) || fma_microseconds(work, Fma::tiles_of(gpu, args).microseconds) <
                                     Split::tiles_of(gpu, args).microseconds;
        return is_sooner ? PORTABLE.accepts(device, op) : MOE_DECLINE;
    }

    static moe_status run_fma(const moe_launch *launch, const moe_op *op) {
        return PORTABLE.run(launch, op);
    }

    static constexpr sm90_pair PAIR = {
        {"sm90.fma", sizeof(typename Split::Args), accepts_fma, run_fma},
        Split::named("wgmma.split")};
};

template <class Epilogue, moe_kernel &PORTABLE>
using RowRivals = Rivals<RowKernel<SplitLoops, Epilogue, WgmmaTiles<SplitLoops>>,
                         RowKernel<FmaLoops, Epilogue, FmaTiles>, PORTABLE>;

} // namespace

const sm90_pair sm90_f32_matmul = RowRivals<Store, portable_matmul_fma>::PAIR;
const sm90_pair sm90_f32_matmul_act = RowRivals<Activate, portable_matmul_act_fma>::PAIR;
const sm90_pair sm90_f32_matmul_act_grad =
    RowRivals<Differentiate, portable_matmul_act_grad_fma>::PAIR;
const sm90_pair sm90_f32_matmul_wgrad =
    Rivals<ColumnKernel<SplitLoops, WgmmaTiles<SplitLoops>>, ColumnKernel<FmaLoops, FmaTiles>,
           portable_matmul_wgrad_fma>::PAIR;
