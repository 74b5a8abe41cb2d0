/* A warp copies a piece of a row, with its lanes on consecutive elements, as the source has no
 * alignment to rely on. Narrow rows share a warp. */
#include "feed.cuh"
#include "padding.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int EACH = 8; /* words that a thread has in flight */
constexpr int64_t SCRATCH_ALIGNMENT = 256;

/* All lengths count halves of words, whatever the dtype. */
struct Job {
    const uint16_t *from;
    uint32_t *to;
    int64_t from_matrix, from_row, to_row, length, padded, rows;
    const int32_t *index, *offsets; /* ? */
    int experts, source_rows, matrix_rows, pieces, lane_shift;
    unsigned blocks;
};

struct Jobs {
    Job each[Padding::MOST_COPIES];
};

DEVICE void copy_piece(const Job &job, unsigned block, uint32_t *fault) {
    const int64_t row =
        int64_t(block / job.pieces) * (THREADS >> job.lane_shift) + (threadIdx.x >> job.lane_shift);
    if (row >= job.rows)
        return;
    const int lanes = 1 << job.lane_shift;
    const int64_t first = 2 * (int64_t(block % job.pieces) * EACH * lanes + threadIdx.x % lanes);
    const int64_t matrix = row < job.matrix_rows ? 0 : row / job.matrix_rows;
    const int within = int(row - matrix * job.matrix_rows);
    int source = within;
    if (job.offsets && (within < job.offsets[0] || within >= job.offsets[job.experts]))
        source = -1;
    else if (job.index)
        source = checked_index(job.index[within], job.source_rows, fault);
    const uint16_t *const from =
        job.from + matrix * job.from_matrix + source * job.from_row + first;
    const int length = source < 0 ? 0 : int(least(job.length - first, 2 * EACH * lanes));
    const int padded = int(least(job.padded - first, 2 * EACH * lanes));

    uint32_t low[EACH], high[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        low[i] = 2 * i * lanes < length ? from[2 * i * lanes] : 0;
        high[i] = 2 * i * lanes + 1 < length ? from[2 * i * lanes + 1] : 0;
    }
    uint32_t *const to = job.to + (row * job.to_row + first) / 2;
#pragma unroll
    for (int i = 0; i < EACH; i++)
        if (2 * i * lanes < padded)
            to[i * lanes] = low[i] | high[i] << 16;
}

__global__ void __launch_bounds__(THREADS) copy_padded(Jobs jobs, uint32_t *fault) {
    await_earlier_kernels();
    unsigned block = block_number();
#pragma unroll
    for (const Job &job : jobs.each) {
        if (block < job.blocks)
            return copy_piece(job, block, fault);
        block -= job.blocks;
    }
}

int64_t rounded_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

Job job_of(const Padding::Copied &copied) {
    const auto &[source, target, index, offsets] = copied;
    const int halves = moe_dtype_bytes(source.dtype) / 2, row_axis = source.rank - 2;
    Job job = {};
    job.from = data_of<uint16_t>(source);
    job.to = data_of<uint32_t>(target);
    job.from_row = source.stride[row_axis] * halves;
    job.to_row = target.stride[row_axis] * halves;
    job.length = source.shape[row_axis + 1] * halves;
    /* A sector that is written in part has to be read from memory. */
    job.padded = least(rounded_up(job.length, SECTOR_BYTES / 2), job.to_row);
    job.index = data_of<int32_t>(index);
    job.offsets = data_of<int32_t>(offsets);
    job.experts = int(offsets.shape[0] - 1);
    job.source_rows = int(source.shape[row_axis]);
    job.matrix_rows = int(target.shape[row_axis]);
    job.rows = job.matrix_rows * (row_axis ? source.shape[0] : 1);
    job.from_matrix = row_axis ? source.stride[0] * halves : 0;
    /* Matrices without gaps are copied as one, which saves each thread a division. */
    if (job.from_matrix == job.matrix_rows * job.from_row && job.rows <= INT32_MAX)
        job.matrix_rows = int(job.rows);
    const int64_t words = job.padded / 2;
    while (1 << job.lane_shift < WARP && EACH << job.lane_shift < words)
        job.lane_shift++;
    job.pieces = int(ceil_div(words, EACH << job.lane_shift));
    job.blocks = unsigned(ceil_div(job.rows, THREADS >> job.lane_shift) * job.pieces);
    return job;
}

} // namespace

moe_tensor Padding::allot(moe_tensor like) {
    /* A row starts on a cache line, unless it is shorter than one. */
    const int element = moe_dtype_bytes(like.dtype), last = like.rank - 1;
    const int64_t row = like.shape[last] * element;
    int64_t size = rounded_up(row, row < LINE_BYTES ? VECTOR_BYTES : LINE_BYTES);
    for (int axis = last - 1; axis >= 0; size *= like.shape[axis--])
        like.stride[axis] = size / element;
    like.mem = {scratch.handle, scratch.offset + uint64_t(used)};
    used += rounded_up(size, SCRATCH_ALIGNMENT);
    return like;
}

void Padding::align(moe_tensor &tensor) {
    const bool transposed = tensor.rank == 3 && is_transposed(tensor);
    const moe_tensor source = transposed ? moe_transposed(tensor) : tensor, copy = allot(source);
    copies[count++] = {source, copy, {}, {}};
    tensor = transposed ? moe_transposed(copy) : copy;
}

void Padding::widen_halves(moe_tensor &tensor) {
    const bool transposed = tensor.rank == 3 && is_transposed(tensor);
    const int element = moe_dtype_bytes(tensor.dtype), last = tensor.rank - 1;
    moe_tensor source = transposed ? moe_transposed(tensor) : tensor;
    const int64_t half = source.shape[last] / 2, padded = rounded_up(half, SECTOR_BYTES / element);
    source.shape[last] = 2 * padded;
    moe_tensor copy = allot(source);
    tensor = transposed ? moe_transposed(copy) : copy;
    source.shape[last] = half;
    for (int i = 0; i < 2; i++) {
        copies[count++] = {source, copy, {}, {}};
        source.mem.offset += uint64_t(half * element);
        copy.mem.offset += uint64_t(padded * element);
    }
}

void Padding::widen(moe_tensor &tensor) {
    align(tensor);
    int64_t &width = tensor.shape[tensor.rank == 3 && !is_transposed(tensor) ? 2 : 1];
    width = rounded_up(width, VECTOR_BYTES / moe_dtype_bytes(tensor.dtype));
}

void Padding::gather(moe_tensor &rows, moe_tensor &index, const moe_tensor &offsets) {
    const moe_tensor source = rows;
    rows.shape[0] = index.shape[0];
    widen(rows);
    copies[count - 1] = {source, copies[count - 1].target, index, offsets};
    index = {};
}

moe_status Padding::enqueue_copies(const moe_launch *launch) const {
    Jobs jobs = {};
    int64_t blocks = 0;
    for (int i = 0; i < count; i++) {
        jobs.each[i] = job_of(copies[i]);
        blocks += jobs.each[i].blocks;
    }
    return enqueue(launch, copy_padded, grid_of(blocks), THREADS, 0, jobs, device_of(launch).fault);
}
