/* How the GEMM sees a product whose m runs along rows. */
#ifndef MOE_SM90_ROW_FACTORS_CUH
#define MOE_SM90_ROW_FACTORS_CUH

#include "estimates/gemm_cuts.cuh"

struct RowFactors {
    RowOperands operands;
    GemmShape shape;
    GemmCut cut;

    static RowFactors of(const void *device, const moe_matmul_args &args) {
        const bool may_cut = args.out.dtype == MOE_F32 && !moe_present(&args.offsets) &&
                             !moe_present(&args.index); /* as runs end in f32 */
        return {device, Store::operands_of(args), Workload::of(args), args.out, false, may_cut};
    }

    static RowFactors of(const void *device, const moe_matmul_act_args &args) {
        return {device, Activate::operands_of(args), Workload::of(args), args.a, is_paired(args),
                false};
    }

    /* The dscale of unowned rows is left to add_parts. */
    static RowFactors of(const void *device, const moe_matmul_act_grad_args &args) {
        RowOperands operands = Differentiate::operands_of(args);
        operands.with_unowned = false;
        return {device, operands, Workload::of(args), args.dh, false, false};
    }

    RowFactors chained(const void *device) const {
        RowFactors other = *this;
        other.cut.n_tiles = chained_tiles(device, shape);
        other.cut.scheduled = true; /* to clear the counts */
        return other;
    }

    bool acceptable() const {
        return shape.is_taken_as_it_lies(cut) && in_pairs(operands.bias, shape.paired);
    }

    int64_t bands() const { return shape.work.rows / TILE_M + shape.work.experts + 2; }

    int64_t scratch_bytes() const { return scratch_bytes_of(shape, cut, bands()); }

    template <class T>
    T *after_scratch(const moe_launch *launch) const {
        return reinterpret_cast<T *>(static_cast<char *>(moe_address(launch->scratch)) +
                                     scratch_bytes());
    }

    /* All but where the result goes. */
    Product describe(MapMaker &maps) const {
        const auto &[x, index, offsets, w, bias, with_unowned] = operands;
        Product product = shape.product(cut);
        set_a(product, maps, x, index);
        product.b_map = maps.stack(as_stored(w));
        product.b_major = is_transposed(w) ? MN_MAJOR : K_MAJOR;
        product.bias = rows_of<const uint16_t>(bias);
        product.bias_width = int(bias.shape[1]) >> shape.paired;
        product.passes = passes();
        return product;
    }

    /* Likewise as the first of a chain. */
    Chain lead(const moe_launch *launch, MapMaker &maps) const {
        Chain chain = {{describe(maps)}, 1};
        chain.row_runs = operands.runs(TILE_M);
        chain.schedule = schedule_in(launch, cut.scheduled);
        return chain;
    }

  private:
    RowFactors(const void *device, const RowOperands &given, const Workload &work,
               const moe_tensor &out, bool paired, bool may_cut)
        : operands(given), shape{.work = work,
                                 .a = given.x,
                                 .index = given.index,
                                 .c = out,
                                 .n_width = work.width >> paired,
                                 .paired = paired,
                                 .may_cut = may_cut,
                                 .copied_b = copied_elements(given.w, paired)},
          cut(GemmCuts(device, shape).best) {}

    static int64_t copied_elements(const moe_tensor &w, bool paired) {
        return mappable(as_stored(w)) && halves_aligned(w, paired) ? 0 : moe_elements(&w);
    }

    /* An expert's rows are in the order of their tokens. So if each pass over the experts takes a
     * share of their rows, its tokens stay in L2 for all that read them. It reads the weights
     * again, which only narrow and long experts repay. */
    int passes() const {
        constexpr int PASSES = 32, WIDEST = 6 * BOX, ROWS_PER_COLUMN = 24;
        const Workload &work = shape.work;
        const bool repays = rereads_past_l2(shape.a, work.rows) && work.width <= WIDEST &&
                            work.rows / work.experts >= ROWS_PER_COLUMN * most(work.width, BOX);
        return repays ? PASSES : 1;
    }
};

#endif
