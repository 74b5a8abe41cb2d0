#include "tensors.h"

#include "elements.h"
#include "expect.h"

#include <stdlib.h>
#include <string.h>

enum { GUARD_BYTES = 256, MAX_BUFFERS = 4096 };

typedef struct block {
    struct block *next;
    max_align_t data[];
} block;

moe_device *device;

static block *blocks;
static buffer buffers[MAX_BUFFERS];
static int buffer_count;
static bool misaligned;
static uint64_t random_state;

void reset_tensors(void) {
    while (buffer_count > 0)
        moe_free(device, buffers[--buffer_count].device);
    while (blocks) {
        block *next = blocks->next;
        free(blocks);
        blocks = next;
    }
    misaligned = false;
    seed_random(0);
}

void *temporary(size_t bytes) {
    block *fresh = calloc(1, sizeof *fresh + bytes);
    REQUIRE(fresh, "no memory for %zu bytes", bytes);
    fresh->next = blocks;
    blocks = fresh;
    return fresh->data;
}

moe_mem device_memory(int64_t bytes) {
    REQUIRE(buffer_count < MAX_BUFFERS, "too many tensors in one test");
    moe_mem mem;
    REQUIRE_OK(moe_alloc(device, bytes, &mem));
    buffers[buffer_count++] = (buffer){mem, NULL, bytes};
    return mem;
}

void misalign_tensors(void) { misaligned = true; }

static bool is_int(int32_t dtype) { return dtype == MOE_I32 || dtype == MOE_I64; }

static moe_tensor allocate(moe_tensor tensor) {
    int64_t extent = 1;
    for (int axis = 0; axis < tensor.rank; axis++)
        extent += (tensor.shape[axis] - 1) * tensor.stride[axis];
    tensor.mem = moe_pointer(NULL);
    if (moe_elements(&tensor) == 0)
        return tensor;

    const size_t element = moe_dtype_bytes(tensor.dtype);
    const size_t start = GUARD_BYTES + (misaligned ? element : 0);
    const size_t bytes = start + extent * element + GUARD_BYTES;
    tensor.mem = (moe_mem){device_memory((int64_t)bytes).handle, start};
    buffers[buffer_count - 1].host =
        memset(temporary(bytes), is_int(tensor.dtype) ? 0x7f : 0xff, bytes);
    return tensor;
}

moe_tensor vector(int32_t dtype, int64_t length) {
    return allocate(moe_vector(moe_pointer(NULL), dtype, length));
}

moe_tensor matrix(int32_t dtype, int64_t rows, int64_t columns) {
    return allocate(moe_matrix(moe_pointer(NULL), dtype, rows, columns));
}

moe_tensor matrices(int32_t dtype, int64_t count, int64_t rows, int64_t columns) {
    return allocate(moe_matrices(moe_pointer(NULL), dtype, count, rows, columns));
}

moe_tensor like(moe_tensor tensor, int32_t dtype) {
    if (moe_present(&tensor))
        tensor.dtype = dtype;
    return allocate(tensor);
}

moe_maps new_maps(moe_tensor ids, int64_t tokens, int64_t experts, int64_t rows) {
    const moe_tensor absent = {0};
    return (moe_maps){
        .counts = vector(MOE_I32, experts),
        .offsets = vector(MOE_I32, experts + 1),
        .row_of_slot = like(ids, MOE_I32),
        .slot_of_row = vector(MOE_I32, rows),
        .token_of_row = vector(MOE_I32, rows),
        .slot_offsets = ids.rank == 1 ? vector(MOE_I32, tokens + 1) : absent,
    };
}

moe_tensor slice(moe_tensor tensor, int64_t begin, int64_t count) {
    tensor.mem.offset += begin * tensor.stride[0] * moe_dtype_bytes(tensor.dtype);
    tensor.shape[0] = count;
    return tensor;
}

moe_tensor narrowed(moe_tensor tensor, int64_t columns) {
    tensor.shape[tensor.rank - 1] = columns;
    return tensor;
}

buffer buffer_of(moe_tensor tensor) {
    int found = buffer_count - 1;
    while (found >= 0 && buffers[found].device.handle != tensor.mem.handle)
        found--;
    REQUIRE(found >= 0, "the tensor has no memory");
    return buffers[found];
}

size_t byte_offset(moe_tensor tensor, int64_t at) {
    int64_t elements = 0;
    for (int axis = tensor.rank - 1; axis >= 0; axis--) {
        elements += at % tensor.shape[axis] * tensor.stride[axis];
        at /= tensor.shape[axis];
    }
    return tensor.mem.offset + elements * moe_dtype_bytes(tensor.dtype);
}

static moe_tensor host_element(moe_tensor tensor, int64_t at) {
    return moe_vector((moe_mem){buffer_of(tensor).host, byte_offset(tensor, at)}, tensor.dtype, 1);
}

double get(moe_tensor tensor, int64_t at) {
    const moe_tensor element = host_element(tensor, at);
    if (tensor.dtype == MOE_U8)
        return *(const uint8_t *)moe_address(element.mem);
    return is_int(tensor.dtype) ? (double)load_int(&element, 0) : load(&element, 0);
}

void set(moe_tensor tensor, int64_t at, double value) {
    const moe_tensor element = host_element(tensor, at);
    if (tensor.dtype == MOE_U8)
        *(uint8_t *)moe_address(element.mem) = (uint8_t)value;
    else if (is_int(tensor.dtype))
        store_int(&element, 0, (int64_t)value);
    else
        store(&element, 0, value);
}

double *values_of(moe_tensor tensor) {
    if (!moe_present(&tensor))
        return NULL;
    double *values = temporary(moe_elements(&tensor) * sizeof *values);
    for (int64_t at = 0; at < moe_elements(&tensor); at++)
        values[at] = get(tensor, at);
    return values;
}

moe_tensor fill(moe_tensor tensor, const double *values, int64_t count) {
    const int64_t elements = moe_elements(&tensor);
    REQUIRE(elements % count == 0, "%ld values do not divide %ld elements", count, elements);
    for (int64_t at = 0; at < elements; at++)
        set(tensor, at, values[at / (elements / count)]);
    return tensor;
}

void seed_random(uint64_t seed) { random_state = (seed + 1) * UINT64_C(0x9e3779b97f4a7c15); }

int64_t random_below(int64_t limit) {
    random_state = random_state * UINT64_C(6364136223846793005) + 1;
    return (int64_t)(random_state >> 33) % limit;
}

moe_tensor randomize(moe_tensor tensor, double deviation) {
    for (int64_t at = 0; at < moe_elements(&tensor); at++)
        set(tensor, at, ((double)random_below(1 << 24) * 0x1p-24 - 0.5) * sqrt(12) * deviation);
    return tensor;
}

moe_tensor randomize_ints(moe_tensor tensor, int64_t low, int64_t high) {
    for (int64_t at = 0; at < moe_elements(&tensor); at++)
        set(tensor, at, (double)(low + random_below(high - low + 1)));
    return tensor;
}

void upload(moe_tensor tensor) {
    const buffer memory = buffer_of(tensor);
    REQUIRE_OK(moe_upload(device, NULL, memory.device, memory.host, memory.bytes));
}

void download(moe_tensor tensor) {
    const buffer memory = buffer_of(tensor);
    REQUIRE_OK(moe_download(device, NULL, memory.host, memory.device, memory.bytes));
}
