/* The largest of a stream of words, kept in order by sorting networks.
 *
 * They lie in the registers of one lane, or of an aligned run of lanes that keep them together.
 * Every function is for the whole warp. */
#ifndef MOE_PORTABLE_ROUTING_LEADERS_CUH
#define MOE_PORTABLE_ROUTING_LEADERS_CUH

#include "../warp.cuh"
#include "sort.cuh"

/* The words that a lane keeps. Only lanes that keep the most do so together. */
constexpr int FEWEST_KEPT = 4, MOST_KEPT = 16;

template <int N>
class Leaders {
  public:
    uint32_t words[N];    /* largest first, from the first keeper on */
    uint32_t dropped = 0; /* the largest of the others that this lane saw, if it was asked for */

    DEVICE Leaders(int together, bool keeps_dropped)
        : keepers(N == MOST_KEPT ? together : 1), tracks(keeps_dropped) {}

    /* Takes in `chunks` times N words from each lane, which fill(chunk, words) supplies. It returns
     * how many of the first lanes have any that count. Then each aligned run of `lanes` lanes takes
     * in the leaders of all its keepers. */
    template <class Fill>
    DEVICE void take(int chunks, int lanes, Fill fill) {
        int apart = keepers;
#pragma unroll 1
        for (int chunk = 0; chunk < chunks || apart < lanes; chunk++) {
            uint32_t others[N];
            int partner = keepers - 1;
            if (chunk < chunks) {
                sort(others, fill(chunk, others));
            } else {
                copy(others, words);
                partner += apart;
                apart *= 2;
            }
            if (chunk == 0)
                copy(words, others);
            else
                merge(others, partner);
        }
    }

  private:
    const int keepers;
    const bool tracks;

    DEVICE static void copy(uint32_t (&to)[N], const uint32_t (&from)[N]) {
#pragma unroll
        for (int i = 0; i < N; i++)
            to[i] = from[i];
    }

    /* The keepers' words rise and then fall, or the reverse, in each run of 2 * `half` lanes. */
    DEVICE static void sort_bitonic_across(uint32_t (&own)[N], int half) {
#pragma unroll 1
        for (; half > 0; half >>= 1)
            exchange_across<0>(own, half, half);
        sort_bitonic(own);
    }

    DEVICE void sort(uint32_t (&own)[N], int busy) const {
        sort_network(own);
#pragma unroll 1
        for (int half = 1; half < keepers && half < busy; half *= 2) {
            exchange_across<N - 1>(own, 2 * half - 1, half);
            sort_bitonic_across(own, half >> 1);
        }
    }

    /* The larger of each leader and the other word at the opposite place are the new leaders. */
    DEVICE void merge(uint32_t (&others)[N], int partner) {
        if (partner > 0) {
#pragma unroll
            for (uint32_t &other : others)
                other = shuffle_xor(other, partner);
        }
        if (tracks) {
#pragma unroll
            for (int i = 0; i < N; i++)
                dropped = most(dropped, least(words[i], others[N - 1 - i]));
        }
#pragma unroll
        for (int i = 0; i < N; i++)
            words[i] = most(words[i], others[N - 1 - i]);
        sort_bitonic_across(words, keepers >> 1);
    }
};

#endif
