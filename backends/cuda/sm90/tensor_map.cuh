/* Describes tensors to the copy engine, which moves them in boxes. */
#ifndef MOE_SM90_TENSOR_MAP_CUH
#define MOE_SM90_TENSOR_MAP_CUH

#include <cudaTypedefs.h>

#include "hopper.cuh"
#include "product.cuh"

constexpr uint64_t WRAPPING_STRIDE = UINT64_MAX / RAGGED_SPAN + 1;

inline uint64_t bytes_along(const moe_tensor &tensor, int axis) {
    return uint64_t(tensor.stride[axis]) * moe_dtype_bytes(tensor.dtype);
}

/* Whether the copy engine can reach a tensor with contiguous rows. An absent one needs nothing. */
inline bool mappable(const moe_tensor &tensor) {
    for (int axis = 0; axis + 1 < tensor.rank; axis++)
        if (tensor.stride[axis] == 0 || bytes_along(tensor, axis) >= WRAPPING_STRIDE)
            return false;
    return rows_aligned(tensor, VECTOR_BYTES);
}

/* A row of a box is swizzled as a whole, and has BOX elements or half as many. A box of f32 has
 * the same bytes. */
struct BoxShape {
    uint32_t columns = BOX, rows = BOX, layers = 1;
};

/* Makes the maps of one launch, and keeps the first failure. */
class MapMaker {
  public:
    explicit MapMaker(const moe_launch *launch) : call(gpu_enter(&device_of(launch))) {}

    moe_status finish(moe_error *error) const {
        return gpu_leave(call, "describe a tensor to the copy engine", error);
    }

    /* [experts, rows, columns] */
    CUtensorMap stack(const moe_tensor &tensor, BoxShape box = {}) {
        const uint64_t row = bytes_along(tensor, 1), expert = bytes_along(tensor, 0);
        return encode(
            tensor,
            {uint64_t(tensor.shape[2]), uint64_t(tensor.shape[1]), uint64_t(tensor.shape[0]), 1},
            {row, expert, expert}, box);
    }

    /* [experts, rows / 2, 2, columns]: each row of the first half with its like in the second, or
     * else each even row with the next. A box has this many pairs. */
    CUtensorMap paired(const moe_tensor &tensor, bool by_halves, uint32_t box_pairs) {
        const uint64_t row = bytes_along(tensor, 1), pairs = tensor.shape[1] / 2;
        return encode(
            tensor, {uint64_t(tensor.shape[2]), 2, pairs, uint64_t(tensor.shape[0])},
            {by_halves ? pairs * row : row, by_halves ? row : 2 * row, bytes_along(tensor, 0)},
            {BOX, 2, box_pairs});
    }

    /* [rows, columns], with boxes that may end at any row. Two axes walk the rows with the same
     * stride: a box is clipped at the end of the first, and the second slides that end over the
     * matrix. The last axis steps back over the length of the first, modulo 2^64. */
    CUtensorMap ragged(const moe_tensor &tensor) {
        const uint64_t row = bytes_along(tensor, 0);
        return encode(tensor,
                      {uint64_t(tensor.shape[1]), RAGGED_SPAN, uint64_t(tensor.shape[0]) + 1,
                       RAGGED_SPAN + 1},
                      {row, row, WRAPPING_STRIDE - row});
    }

  private:
    gpu_call call;

    CUtensorMap encode(const moe_tensor &tensor, const cuuint64_t (&lengths)[4],
                       const cuuint64_t (&strides)[3], BoxShape shape = {}) {
        static const auto encode_tiled = [] {
            void *function = nullptr;
            cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                             cudaEnableDefault);
            return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
        }();
        const bool wide = !is_16_bit(tensor);
        const cuuint32_t box[] = {shape.columns >> wide, shape.rows, shape.layers, 1};
        const cuuint32_t steps[] = {1, 1, 1, 1};
        const auto swizzle =
            shape.columns == BOX ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
        /* Fetching lines in pairs slows the boxes that straddle them. */
        const auto fetched = strides[0] % BOX_ROW_BYTES == 0 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                             : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        CUtensorMap map = {};
        if (!encode_tiled)
            call.status = cudaErrorSymbolNotFound;
        if (call.status == cudaSuccess &&
            encode_tiled(
                &map, wide ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
                data_of(tensor), lengths, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle, fetched, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
            call.status = cudaErrorInvalidValue;
        return map;
    }
};

#endif
