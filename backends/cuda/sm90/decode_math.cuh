/* The decode kernel's math warpgroup. A tile's columns are wgmma's M, and its rows are N, which is
 * as small as they allow. The sums are turned around in shared memory, so that rows are stored
 * whole. */
#ifndef MOE_SM90_DECODE_MATH_CUH
#define MOE_SM90_DECODE_MATH_CUH

#include "decode_call.cuh"
#include "portable/activation.cuh"

template <class T>
class Multiplier {
  public:
    DEVICE Multiplier(const Decode &call, DecodeShared &shared, unsigned char *ring)
        : call(call), shared(shared), ring(ring), descriptor(shuffle(descriptor_of(ring), 0)) {}

    DEVICE void run() {
        uint32_t down_rows = 0;
        RingCursor jobs;
        for (Job job; (job = shared.next_job(call, jobs)).rows;) {
            if (call.projections[job.direction].transposed)
                multiply<MN_MAJOR>(job);
            else
                multiply<K_MAJOR>(job);
            if (job.direction == UP) {
                store<UP>(job);
                release(&call.counters->up_rows[job.group], job.rows);
            } else {
                store<DOWN>(job);
                down_rows += job.rows;
            }
        }
        release(&call.counters->down_rows, down_rows);
    }

  private:
    static constexpr int ROW_THREADS = BOX / THREAD_COLUMNS;

    const Decode &call;
    DecodeShared &shared;
    unsigned char *ring;
    uint32_t descriptor;
    RingCursor next;
    int last = 0; /* a job's last stage, which has its results in place of its inputs */

    DEVICE static void sync() { sync_threads<WARPGROUP>(MATH_BARRIER); }

    DEVICE static void release(uint32_t *counter, uint32_t rows) {
        sync();
        if (threadIdx.x == 0)
            release_count(counter, rows);
    }

    DEVICE unsigned char *results() const { return ring + last * call.stage_bytes; }

    /* Whether a tile has its even columns first, and its odd ones after them. */
    DEVICE static bool split(const Projection &projection) {
        return projection.transposed && projection.concatenated;
    }

    /* Of a place along M. */
    DEVICE uint16_t bias_of(const Job &job, int place) const {
        const Projection &projection = call.projections[job.direction];
        const uint32_t column =
            least(job.column + (split(projection) ? place * 2 % BOX + place * 2 / BOX : place),
                  projection.columns - 1);
        return projection.bias[job.expert][projection.concatenated
                                               ? (column / 2 + column % 2 * projection.columns / 2)
                                               : column];
    }

    /* A transposed weight lies in two boxes of half its columns, with the 64-byte swizzle. */
    template <Major MAJOR>
    DEVICE static uint64_t weight_slice(uint32_t weights, int box, int slice) {
        if constexpr (MAJOR == K_MAJOR)
            return slice_of<K_MAJOR>(weights + box * (BOX_BYTES >> 4), slice);
        static_assert(STAGE_BOXES == 2, "each half is as large as a box");
        constexpr uint64_t SWIZZLE_64 = 2, ROW_BYTES = BOX_ROW_BYTES / 2;
        return SWIZZLE_64 << 62 | 8 * ROW_BYTES >> 4 << 32 |
               (weights + (box * BOX + slice * 16) * uint32_t(ROW_BYTES >> 4));
    }

    template <Major MAJOR, int N>
    DEVICE void multiply_stage(float *sums, bool add) const {
        const uint32_t inputs = descriptor + next.place * (call.stage_bytes >> 4);
        const uint32_t input_box = call.input_box_bytes() >> 4,
                       weights = inputs + STAGE_BOXES * input_box;
        shared.fenced[next.place].wait(next.phase);
        shared.landed[next.place].wait(next.phase);
        wgmma_begin();
#pragma unroll
        for (int box = 0; box < STAGE_BOXES; box++)
#pragma unroll
            for (int slice = 0; slice < BOX / 16; slice++)
                wgmma<T, N, MAJOR, K_MAJOR>(sums, weight_slice<MAJOR>(weights, box, slice),
                                            slice_of<K_MAJOR>(inputs + box * input_box, slice),
                                            add || box + slice > 0);
        wgmma_commit();
    }

