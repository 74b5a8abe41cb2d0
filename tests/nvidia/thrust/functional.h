/* What sm90/schedule.cuh uses of Thrust. */
#ifndef MOE_NVIDIA_FUNCTIONAL_H
#define MOE_NVIDIA_FUNCTIONAL_H

namespace thrust {

template <class = void>
struct maximum {
    int operator()(int a, int b) const { return a < b ? b : a; }
};

} // namespace thrust
#endif
