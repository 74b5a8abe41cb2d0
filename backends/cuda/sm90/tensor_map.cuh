/* Describes tensors of 16-bit elements to the copy engine, which moves them in boxes. */
#ifndef MOE_SM90_TENSOR_MAP_CUH
#define MOE_SM90_TENSOR_MAP_CUH

#include <cudaTypedefs.h>

#include "product.cuh"

constexpr int ELEMENT_BYTES = 2;

inline bool is_16_bit(const moe_tensor &tensor) {
    return tensor.dtype == MOE_BF16 || tensor.dtype == MOE_F16;
}

/* A weight, or its transpose, whichever has contiguous rows. */
inline moe_tensor as_stored(const moe_tensor &weight) {
    return weight.stride[2] == 1 ? weight : moe_transposed(weight);
}

/* Whether the copy engine can reach a tensor with contiguous rows. An absent one needs nothing. */
inline bool mappable(const moe_tensor &tensor) {
    constexpr int64_t STRIDE_LIMIT = (int64_t(1) << 40) / ELEMENT_BYTES;
    for (int axis = 0; axis + 1 < tensor.rank; axis++)
        if (tensor.stride[axis] == 0 || tensor.stride[axis] >= STRIDE_LIMIT)
            return false;
    return rows_aligned(tensor, VECTOR_BYTES);
}

/* Makes the maps of one launch, and keeps the first failure. */
class MapMaker {
  public:
    explicit MapMaker(const moe_launch *launch) : call(gpu_enter(&device_of(launch))) {}

    moe_status finish(moe_error *error) const {
        return gpu_leave(call, "describe a tensor to the copy engine", error);
    }

    /* [experts, rows, columns]; boxes are at (column, row, expert). */
    CUtensorMap stack(const moe_tensor &tensor) {
        return encode(data_of<char>(tensor), {tensor.shape[2], tensor.shape[1], tensor.shape[0]},
                      tensor.stride[1], tensor.stride[0]);
    }

    /* [rows, columns], with boxes that may end at any row; see ragged_box. The rows are walked by
     * two axes with the same stride. One is as long as a box and does the clipping, and the other
     * slides it over the matrix. Their origin is a box before the first row, and is never read. */
    CUtensorMap ragged(const moe_tensor &tensor) {
        const int64_t stride = tensor.stride[0];
        return encode(data_of<char>(tensor) - BOX * stride * ELEMENT_BYTES,
                      {tensor.shape[1], BOX, tensor.shape[0] + 1}, stride, stride);
    }

  private:
    gpu_call call;

    CUtensorMap encode(char *origin, const int64_t (&shape)[3], int64_t row_stride,
                       int64_t plane_stride) {
        static const auto encode_tiled = [] {
            void *function = nullptr;
            cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                             cudaEnableDefault);
            return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
        }();
        const cuuint64_t lengths[] = {uint64_t(shape[0]), uint64_t(shape[1]), uint64_t(shape[2])};
        const cuuint64_t strides[] = {uint64_t(row_stride) * ELEMENT_BYTES,
                                      uint64_t(plane_stride) * ELEMENT_BYTES};
        const cuuint32_t box[] = {BOX, BOX, 1}, steps[] = {1, 1, 1};
        const auto attempt = [&](CUtensorMap &map) {
            return encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, origin, lengths, strides,
                                box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
        };
        CUtensorMap map = {};
        if (call.status != cudaSuccess)
            return map;
        CUresult result = attempt(map);
        /* A new thread has no context until it has launched something or chosen a device. */
        if (int device; result == CUDA_ERROR_INVALID_CONTEXT && cudaGetDevice(&device) == cudaSuccess &&
            cudaSetDevice(device) == cudaSuccess)
            result = attempt(map);
        call.status = result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
        return map;
    }
};

#endif
