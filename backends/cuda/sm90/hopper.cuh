/* What the host side of every Hopper kernel asks first. */
#ifndef MOE_SM90_HOPPER_CUH
#define MOE_SM90_HOPPER_CUH

#include "kernels.h"
#include "portable/elements.cuh"

constexpr int ELEMENT_BYTES = 2;

inline bool is_hopper(const void *device) { return device_of(device).capability == 90; }

inline bool is_16_bit(const moe_tensor &tensor) {
    return tensor.dtype == MOE_BF16 || tensor.dtype == MOE_F16;
}

/* Whether rows start on sectors if the first does. The workspace must not hang on that address. */
inline bool in_sectors(moe_tensor rows) {
    rows.mem = {};
    return rows_aligned(rows, SECTOR_BYTES);
}

#endif
