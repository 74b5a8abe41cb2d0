/* Tensors of any dtype. The dtype is a run-time value, the same for every work-item, so one build
 * of a kernel serves f32, f16 and bf16. Rows move in pieces of 8 elements. */

enum { NONE, F32, F16, BF16, I32, I64, U8 }; /* moe_dtype */

#define PIECE 8

/* Axes that a tensor lacks have length 1. Rows are contiguous, and strides count bytes. */
typedef struct {
    global uchar *data;
    int type;
    int matrices, rows, columns;
    long matrix_stride, row_stride;
    global uint *fault;
} Tensor;

/* A tensor arrives as two parameters, and OPEN joins them. */
#define TENSOR(name) global uchar *name##_buffer, long8 name##_view
#define OPEN(name) const Tensor name = open_tensor(name##_buffer, name##_view, fault)

INLINE Tensor open_tensor(global uchar *buffer, long8 view, global uint *fault) {
    const Tensor tensor = {buffer + view.s0, view.s1, view.s2, view.s3,
                           view.s4,          view.s5, view.s6, fault};
    return tensor;
}

INLINE bool present(Tensor tensor) { return tensor.type != NONE; }
INLINE int elements(Tensor tensor) { return tensor.rows * tensor.columns; }

INLINE Tensor matrix_of(Tensor tensor, int matrix) {
    tensor.data += matrix * tensor.matrix_stride;
    return tensor;
}

INLINE global int *ints(Tensor tensor, long row) {
    return (global int *)(tensor.data + row * tensor.row_stride);
}

INLINE global float *floats(Tensor tensor, long row) { return (global float *)ints(tensor, row); }

/* An element of a contiguous f32 tensor, or 1 if the tensor is absent. */
INLINE float factor_at(Tensor factors, long at) {
    return present(factors) ? floats(factors, 0)[at] : 1;
}

INLINE long load_int(Tensor tensor, long at) {
    return tensor.type == I64 ? ((global long *)tensor.data)[at] : ints(tensor, 0)[at];
}

/* Leaves an absent tensor alone. */
INLINE void store_int(Tensor tensor, long at, int value) {
    if (tensor.type == I64)
        ((global long *)tensor.data)[at] = value;
    else if (present(tensor))
        ints(tensor, 0)[at] = value;
}

/* ---- Floats ---- */

INLINE int words_per_element(Tensor tensor) { return tensor.type == F32 ? 2 : 1; }

INLINE global ushort *address(Tensor tensor, long row, long column) {
    return (global ushort *)(tensor.data + row * tensor.row_stride) +
           column * words_per_element(tensor);
}

/* A piece as it lies in memory. One of a 16-bit type fills the lower half. */
typedef uint8 Bits;

INLINE float8 widen(Bits bits, int type) {
    if (type == F32)
        return as_float8(bits);
    const ushort8 words = as_ushort8(bits.lo);
    if (type == BF16)
        return as_float8(convert_uint8(words) << 16);
    return vload_half8(0, (const half *)&words);
}

/* Rounds to nearest, ties to even. */
INLINE Bits narrow(float8 values, int type) {
    const uint8 bits = as_uint8(values);
    if (type == F32)
        return bits;
    ushort8 words;
    if (type == BF16) {
        const uint8 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        words = convert_ushort8(values == values ? rounded : (uint8)0x7fff);
    } else {
        vstore_half8_rte(values, 0, (half *)&words);
    }
    return (Bits)(as_uint4(words), (uint4)0);
}

INLINE float load(Tensor tensor, long row, long column) {
    const global ushort *at = address(tensor, row, column);
    if (tensor.type == F32)
        return *(const global float *)at;
    return tensor.type == BF16 ? as_float((uint)*at << 16) : vload_half(0, (const global half *)at);
}

INLINE void store(Tensor tensor, long row, long column, float value) {
    if (tensor.type == F32)
        floats(tensor, row)[column] = value;
    else
        *address(tensor, row, column) = as_ushort16(narrow(value, tensor.type)).s0;
}

/* A GPU moves 16 bytes at once only from an aligned address; vector cores do so from any. */
#if LANES == 1
INLINE bool vector_address(const global ushort *at) { return true; }

/* PoCL takes vload8 and vstore8 apart. */
typedef struct __attribute__((packed)) {
    uint4 bits;
} Unaligned;

INLINE uint4 read_vector(const global ushort *at) { return ((const global Unaligned *)at)->bits; }
INLINE void write_vector(global ushort *at, uint4 bits) { ((global Unaligned *)at)->bits = bits; }
#else
INLINE bool vector_address(const global ushort *at) { return ((uintptr_t)at & 15) == 0; }
INLINE uint4 read_vector(const global ushort *at) { return *(const global uint4 *)at; }
INLINE void write_vector(global ushort *at, uint4 bits) { *(global uint4 *)at = bits; }
#endif

/* A short or misaligned piece goes word by word. These are calls: copies of them in every kernel
 * would lengthen the build. */
#define CALLED static __attribute__((noinline))

CALLED Bits read_words(const global ushort *at, int count) {
    ushort words[16];
#pragma unroll
    for (int i = 0; i < 16; i++)
        words[i] = i < count ? at[i] : 0;
    return as_uint8(vload16(0, words));
}

CALLED void write_words(global ushort *at, int count, Bits bits) {
    ushort words[16];
    vstore16(as_ushort16(bits), 0, words);
#pragma unroll
    for (int i = 0; i < 16; i++)
        if (i < count)
            at[i] = words[i];
}

/* The piece that starts at a column. Row -1, and columns past the end, read as zeros. */
INLINE Bits fetch(Tensor tensor, long row, long column) {
    const global ushort *at = address(tensor, row, column);
    const int count = row < 0 ? 0 : tensor.columns - column;
    Bits bits = 0;
    if (count >= PIECE && vector_address(at)) {
        bits.lo = read_vector(at);
        if (tensor.type == F32)
            bits.hi = read_vector(at + 8);
    } else if (count > 0) {
        bits = read_words(at, min(count, PIECE) * words_per_element(tensor));
    }
    return bits;
}

/* Writes as much of the piece as the row has room for. */
INLINE void put(Tensor tensor, long row, long column, Bits bits) {
    global ushort *at = address(tensor, row, column);
    const int count = tensor.columns - column;
    if (count >= PIECE && vector_address(at)) {
        write_vector(at, bits.lo);
        if (tensor.type == F32)
            write_vector(at + 8, bits.hi);
    } else if (count > 0) {
        write_words(at, min(count, PIECE) * words_per_element(tensor), bits);
    }
}

INLINE float8 load_piece(Tensor tensor, long row, long column) {
    return widen(fetch(tensor, row, column), tensor.type);
}

INLINE void store_piece(Tensor tensor, long row, long column, float8 values) {
    put(tensor, row, column, narrow(values, tensor.type));
}

INLINE float sum_of(float8 values) {
    const float4 four = values.lo + values.hi;
    return (four.x + four.y) + (four.z + four.w);
}

/* The first columns of the pieces that this lane of a team takes from a row. */
#define EACH_PIECE(team, column, tensor)                                                           \
    for (long column = (long)team.lane * PIECE; column < tensor.columns;                           \
         column += team.lanes * PIECE)
