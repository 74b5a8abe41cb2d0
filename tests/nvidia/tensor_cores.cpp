/* mma.sync and wgmma on 16-bit floats. Sums are in f32, in the order of k. */
#include "groups.h"
#include "models.h"

namespace nvidia {
namespace {

using standin::warp_lanes;

constexpr int WARP_ROWS = 16, DEPTH = 16, CHUNK = 8, MOST_N = 256;

/* Where a lane's `i`th sum lies, in each instruction. */
int row_of(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
int column_of(int lane, int i) { return lane % 4 * 2 + i % 2 + i / 4 * 8; }

/* Some positions along m or n of an operand in shared memory, as they were when it was named. */
class Panel {
  public:
    Panel(Operand operand, int first, int count) : k_major(operand.k_major) {
        const auto field = [&](int bit) {
            return uint32_t(operand.descriptor >> bit & 0x3fff) << 4;
        };
        const uint32_t own_block = standin::shared_address(standin::shared_memory()) & ~0x3ffff;
        const uint32_t start = own_block | field(0), leading = field(16), stride = field(32);
        const uint32_t row_bytes = 256 >> (operand.descriptor >> 62), row_length = row_bytes / 2;
        standin::require(row_bytes <= 128, "an operand of wgmma is swizzled");
        chunks.reserve(count * DEPTH / CHUNK);
        for (int at = 0; at < count; at += k_major ? 1 : CHUNK) {
            for (int k = 0; k < DEPTH; k += k_major ? CHUNK : 1) {
                const int mn = first + at, row = k_major ? mn : k;
                const uint32_t along =
                    k_major ? 2 * k : mn / row_length * leading + mn % row_length * 2;
                const uint32_t address = start + row / 8 * stride + row % 8 * row_bytes + along;
                const Elements &place = in_shared<Elements>(swizzled(address, row_bytes));
                chunks.push_back({place, &place, at, k});
            }
        }
    }

    /* A warp's rows of a, from the registers of all its lanes. */
    explicit Panel(const Elements *lanes) : k_major(true), chunks(WARP_ROWS * DEPTH / CHUNK) {
        for (int lane = 0; lane < warp_lanes; lane++) {
            for (int i = 0; i < CHUNK; i++) {
                const int row = row_of(lane, i), k = column_of(lane, i);
                Chunk &chunk = chunks[2 * row + k / CHUNK];
                chunk.then[k % CHUNK] = lanes[lane][i];
                chunk.at = row, chunk.k = k / CHUNK * CHUNK;
            }
        }
    }

    /* Into [k][position]. */
    void widen(const float *floats, float (*values)[MOST_N]) const {
        for (const Chunk &chunk : chunks) {
            float *to = &values[chunk.k][chunk.at];
            for (int i = 0; i < CHUNK; i++, to += k_major ? MOST_N : 1)
                *to = !chunk.now || chunk.then[i] == (*chunk.now)[i] ? floats[chunk.then[i]] : NAN;
        }
    }

  private:
    struct Chunk {
        Elements then;
        const Elements *now; /* null for registers */
        int at, k;
    };

    bool k_major;
    std::vector<Chunk> chunks;
};

/* A warp's quarter of the instruction. */
struct Wgmma {
    const float *floats;
    int n;
    Panel a, b;
    bool adds;
    std::array<float *, warp_lanes> sums;

    void finish() const {
        static float left[DEPTH][MOST_N], right[DEPTH][MOST_N], product[WARP_ROWS][MOST_N];
        a.widen(floats, left);
        b.widen(floats, right);
        for (int row = 0; row < WARP_ROWS; row++) {
            for (int column = 0; column < n; column++) {
                float sum = 0;
#pragma GCC unroll 16
                for (int k = 0; k < DEPTH; k++)
                    sum += left[k][row] * right[k][column];
                product[row][column] = sum;
            }
        }
        for (int lane = 0; lane < warp_lanes; lane++)
            for (int i = 0; i < n / 2; i++)
                sums[lane][i] =
                    (adds ? sums[lane][i] : 0) + product[row_of(lane, i)][column_of(lane, i)];
    }
};

/* The first lane does a warp's work. */
bool leads() { return threadIdx.x % warp_lanes == 0; }

Groups<Wgmma> &own_wgmmas() {
    using Warps = std::array<Groups<Wgmma>, standin::max_threads / warp_lanes>;
    return of_block<Warps>()[threadIdx.x / warp_lanes];
}

template <class MakeA>
void start_with(MakeA make_a, const float *floats, int n, float *d, Operand b, bool adds) {
    std::optional<Wgmma> wgmma;
    if (leads())
        wgmma = {floats, n, make_a(), Panel(b, 0, n), adds, {}};
    float *const *sums = standin::exchange(d);
    if (!leads())
        return;
    std::copy_n(sums, warp_lanes, wgmma->sums.begin());
    own_wgmmas().start(std::move(*wgmma));
}

} // namespace

/* Lane 4r + c has elements 2c, 2c + 1, 2c + 8 and 2c + 9 along k: of a's rows r and r + 8, and of
 * b's column r. */
void multiply_16_by_8(const float *floats, float *d, const uint32_t *a, const uint32_t *b) {
    const auto element = [&](uint32_t word, int i) { return floats[word >> i % 2 * 16 & 0xffff]; };
    struct Share {
        float a[2][4], b[4];
    } mine;
    for (int i = 0; i < 4; i++) {
        mine.a[0][i] = element(a[i / 2 * 2], i);
        mine.a[1][i] = element(a[i / 2 * 2 + 1], i);
        mine.b[i] = element(b[i / 2], i);
    }
    const Share *shares = standin::exchange(mine);
    const int lane = int(threadIdx.x % warp_lanes);
    for (int i = 0; i < 4; i++) {
        const Share *left = shares + lane / 4 * 4, *right = shares + column_of(lane, i) * 4;
        float sum = 0;
        for (int k = 0; k < DEPTH; k++)
            sum += left[k / 4].a[i / 2][k % 4] * right[k / 4].b[k % 4];
        d[i] += sum;
    }
}

void start_wgmma(const float *floats, int n, float *d, Operand a, Operand b, bool adds) {
    const int first_row = int(threadIdx.x / warp_lanes % 4) * WARP_ROWS;
    start_with([&] { return Panel(a, first_row, WARP_ROWS); }, floats, n, d, b, adds);
}

void start_wgmma(const float *floats, int n, float *d, const uint32_t *a, Operand b, bool adds) {
    Elements own;
    memcpy(&own, a, sizeof own);
    const Elements *lanes = standin::exchange(own);
    start_with([&] { return Panel(lanes); }, floats, n, d, b, adds);
}

void commit_wgmmas() {
    if (leads())
        own_wgmmas().commit();
}

void await_wgmmas(size_t pending_groups) {
    standin::pause();
    sync_warp();
    if (leads())
        own_wgmmas().await(pending_groups);
    sync_warp();
}

} // namespace nvidia
