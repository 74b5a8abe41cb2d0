/* TMA on tensors of four axes: cuTensorMapEncodeTiled with its documented limits, and the boxes. */
#include <algorithm>

#include <cudaTypedefs.h>

#include "groups.h"
#include "models.h"

namespace nvidia {
namespace {

constexpr int AXES = 4, CHUNK_BYTES = 16;

/* What this model keeps in a CUtensorMap. */
struct Map {
    char *data;
    uint64_t lengths[AXES], strides[AXES]; /* the first stride is an element's size */
    uint32_t box[AXES];
    uint32_t row_bytes;
    bool floats;

    static const Map &of(const CUtensorMap &map) { return reinterpret_cast<const Map &>(map); }

    uint32_t box_bytes() const { return row_bytes * box[1] * box[2] * box[3]; }

    /* Calls visit(shared address, global address, bytes) on each chunk of a box. The bytes are
     * those within the tensor. */
    template <class Visit>
    void for_each_chunk(uint32_t first, int4 at, Visit visit) const {
        standin::require(first % 128 == 0, "a box is aligned in shared memory");
        standin::require(at.x * strides[0] % CHUNK_BYTES == 0, "a box starts on a whole chunk");
        for (uint32_t byte = 0; byte < box_bytes(); byte += CHUNK_BYTES) {
            const uint32_t row = byte / row_bytes;
            const int64_t place[AXES] = {
                at.x + int64_t(byte % row_bytes / strides[0]), at.y + int64_t(row % box[1]),
                at.z + int64_t(row / box[1] % box[2]), at.w + int64_t(row / box[1] / box[2])};
            uint64_t address = uint64_t(data), bytes = (lengths[0] - place[0]) * strides[0];
            for (int axis = 0; axis < AXES; axis++) {
                address += place[axis] * strides[axis];
                bytes = uint64_t(place[axis]) < lengths[axis] ? bytes : 0;
            }
            visit(swizzled(first + byte, row_bytes), reinterpret_cast<char *>(address),
                  std::min<uint64_t>(bytes, CHUNK_BYTES));
        }
    }
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

CUresult encode(CUtensorMap *encoded, CUtensorMapDataType type, cuuint32_t rank, void *data,
                const cuuint64_t *lengths, const cuuint64_t *strides, const cuuint32_t *box,
                const cuuint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
    Map map = {};
    map.data = static_cast<char *>(data);
    map.floats = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    map.row_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? 128 : 64;
    map.strides[0] = map.floats ? 4 : 2;
    bool valid = rank == AXES && data && uintptr_t(data) % CHUNK_BYTES == 0 &&
                 uintptr_t(encoded) % 64 == 0 && box[0] * map.strides[0] == map.row_bytes;
    for (int axis = 0; valid && axis < AXES; axis++) {
        map.lengths[axis] = lengths[axis];
        map.box[axis] = box[axis];
        valid = lengths[axis] - 1 < uint64_t(1) << 32 && box[axis] - 1 < 256;
        if (axis > 0) {
            map.strides[axis] = strides[axis - 1];
            valid &= map.strides[axis] % CHUNK_BYTES == 0 && map.strides[axis] < uint64_t(1) << 40;
        }
    }
    memcpy(encoded, &map, sizeof map);
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

struct Store {
    Map map;
    int4 at;
    uint32_t from;
    bool adds;

    void finish() const {
        map.for_each_chunk(from, at, [&](uint32_t shared, char *global, size_t bytes) {
            const auto *sums = &in_shared<float4>(shared).x;
            if (!adds && bytes > 0)
                memcpy(global, sums, bytes);
            for (size_t i = 0; adds && i < bytes / sizeof(float); i++)
                reinterpret_cast<float *>(global)[i] += sums[i];
        });
    }
};

Groups<Store> &own_stores() {
    return of_block<std::array<Groups<Store>, standin::max_threads>>()[threadIdx.x];
}

} // namespace

void start_load(uint32_t to, const CUtensorMap &map, int4 at, Mbarrier &landed) {
    std::vector<std::pair<uint4 *, uint4>> chunks;
    Map::of(map).for_each_chunk(to, at, [&](uint32_t shared, const char *global, size_t bytes) {
        auto &[place, words] = chunks.emplace_back(&in_shared<uint4>(shared), uint4{});
        if (bytes > 0)
            memcpy(&words, global, bytes);
        memset(place, 0xff, CHUNK_BYTES);
    });
    standin::in_background([chunks = std::move(chunks), &landed] {
        for (const auto &[place, words] : chunks)
            *place = words;
        landed.count(0, -int(chunks.size()) * CHUNK_BYTES);
    });
}

void start_store(const CUtensorMap &map, int4 at, uint32_t from, bool adds) {
    standin::require(!adds || Map::of(map).floats, "the copy engine adds floats");
    standin::require(std::min({at.x, at.y, at.z, at.w}) >= 0, "a stored box starts in its tensor");
    own_stores().start({Map::of(map), at, from, adds});
}

void await_box_reads() { own_stores().finish(own_stores().started()); }

} // namespace nvidia

void cudaGetDriverEntryPointByVersion(const char *, void **function, int, int) {
    const PFN_cuTensorMapEncodeTiled_v12000 encode = nvidia::encode;
    *function = reinterpret_cast<void *>(encode);
}
