/* Lets a product that needs aligned rows take any, by running it on padded copies of its inputs. */
#ifndef MOE_PORTABLE_PRODUCTS_PADDING_CUH
#define MOE_PORTABLE_PRODUCTS_PADDING_CUH

#include "../launch.cuh"

/* The copies of one call. They lie at the start of its scratch, and one launch makes them all. */
class Padding {
  public:
    static constexpr int MOST_COPIES = 5;

    struct Copied {
        moe_tensor source, target, index, offsets;
    };

    const void *const device;

    /* Without scratch, it only counts the bytes. */
    explicit Padding(const void *device, moe_mem scratch = {}) : device(device), scratch(scratch) {}

    /* Replaces a tensor by a copy whose stored rows are aligned, and go on in zeros to the end of a
     * vector. The shape stays as it is. */
    void align(moe_tensor &tensor);

    /* Likewise, but the shape then includes the zeros. */
    void widen(moe_tensor &tensor);

    /* Likewise, with zeros after each half of a stored row, to the end of a sector. */
    void widen_halves(moe_tensor &tensor);

    /* As widen, for the rows that an index picks, after which there is no index. As in a product,
     * the entries of unowned rows are not read. */
    void gather(moe_tensor &rows, moe_tensor &index, const moe_tensor &offsets);

    int64_t bytes() const { return used; }

    moe_status enqueue_copies(const moe_launch *launch) const;

  private:
    /* Room for a tensor of this shape with aligned rows. */
    moe_tensor allot(moe_tensor like);

    moe_mem scratch;
    int64_t used = 0;
    int count = 0;
    Copied copies[MOST_COPIES];
};

/* Whether a product with x, read through `index` if there is one, does enough arithmetic to repay a
 * copy of its weight. If not, its time goes to reading the weight, and a copy would treble that. */
inline bool repays_copy(const moe_tensor &w, const moe_tensor &x, const moe_tensor &index) {
    constexpr int FEWEST_ROWS = 256;      /* of an expert, on average */
    constexpr int SMALL_WEIGHT = 1 << 20; /* its copy takes about a launch */
    return row_count(x, index) >= FEWEST_ROWS * w.shape[0] || moe_elements(&w) <= SMALL_WEIGHT;
}

/* Each tile along one edge of a product reads all of the other edge's operand. */
inline double reads_of(int64_t depth, int64_t own_edge, int64_t other_edge, int64_t tile) {
    return double(depth) * double(own_edge) * double(ceil_div(other_edge, tile));
}

/* A kernel that runs Kernel on the arguments as PAD leaves them. */
template <class Kernel, void (*PAD)(typename Kernel::Args &, Padding &)>
struct Padded {
    using Args = typename Kernel::Args;

    static int64_t accepts(void *device, const moe_op *op) {
        Args args = args_of<Args>(op);
        Padding padding(device);
        PAD(args, padding);
        const int64_t bytes = Kernel::accepts(device, &args.op);
        return bytes == MOE_DECLINE ? bytes : padding.bytes() + bytes;
    }

    static moe_status run(const moe_launch *launch, const moe_op *op) {
        Args args = args_of<Args>(op);
        Padding padding(launch->device, launch->scratch);
        PAD(args, padding);
        moe_launch rest = *launch;
        rest.scratch.offset += uint64_t(padding.bytes());
        const moe_status status = padding.enqueue_copies(launch);
        return status != MOE_OK ? status : Kernel::run(&rest, &args.op);
    }

    static constexpr moe_kernel named(const char *name) {
        return {name, sizeof(Args), accepts, run};
    }
};

#endif
