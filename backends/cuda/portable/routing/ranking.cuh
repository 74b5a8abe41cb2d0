/* How the sieve's teams list their candidates and rank them. */
#ifndef MOE_PORTABLE_ROUTING_RANKING_CUH
#define MOE_PORTABLE_ROUTING_RANKING_CUH

#include "buckets.cuh"
#include "sieve_layout.cuh"

/* For a team within a warp. Every function is for the whole warp. */
struct WarpRanking {
    static constexpr bool WIDE = false;
    /* For a lane's candidates. A gap after each token's, or each two if a token has one lane,
     * spreads them over the banks. */
    static constexpr int ROOM = 8, GAP = 2;
    static constexpr size_t BUCKET_BYTES = Buckets::bytes(ROOM * WARP, WARP); /* of a warp */

    struct Memory {
        __align__(16) Entry candidates[ROOM * WARP + GAP * WARP / 2];
        Entry best[SIEVE_SLOTS * WARP];
    };

    const int top_k, lanes, lane;
    Entry *const candidates, *const best;
    const bool by_buckets; /* which lie in the dynamic shared memory */

    DEVICE WarpRanking(Memory &memory, Team team, int slots, bool with_buckets = false)
        : top_k(slots), lanes(team.lanes()), lane(lane_id() & (lanes - 1)),
          candidates(memory.candidates + first_lane() * ROOM +
                     (lane_id() >> most(team.lane_shift, 1)) * GAP),
          best(memory.best + first_lane() * SIEVE_SLOTS), by_buckets(with_buckets) {}

    DEVICE int first_lane() const { return lane_id() - lane; }
    DEVICE static void sync() { sync_warp(); }
    DEVICE float sum(float own) const { return warp_sum(own, lanes); }
    DEVICE uint32_t before(uint32_t own) const { return warp_scan(own, lanes) - own; }
    DEVICE Denominator total(Denominator own) const { return own.across(lanes); }

    template <class T>
    DEVICE T largest(T own) const {
#pragma unroll 1
        for (int step = 1; step < lanes; step *= 2)
            own = most(own, shuffle_xor(own, step));
        return own;
    }

    /* Makes room for each lane's `own` more candidates, up to `end`, after the `count` that there
     * are. Fails, and leaves the count, if any team lacks room or is not `willing`. */
    DEVICE bool reserve(int own, bool willing, int &count, int &end) const {
        end = count + warp_scan(own, lanes);
        if (warp_ballot(!willing || end > ROOM * lanes))
            return false;
        count = shuffle(end, first_lane() + lanes - 1);
        return true;
    }

    /* Puts the best K of `count` candidates into `best`, in order. */
    DEVICE void rank(int count) const {
        if (by_buckets) {
            auto *sorted = reinterpret_cast<Entry *>(dynamic_shared() + warp_id() * BUCKET_BYTES);
            auto *ends = reinterpret_cast<uint32_t *>(sorted + ROOM * WARP);
            return Buckets{sorted + first_lane() * ROOM, ends + first_lane() * Buckets::FOR_A_LANE}
                .rank(*this, count);
        }
        sync();
#pragma unroll 1
        for (int at = lane; at < count; at += lanes) {
            const Entry mine = candidates[at];
            const int above =
                count_above<1>(mine, candidates, EntryBatch::LENGTH, candidates + count);
            if (above < top_k)
                best[above] = mine;
        }
        sync();
    }
};

/* The same for a wide team, whose blocks each rank their own candidates before they join. Every
 * function is for the whole team. */
struct BlockRanking {
    static constexpr bool WIDE = true;

    const Team team;
    const int top_k, room, lanes = team.lanes(), lane = int(threadIdx.x);
    const bool by_buckets;
    Entry *const candidates = reinterpret_cast<Entry *>(
        dynamic_shared() + (by_buckets ? Buckets::bytes(room, lanes) : 0));
    Entry *const best = candidates + room;
    Entry *const of_blocks = best + top_k; /* in the first block: [K][blocks], their best */
    GroupKey *const groups = reinterpret_cast<GroupKey *>(of_blocks + (top_k << team.block_shift));

    static size_t bytes(const SieveLayout &layout, const moe_routing &routing) {
        return (layout.by_buckets ? Buckets::bytes(layout.room, layout.team.lanes()) : 0) +
               (layout.room + routing.top_k * (1 + layout.team.blocks())) * sizeof(Entry) +
               routing.groups * sizeof(GroupKey);
    }

    /* The blocks meet here. It touches no global memory. */
    DEVICE BlockRanking(const SieveLayout &layout, const moe_routing &routing)
        : team(layout.team), top_k(routing.top_k), room(layout.room),
          by_buckets(layout.by_buckets) {
        if (lane < routing.groups)
            groups[lane] = {};
        team.sync();
    }

