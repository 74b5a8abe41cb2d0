/* The math warps. Each has 16 columns of A in every band, by all N of B. */
#ifndef MOE_SM90_STREAM_MATH_CUH
#define MOE_SM90_STREAM_MATH_CUH

#include "results.cuh"

namespace stream {

/* How a lane reads its share of 16 columns of a slice. Columns past the tile's width may hold
 * anything: they reach no sum that goes to dw. */
struct AlignedRows {
    uint32_t start;

    DEVICE static int first_number() { return a_row_number(lane_id() % 8 + lane_id() / 16 * 8); }
    DEVICE static int first_column() { return lane_id() / 8 % 2 * CHUNK; }

    DEVICE static AlignedRows at(const uint32_t *starts, uint32_t along) {
        return {*starts + along};
    }

    DEVICE void read(uint32_t (&words)[4], uint32_t along) const {
        load_matrices<true>(words, start + along);
    }
};

/* Single elements can be read at any alignment, and need no transposing. */
struct AnyRows {
    uint32_t starts[4];

    DEVICE static int first_number() { return a_row_number(lane_id() % 4 * 2); }
    DEVICE static int first_column() { return lane_id() / 4; }

    DEVICE static AnyRows at(const uint32_t *starts, uint32_t along) {
        const uint4 all = *reinterpret_cast<const uint4 *>(starts);
        return {{all.x + along, all.y + along, all.z + along, all.w + along}};
    }

    DEVICE void read(uint32_t (&words)[4], uint32_t along) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t *const pair = starts + i / 2 * 2, at = along + i % 2 * VECTOR_BYTES;
            words[i] = __byte_perm(load_shared_element(pair[0] + at),
                                   load_shared_element(pair[1] + at), 0x5410);
        }
    }
};

template <class T, int N>
class Math {
    static constexpr int MOST_BANDS = ceil_div(most_columns(N), BAND_COLUMNS),
                         PATCHES = ceil_div(N, PATCH_N);

    const Gradient &call;
    Shared &shared;
    const int warp;
    const Range a, b;

    /* Behind a shuffle, none of these is worked out again for every step. */
    const int bands = shuffle(bands_from(warp / 4 * 4), lane_id());
    const uint32_t first_number =
        shuffle(call.a.aligned ? AlignedRows::first_number() : AnyRows::first_number(), lane_id());
    const uint32_t first_byte =
        shuffle((warp * WARP_COLUMNS +
                 (call.a.aligned ? AlignedRows::first_column() : AnyRows::first_column())) *
                    ELEMENT_BYTES,
                lane_id());
    const uint32_t first_boxes = shuffle(descriptor_of(shared.stages, SLICE_BOX_BYTES), 0);
    StageNotes *const all_notes = shared.notes + shuffle(opaque(0), 0);

    uint32_t clock = 0;
    float sums[MOST_BANDS][N / 2];

    /* How many bands have any columns from this warp's on. */
    DEVICE int bands_from(int first_warp) const {
        return ceil_div(a.count - first_warp * WARP_COLUMNS + BAND_COLUMNS, BAND_COLUMNS) - 1;
    }

    /* One batch is read while the one before is multiplied. */
    template <int FIRST, int END, class Rows>
    DEVICE void multiply(const Rows &rows, uint32_t boxes) {
        uint32_t words[END - FIRST][4];
#pragma unroll
        for (int band = FIRST; band < END; band++)
            rows.read(words[band - FIRST], band * BAND_COLUMNS * ELEMENT_BYTES);
#pragma unroll
        for (int i = 0; i < 4 * (END - FIRST); i++)
            words[i / 4][i % 4] = opaque(int(words[i / 4][i % 4]));
        wgmma_wait<0>();
        wgmma_begin();
#pragma unroll
        for (int band = FIRST; band < END; band++)
            wgmma<T, N, MN_MAJOR>(sums[band], words[band - FIRST], slice_of<MN_MAJOR>(boxes, 0),
                                  true);
        wgmma_commit();
    }

