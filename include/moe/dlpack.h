/* Views between DLPack and libmoe. Nothing is copied, and ownership stays where it was.
 *
 * This uses your copy of dlpack.h (0.6 or later): include it first, or have <dlpack/dlpack.h> on
 * the include path. Each function returns NULL, or a constant string that says what is wrong. */
#ifndef MOE_DLPACK_H
#define MOE_DLPACK_H

#include "tensor.h"

#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include <stdio.h>

static inline DLDataType moe_dlpack_dtype(int32_t dtype) {
    static const uint8_t codes[MOE_DTYPE_COUNT] = {0,      kDLFloat, kDLFloat, kDLBfloat,
                                                   kDLInt, kDLInt,   kDLUInt};
    const int bytes = moe_dtype_bytes(dtype);
    const DLDataType type = {codes[bytes ? dtype : 0], (uint8_t)(8 * bytes), 1};
    return type;
}

/* Every one-byte type, FP8 included, becomes MOE_U8. */
static inline const char *moe_from_dlpack(const DLTensor *from, moe_tensor *to) {
    if (from->ndim < 1 || from->ndim > 3)
        return "the DLPack tensor must have 1 to 3 axes";
    moe_tensor tensor = {{from->data, from->byte_offset}, MOE_NONE, from->ndim, {0}, {0}};
    for (int32_t dtype = MOE_F32; dtype < MOE_DTYPE_COUNT; dtype++) {
        const DLDataType type = moe_dlpack_dtype(dtype);
        if (type.bits == from->dtype.bits && (type.code == from->dtype.code || dtype == MOE_U8))
            tensor.dtype = dtype;
    }
    const bool sub_byte = from->dtype.code >= 15 && from->dtype.code <= 17; /* FP6 and FP4 */
    if (tensor.dtype == MOE_NONE || from->dtype.lanes != 1 || sub_byte)
        return "the DLPack tensor's dtype must be f32, f16, bf16, i32, i64 or one byte wide";

    int64_t packed = 1;
    for (int axis = from->ndim - 1; axis >= 0; axis--) {
        tensor.shape[axis] = from->shape[axis];
        tensor.stride[axis] = from->strides ? from->strides[axis] : packed;
        packed *= from->shape[axis];
    }
    *to = tensor;
    return NULL;
}

/* The shape and strides of `to` point into `from`, which must outlive it. */
static inline const char *moe_to_dlpack(moe_tensor *from, DLDevice device, DLTensor *to) {
    if (moe_dtype_bytes(from->dtype) == 0)
        return "the tensor is absent, or its dtype is unknown";
    const moe_mem mem = moe_elements(from) ? from->mem : moe_pointer(NULL);
    const DLTensor tensor = {mem.handle,  device,       from->rank, moe_dlpack_dtype(from->dtype),
                             from->shape, from->stride, mem.offset};
    *to = tensor;
    return NULL;
}

#define MOE_DLPACK_SPEC_SIZE 24

/* Writes what moe_open takes for this device, such as "cuda:1". For OpenCL, adopt the context that
 * owns the buffers instead (see moe/opencl.h). */
static inline const char *moe_dlpack_spec(DLDevice device, char spec[MOE_DLPACK_SPEC_SIZE]) {
    const DLDeviceType type = device.device_type;
    if (type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost)
        snprintf(spec, MOE_DLPACK_SPEC_SIZE, "cpu");
    else if (type == kDLCUDA || type == kDLCUDAManaged || type == kDLROCM)
        snprintf(spec, MOE_DLPACK_SPEC_SIZE, "%s:%d", type == kDLROCM ? "hip" : "cuda",
                 device.device_id);
    else
        return "the DLPack device must be a CPU, or a CUDA or ROCm GPU";
    return NULL;
}

#endif