    /* Leaves the results in a box, with a row for each of the job's. They are rounded, as the
     * separate products round theirs. */
    template <Major MAJOR, int N = 8>
    DEVICE void multiply(const Job &job) {
        if constexpr (N < BOX)
            if (job.rows > N)
                return multiply<MAJOR, 2 * N>(job);
        const Projection &projection = call.projections[job.direction];
        T bias[2] = {};
        if (projection.bias.data)
            for (int half = 0; half < 2; half++)
                bias[half] = {bias_of(job, warp_id() * 16 + half * 8 + lane_id() / 4)};

        float sums[N / 2];
        const int stages = projection.stages;
        int step = 0;
#pragma unroll 1
        do {
            multiply_stage<MAJOR, N>(sums, step > 0);
            wgmma_wait<1>();
            shared.used[last].arrive(lane_id() == 0 && step > 0);
            last = next.place;
            next.advance(call);
        } while (++step < stages);
        wgmma_wait<0>();
        pin_sums(sums);

        const auto pair = [&](int i) {
            const float added = to_float(bias[i % 2]);
            return pack_pair<T>(sums[2 * i % (N / 2)] + added, sums[2 * i % (N / 2) + 1] + added);
        };
        const uint32_t to =
            shared_address(results()) +
            box_offset(lane_id() / 16 * 8 + lane_id() % 8, warp_id() * 2 + lane_id() / 8 % 2);
        sync();
#pragma unroll
        for (int row = 0; row < N; row += 16)
            store_matrices<true>(to + row * BOX_ROW_BYTES, {pair(row / 4), pair(row / 4 + 1),
                                                            pair(row / 4 + 2), pair(row / 4 + 3)});
        sync();
    }

    /* This thread's columns of a row, in two pairs. */
    DEVICE uint2 read_results(int row, bool split) const {
        const auto at = [&](uint32_t place) {
            return results() + box_offset(row, int(place / CHUNK)) + place % CHUNK * sizeof(T);
        };
        const uint32_t place = threadIdx.x % ROW_THREADS * THREAD_COLUMNS;
        if (!split)
            return *reinterpret_cast<const uint2 *>(at(place));
        const uint32_t even = *reinterpret_cast<const uint32_t *>(at(place / 2));
        const uint32_t odd = *reinterpret_cast<const uint32_t *>(at((BOX + place) / 2));
        return {__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632)};
    }

    template <Direction DIRECTION>
    DEVICE void store(const Job &job) const {
        const Projection &projection = call.projections[DIRECTION];
        const int within = int(threadIdx.x % ROW_THREADS) * THREAD_COLUMNS,
                  column = job.column + within;
        const int rows =
            within < projection.tile_columns && column < projection.columns ? job.rows : 0;
#pragma unroll 1
        for (int row = int(threadIdx.x / ROW_THREADS); row < rows; row += WARPGROUP / ROW_THREADS) {
            const uint2 pairs = read_results(row, DIRECTION == UP && split(projection));
            uint16_t *to = projection.output[shared.slot_of_row[job.first_row + row]];
            if constexpr (DIRECTION == UP)
                activate(unpack_pair<T>(pairs.x), unpack_pair<T>(pairs.y), to, column);
            else
                *reinterpret_cast<uint2 *>(to + column) = pairs;
        }
        sync_warp();
        shared.used[last].arrive(lane_id() == 0);
    }

    DEVICE void activate(float2 first, float2 second, uint16_t *a, uint32_t column) const {
        with_activation<true>(call.activation, [&](const auto &f) {
            if (call.activation.gate_layout == MOE_GATE_NONE)
                *reinterpret_cast<uint2 *>(a + column) = {
                    pack_pair<T>(f.value(first.x, 1), f.value(first.y, 1)),
                    pack_pair<T>(f.value(second.x, 1), f.value(second.y, 1))};
            else
                *reinterpret_cast<uint32_t *>(a + column / 2) =
                    pack_pair<T>(f.value(first.x, first.y), f.value(second.x, second.y));
        });
    }
};

#endif
