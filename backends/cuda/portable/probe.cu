/* An empty kernel, which tells whether the plugin has code for a device, and of which version. */
#include "runtime.h"

static __global__ void probe() {}

gpuError_t gpu_probe(int32_t *code_version) {
    gpuFuncAttributes attributes = {};
    const gpuError_t status = gpuFuncGetAttributes(&attributes, (const void *)probe);
    *code_version = attributes.ptxVersion;
    return status;
}