    template <class Rows, int BANDS = MOST_BANDS>
    DEVICE void take_groups(int groups, const uint32_t *starts, uint32_t boxes) {
        if constexpr (BANDS > 0) {
            if (bands < BANDS)
                return take_groups<Rows, BANDS - 1>(groups, starts, boxes);
            constexpr int BATCH = BANDS > 3 ? ceil_div(BANDS, 2) : BANDS;
#pragma unroll 1
            for (; groups > 0; groups--, starts += GROUP_ROWS) {
                const Rows slices[] = {Rows::at(starts, first_byte),
                                       Rows::at(starts + SLICE_DEPTH, first_byte)};
#pragma unroll
                for (const Rows &rows : slices) {
                    multiply<0, BATCH>(rows, boxes);
                    if constexpr (BATCH < BANDS)
                        multiply<BATCH, BANDS>(rows, boxes);
                    boxes += call.stage.b_slice_bytes >> 4;
                }
                wgmma_wait<0>(); /* or ptxas serialises them all */
            }
        }
    }

    /* Takes the block's steps of the next expert, and returns the last one's note. */
    DEVICE StepNote take_expert() {
        StepNote step;
#pragma unroll 1
        do {
            const uint32_t stage = clock % STAGES;
            StageNotes &notes = all_notes[stage];
            notes.ready.wait(clock++ / STAGES);
            step = notes.step;
            step.kind = StepKind(shuffle(int(step.kind), 0));
            const int groups = shuffle(step.groups, 0);
            const uint32_t boxes = first_boxes + stage * (STAGE_BYTES >> 4);
            call.a.aligned ? take_groups<AlignedRows>(groups, notes.a_rows + first_number, boxes)
                           : take_groups<AnyRows>(groups, notes.a_rows + first_number, boxes);
            notes.consumed.arrive();
        } while (step.kind == INNER);
        return step;
    }

    /* Registers cannot be indexed, so this finds a patch's sums by halving. */
    template <int FIRST = 0, int END = MOST_BANDS *PATCHES>
    DEVICE void fill(const Patch &patch, int number) const {
        constexpr int MIDDLE = (FIRST + END) / 2, COLUMN = FIRST % PATCHES * PATCH_N;
        if constexpr (MIDDLE == FIRST)
            patch.fill<least(N - COLUMN, PATCH_N)>(&sums[FIRST / PATCHES][COLUMN / 2]);
        else
            number < MIDDLE ? fill<FIRST, MIDDLE>(patch, number) : fill<MIDDLE, END>(patch, number);
    }

    DEVICE void deliver(int target) const {
        const Patch patch(call, shared.patches[warp], target);
#pragma unroll 1
        for (int band = 0; band < bands_from(warp); band++) {
            const Range own = after(a, band * BAND_COLUMNS + warp * WARP_COLUMNS);
#pragma unroll 1
            for (int number = 0; number * PATCH_N < b.count; number++) {
                sync_warp();
                fill(patch, shuffle(band * PATCHES + number, lane_id()));
                sync_warp();
                patch.write<T>(own, after(b, number * PATCH_N));
            }
        }
    }

  public:
    DEVICE Math(const Gradient &call, Shared &shared, int warp, Range a, Range b)
        : call(call), shared(shared), warp(warp), a(a), b(b) {}

    DEVICE void run() {
        for (;;) {
#pragma unroll
            for (int i = 0; i < MOST_BANDS * N / 2; i++)
                sums[i / (N / 2)][i % (N / 2)] = 0;
            const StepNote last = take_expert();
            if (last.kind == NO_STEP)
                return;
#pragma unroll
            for (auto &band : sums)
                pin_sums(band);
            if (shuffle(last.groups, 0) > 0 || !call.accumulate)
                deliver(shuffle(last.target, 0));
        }
    }
};

} // namespace stream

#endif
