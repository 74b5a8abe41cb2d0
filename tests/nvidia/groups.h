/* Operations that finish in the order that they started, and can be awaited by groups. */
#ifndef MOE_NVIDIA_GROUPS_H
#define MOE_NVIDIA_GROUPS_H

#include <cstddef>
#include <vector>

namespace nvidia {

template <class Operation>
class Groups {
  public:
    void start(Operation operation) { pending.push_back(std::move(operation)); }
    size_t started() const { return finished + pending.size(); }
    void commit() { ends.push_back(started()); }

    /* Finishes the first `count` that were ever started. */
    void finish(size_t count) {
        auto next = pending.begin();
        for (; finished < count; finished++)
            next++->finish();
        pending.erase(pending.begin(), next);
    }

    /* Finishes all groups but the latest. */
    void await(size_t latest) {
        for (; ends.size() > latest; ends.erase(ends.begin()))
            finish(ends.front());
    }

  private:
    std::vector<Operation> pending;
    std::vector<size_t> ends;
    size_t finished = 0;
};

} // namespace nvidia
#endif
