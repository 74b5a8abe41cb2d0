/* The names of backends/cuda/ptx/wgmma.cuh, on the models. */
#ifndef MOE_PTX_WGMMA_CUH
#define MOE_PTX_WGMMA_CUH

#include "models.h"

enum Major { K_MAJOR, MN_MAJOR };

inline void wgmma_begin() {}
inline void wgmma_commit() { nvidia::commit_wgmmas(); }
inline void pin_sums(float *) {}

template <int PENDING>
void wgmma_wait() {
    nvidia::await_wgmmas(PENDING);
}

template <class T, int N, Major A, Major B>
void wgmma(float *d, uint64_t a, uint64_t b, bool add) {
    nvidia::start_wgmma(nvidia::floats_of<T>(), N, d, {a, A == K_MAJOR}, {b, B == K_MAJOR}, add);
}

template <class T, int N, Major B>
void wgmma(float *d, const uint32_t (&a)[4], uint64_t b, bool add) {
    nvidia::start_wgmma(nvidia::floats_of<T>(), N, d, a, {b, B == K_MAJOR}, add);
}

#endif
