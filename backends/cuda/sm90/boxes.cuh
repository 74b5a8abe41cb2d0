/* How wgmma's operands and sums are laid out. */
#ifndef MOE_SM90_BOXES_CUH
#define MOE_SM90_BOXES_CUH

#include "portable/products/shift.cuh"
#include "portable/warp.cuh"
#include "ptx/access.cuh"
#include "ptx/wgmma.cuh"

/* Operands lie in boxes of 64 rows of 64 elements, with the 128-byte swizzle: the 16-byte chunk c
 * of row r is at place c ^ (r % 8). */
constexpr int BOX = 64;
constexpr int BOX_ROW_BYTES = 128;
constexpr int BOX_BYTES = BOX * BOX_ROW_BYTES;
constexpr int CHUNK = 8; /* elements */
constexpr int BOX_CHUNKS = BOX / CHUNK;
constexpr int SLICE_DEPTH = 16, SLICES = BOX / SLICE_DEPTH; /* of K: one wgmma each */

DEVICE uint32_t box_offset(int row, int chunk) {
    return row * BOX_ROW_BYTES + ((chunk ^ (row & 7)) << 4);
}

/* The warpgroup that multiplies a box. */
constexpr int TEAM_WARPS = 4, TEAM_THREADS = TEAM_WARPS * WARP;

constexpr int HALF_LINE_CHUNKS = BOX_CHUNKS / 2;

/* Stores the half of a line that begins `shift` elements into these chunks, at `first + down`. */
DEVICE void store_shifted(uint32_t first, uint32_t down,
                          const uint4 (&chunks)[HALF_LINE_CHUNKS + 1], int shift) {
#pragma unroll
    for (int i = 0; i < HALF_LINE_CHUNKS; i++)
        store_shared((first ^ i * VECTOR_BYTES) + down,
                     shifted<uint16_t>(chunks[i], chunks[i + 1], shift));
}

/* Moves half a line back by `shift` elements, in place. Its first chunk is at `first + down`, and
 * the one after its last at `next`. Another lane of the warp may have the OTHER_HALF. */
template <bool OTHER_HALF>
DEVICE void shift_half_line(uint32_t first, uint32_t down, uint32_t next, int shift) {
    uint4 chunks[HALF_LINE_CHUNKS + 1];
#pragma unroll
    for (int i = 0; i <= HALF_LINE_CHUNKS; i++)
        chunks[i] = load_shared(i < HALF_LINE_CHUNKS ? (first ^ i * VECTOR_BYTES) + down : next);
    if (OTHER_HALF)
        sync_warp();
    store_shifted(first, down, chunks, shift);
}

/* Zeroes what follows the first `depth` elements of a line in their last slice, given the place of
 * the chunk in which that starts. */
DEVICE void clip_slice(uint32_t place, uint32_t depth) {
    const uint32_t kept = depth % CHUNK;
    const auto mask = [&](uint32_t word) {
        return kept > 2 * word + 1 ? ~0u : kept > 2 * word ? 0xffffu : 0u;
    };
    const uint4 words = load_shared(place);
    store_shared(place,
                 uint4{words.x & mask(0), words.y & mask(1), words.z & mask(2), words.w & mask(3)});
    if (depth / CHUNK % 2 == 0)
        store_shared(place ^ VECTOR_BYTES, uint4{});
}

/* The low word of the descriptor of boxes that lie `apart`. It counts in units of 16 bytes. */
DEVICE uint32_t descriptor_of(const void *boxes, uint32_t apart = BOX_BYTES) {
    return (shared_address(boxes) & 0x3ffff) >> 4 | apart >> 4 << 16;
}

/* The whole descriptor of their `slice`th run of 16 along K. */
template <Major MAJOR>
DEVICE uint64_t slice_of(uint32_t descriptor, int slice) {
    constexpr uint32_t SLICE_BYTES = MAJOR == K_MAJOR ? 32 : 16 * BOX_ROW_BYTES;
    constexpr uint64_t SWIZZLE_128 = 1, EIGHT_ROWS = 8 * BOX_ROW_BYTES;
    return SWIZZLE_128 << 62 | EIGHT_ROWS >> 4 << 32 | (descriptor + slice * (SLICE_BYTES >> 4));
}

/* Starts to add the product of a box of A and N columns of B, as far as the `depth` goes. */
template <class T, int N, Major A, Major B>
DEVICE void multiply_box(float *sums, uint32_t a, uint32_t b, int depth) {
    const auto multiply = [&](int count) {
        wgmma_begin();
#pragma unroll
        for (int slice = 0; slice < count; slice++)
            wgmma<T, N, A, B>(sums, slice_of<A>(a, slice), slice_of<B>(b, slice), true);
        wgmma_commit();
    };
    if (depth > 3 * SLICE_DEPTH)
        multiply(4);
    else if (depth > 2 * SLICE_DEPTH)
        multiply(3);
    else if (depth > SLICE_DEPTH)
        multiply(2);
    else
        multiply(1);
}

/* A thread's share of the sums for each box of B. */
constexpr int BOX_SUMS = 32;
template <int BOXES>
using Sums = float[BOXES * BOX_SUMS];

#endif
