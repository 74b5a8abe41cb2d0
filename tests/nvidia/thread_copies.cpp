/* cp.async: a thread's copies land when it waits for them, or just before a barrier says so. */
#include "groups.h"
#include "models.h"

namespace nvidia {
namespace {

struct Copy {
    void *to;
    int bytes;
    char data[16];

    void finish() const { memcpy(to, data, bytes); }
};

Groups<Copy> &own_copies() {
    return of_block<std::array<Groups<Copy>, standin::max_threads>>()[threadIdx.x];
}

} // namespace

void start_copy(uint32_t to, const void *from, int bytes, int read) {
    standin::require(to % bytes == 0 && (read == 0 || uintptr_t(from) % bytes == 0),
                     "a copy is aligned to its size");
    Copy copy = {standin::shared_pointer(to, bytes), bytes, {}};
    if (read > 0) /* compute-sanitizer, too, counts the bytes that a copy leaves out */
        memcpy(copy.data, from, bytes);
    memset(copy.data + read, 0, bytes - read);
    memset(copy.to, 0xff, bytes);
    own_copies().start(copy);
}

void commit_copies() { own_copies().commit(); }
void await_copies(size_t pending_groups) { own_copies().await(pending_groups); }

void arrive_after_copies(Mbarrier &barrier) {
    Groups<Copy> &copies = own_copies();
    standin::in_background([&copies, &barrier, count = copies.started()] {
        copies.finish(count);
        barrier.count(1, 0);
    });
}

} // namespace nvidia
