/* How the mma family brings a piece to local memory: whole, aligned and asynchronously. */

typedef int Copy;

INLINE Copy begin_copy(uint to, const global ushort *from, int count) {
    copy_async(to, from, count > 0);
    return 0;
}

INLINE void end_copy(Copy copy) {}
