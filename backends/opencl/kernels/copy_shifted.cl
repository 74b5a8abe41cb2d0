/* How the shifted family brings a piece at any address to local memory: it loads the one or two
 * aligned vectors that hold some of it, and later shifts it into place and zeroes the rest. */

typedef struct {
    uint8 words;
    uint to, offset; /* in bytes */
    int count;
} Copy;

/* `count` is how many elements the row has left. */
INLINE Copy begin_copy(uint to, const global ushort *from, int count) {
    Copy copy = {(uint8)0, to, (uintptr_t)from & 15, min(count, PIECE)};
    const global uint4 *vectors = (const global uint4 *)(from - copy.offset / 2);
    if (copy.count > 0)
        copy.words.lo = vectors[0];
    if (copy.count + (int)copy.offset / 2 > PIECE)
        copy.words.hi = vectors[1];
    return copy;
}

INLINE void end_copy(Copy copy) {
    uint8 words = copy.offset & 8 ? copy.words.s23456777 : copy.words;
    words = copy.offset & 4 ? words.s12345677 : words;
    uint4 piece = copy.offset & 2 ? words.s0123 >> 16 | words.s1234 << 16 : words.s0123;
    if (copy.count < PIECE) {
        const int4 left = copy.count - (int4)(0, 2, 4, 6);
        piece = left > 1 ? piece : left > 0 ? piece & 0xffff : (uint4)0;
    }
    store_shared(copy.to, piece);
}