    DEVICE static void sync() { __syncthreads(); }
    DEVICE static float sum(float own) { return block_scan(own).total; }
    DEVICE static uint32_t before(uint32_t own) { return block_scan(own).before; }
    DEVICE Denominator total(Denominator own) const { return team.total(own); }

    template <class T>
    DEVICE T largest(T own) const {
        __shared__ T of_warps[SIEVE_MOST_LANES / WARP];
#pragma unroll 1
        for (int step = 1; step < WARP; step *= 2)
            own = most(own, shuffle_xor(own, step));
        sync();
        if (lane_id() == 0)
            of_warps[warp_id()] = own;
        sync();
#pragma unroll 1
        for (int warp = 0; warp < lanes / WARP; warp++)
            own = most(own, of_warps[warp]);
        return own;
    }

    DEVICE bool reserve(int own, bool willing, int &count, int &end) const {
        const Scan<int> scan = block_scan(own);
        if (!willing || count + scan.total > room)
            return false;
        end = count + scan.before + own;
        count += scan.total;
        return true;
    }

    /* Lanes that would be idle share a candidate. */
    DEVICE void rank(int count) const {
        if (by_buckets) {
            auto *sorted = reinterpret_cast<Entry *>(dynamic_shared());
            return Buckets{sorted, reinterpret_cast<uint32_t *>(sorted + room)}.rank(*this, count);
        }
        constexpr int MOST_SHIFT = 3;
        const int shift = least(most(team.lane_shift - (32 - __clz(count - 1)), 0), MOST_SHIFT);
        const int first = (lane & ((1 << shift) - 1)) * EntryBatch::LENGTH;
        sync();
#pragma unroll 1
        for (int at = lane >> shift; at - (lane_id() >> shift) < count; at += lanes >> shift) {
            const Entry mine = candidates[least(at, count - 1)];
            const int some = first < count
                                 ? count_above<2>(mine, candidates + first,
                                                  EntryBatch::LENGTH << shift, candidates + count)
                                 : 0;
            const int above = warp_sum(some, 1 << shift);
            if (at < count && first == 0 && above < top_k)
                best[above] = mine;
        }
        sync();
    }

    /* Whether a group is among the best, from the part of it that each of its 1 << `shift` lanes in
     * a block has. Every block gets the two largest keys of every group. */
    DEVICE bool is_kept(GroupKey own, int shift, const moe_routing &routing) const {
        const int sharers = least(1 << shift, WARP),
                  group = least(lane >> shift, routing.groups - 1);
        own.across(sharers);
#pragma unroll 1
        for (int block = lane & (sharers - 1); block < team.blocks() && own.first != NO_KEY;
             block += sharers) {
            GroupKey *all = team.in_block(groups + group, block);
            const uint32_t displaced = atomicMax(&all->first, own.first);
            atomicMax(&all->second, most(least(displaced, own.first), own.second));
        }
        team.sync();
        const Candidate mine = {groups[group].worth(routing), group};
        int better = 0;
#pragma unroll 2
        for (int other = 0; other < routing.groups; other++)
            better += Candidate{groups[other].worth(routing), other}.ranks_above(mine);
        return better < routing.keep_groups;
    }

    DEVICE void send_best() const {
#pragma unroll 1
        for (int k = lane; k < top_k; k += lanes)
            team.in_block(of_blocks, 0)[(k << team.block_shift) + team.block()] = best[k];
    }

    /* For the first block, once it has what all have sent: puts the best of all into `best`. An
     * entry looks for its place in every block's list at once. */
    DEVICE void merge_blocks() const {
        const int shift = team.block_shift, blocks = team.blocks();
        const auto entry = [&](int block, int k) {
            return of_blocks[(k << shift) + (block & (blocks - 1))];
        };
        uint64_t bar = UINT64_MAX; /* which an equal share of K from each block reach */
#pragma unroll
        for (int block = 0; block < GPU_MAX_CLUSTER; block++)
            bar = least(bar, entry(block, (top_k - 1) >> shift).bits);
#pragma unroll 1
        for (int at = lane; at < top_k * blocks && of_blocks[at].bits >= bar; at += lanes) {
            const Entry mine = of_blocks[at];
            int above[GPU_MAX_CLUSTER] = {}, place = 0;
#pragma unroll 1
            for (int step = 1 << (31 - __clz(top_k)); step > 0; step >>= 1)
#pragma unroll
                for (int block = 0; block < GPU_MAX_CLUSTER; block++) {
                    const int next = least(above[block] + step, top_k);
                    above[block] =
                        mine.count_if_below(entry(block, next - 1)) ? next : above[block];
                }
#pragma unroll
            for (int block = 0; block < GPU_MAX_CLUSTER; block++)
                place += block < blocks ? above[block] : 0;
            if (place < top_k)
                best[place] = mine;
        }
        sync();
    }
};

#endif
