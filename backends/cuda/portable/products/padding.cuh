/* Lets a product that needs aligned rows take any, by running it on padded copies of its inputs. */
#ifndef MOE_PORTABLE_PRODUCTS_PADDING_CUH
#define MOE_PORTABLE_PRODUCTS_PADDING_CUH

#include "../launch.cuh"

/* The copies of one call. They lie at the start of its scratch, and one launch makes them all. */
class Padding {
  public:
    static constexpr int MOST_COPIES = 3;

    explicit Padding(moe_mem scratch) : scratch(scratch) {}

    /* Replaces a tensor by a copy whose stored rows are aligned, and go on in zeros to the end of a
     * vector. The shape stays as it is. */
    void align(moe_tensor &tensor);

    /* Likewise for a matrix, whose width then includes the zeros. */
    void widen(moe_tensor &matrix);

    int64_t bytes() const { return used; }

    moe_status enqueue_copies(const moe_launch *launch) const;

  private:
    moe_mem scratch;
    int64_t used = 0;
    int count = 0;
    moe_tensor sources[MOST_COPIES], targets[MOST_COPIES];
};

/* The two functions of a kernel that runs ACCEPTS and RUN on the arguments as PAD leaves them. */
template <class Args, void (*PAD)(Args &, Padding &), int64_t (*ACCEPTS)(void *, const moe_op *),
          moe_status (*RUN)(const moe_launch *, const moe_op *)>
struct Padded {
    static int64_t accepts(void *device, const moe_op *op) {
        Args args = args_of<Args>(op);
        Padding padding({});
        PAD(args, padding);
        const int64_t bytes = ACCEPTS(device, &args.op);
        return bytes == MOE_DECLINE ? bytes : padding.bytes() + bytes;
    }

    static moe_status run(const moe_launch *launch, const moe_op *op) {
        Args args = args_of<Args>(op);
        Padding padding(launch->scratch);
        PAD(args, padding);
        moe_launch rest = *launch;
        rest.scratch.offset += uint64_t(padding.bytes());
        const moe_status status = padding.enqueue_copies(launch);
        return status != MOE_OK ? status : RUN(&rest, &args.op);
    }

    static constexpr moe_kernel named(const char *name) {
        return {name, sizeof(Args), accepts, run};
    }
};

#endif
