#include "pool.h"

#include "helpers.h"

#include <stdlib.h>

/* Sizes follow the routing, so a block gets this fraction more than was asked for. */
enum { HEADROOM = 8 };

typedef struct block {
    struct block *next;
    moe_mem mem;
    uint64_t bytes;
    bool busy;
} block;

static void free_idle(pool *from, uint64_t least, uint64_t most) {
    for (block **at = &from->blocks; *at;) {
        block *each = *at;
        if (each->busy || each->bytes < least || each->bytes > most) {
            at = &each->next;
            continue;
        }
        *at = each->next;
        moe_free(from->device, each->mem);
        free(each);
    }
}

void pool_trim(pool *from) { free_idle(from, 0, UINT64_MAX); }

/* The new block replaces those that it has outgrown. */
static moe_status grow(pool *from, uint64_t bytes, block *made) {
    free_idle(from, bytes / 2, bytes);
    made->bytes = bytes + bytes / HEADROOM;
    if (moe_alloc(from->device, made->bytes, &made->mem) == MOE_OK)
        return MOE_OK;
    pool_trim(from);
    made->bytes = bytes;
    return moe_alloc(from->device, bytes, &made->mem);
}

static moe_status take(void *user, uint64_t bytes, moe_mem *mem, moe_error *error) {
    (void)error; /* it is the thread's message, which moe_alloc writes */
    pool *from = user;
    block *best = NULL;
    for (block *each = from->blocks; each; each = each->next)
        if (!each->busy && each->bytes >= bytes && each->bytes / 2 <= bytes &&
            (!best || each->bytes < best->bytes))
            best = each;
    if (!best) {
        best = calloc(1, sizeof *best);
        if (!best)
            return no_host_memory();
        const moe_status status = grow(from, bytes, best);
        if (status != MOE_OK) {
            free(best);
            return status;
        }
        best->next = from->blocks;
        from->blocks = best;
    }
    best->busy = true;
    *mem = best->mem;
    return MOE_OK;
}

static void give_back(void *user, moe_mem mem) {
    for (block *each = ((pool *)user)->blocks; each; each = each->next)
        if (each->mem.handle == mem.handle)
            each->busy = false;
}

moe_allocator pool_allocator(pool *from) { return (moe_allocator){from, take, give_back}; }
