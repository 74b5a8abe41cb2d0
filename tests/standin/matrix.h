/* Models of AMD's matrix instructions, under the HIP backend's own matrix.h. __GFX11__ or __GFX12__
 * selects RDNA 3 or 4; without either it is CDNA.
 *
 * Each model says in which lane, and where among its elements, the hardware keeps A[i][k], B[k][j]
 * and D[i][j]. The formulas are those that AMD's Matrix Instruction Calculator prints for
 * v_mfma_f32_16x16x16_bf16 and v_wmma_f32_16x16x16_bf16. */
#ifndef MOE_STANDIN_MATRIX_H
#define MOE_STANDIN_MATRIX_H

#include <array>
#include <type_traits>

#include "platform.h"

namespace standin {

struct Home {
    int lane, element;
};

/* B is laid out like A, with j for i. */
struct Cdna {
    static constexpr int LANES = 64, ELEMENTS = 4;
    static constexpr Home a(int i, int k) { return {16 * (k / 4) + i, k % 4}; }
    static constexpr Home d(int i, int j) { return {16 * (i / 4) + j, i % 4}; }
};

/* Lanes i and i + 16 must hold the same; the model reads from both. */
struct Rdna3 {
    static constexpr int LANES = 32, ELEMENTS = 16;
    static constexpr Home a(int i, int k) { return {16 * (k % 2) + i, k}; }
    static constexpr Home d(int i, int j) { return {16 * i % 32 + j, i / 2}; }
};

struct Rdna4 {
    static constexpr int LANES = 32, ELEMENTS = 8;
    static constexpr Home a(int i, int k) { return {16 * (k / 4 % 2) + i, 4 * (k / 8) + k % 4}; }
    static constexpr Home d(int i, int j) { return {16 * (i / 8) + j, i % 8}; }
};

/* For each lane and element of D, 16 i + j. */
template <class Model>
constexpr auto cells_of_lanes() {
    std::array<std::array<int, 256 / Model::LANES>, Model::LANES> cells = {};
    for (int cell = 0; cell < 256; cell++) {
        const Home home = Model::d(cell / 16, cell % 16);
        cells[home.lane][home.element] = cell;
    }
    return cells;
}

/* D = A B + C, called by every lane of a wavefront with its own share. */
template <class Model, class Operand, class Sums>
Sums multiply(const Operand &a, const Operand &b, Sums c) {
    static_assert(sizeof a == 2 * Model::ELEMENTS && sizeof c == 4 * 256 / Model::LANES);
    const auto widen = [](auto element) {
        if constexpr (std::is_integral_v<decltype(element)>)
            return to_float(bf16{uint16_t(element)});
        else
            return float(element);
    };
    struct Share {
        float a[Model::ELEMENTS], b[Model::ELEMENTS];
    } mine;
    for (int element = 0; element < Model::ELEMENTS; element++) {
        mine.a[element] = widen(a[element]);
        mine.b[element] = widen(b[element]);
    }
    const Share *const shares = exchange(mine, Model::LANES);

    static constexpr auto cells = cells_of_lanes<Model>();
    for (int element = 0; element < 256 / Model::LANES; element++) {
        const int cell = cells[threadIdx.x % Model::LANES][element];
        float sum = c[element];
#pragma GCC unroll 16
        for (int k = 0; k < 16; k++) {
            const Home left = Model::a(cell / 16, k), right = Model::a(cell % 16, k);
            sum += shares[left.lane].a[left.element] * shares[right.lane].b[right.element];
        }
        c[element] = sum;
    }
    return c;
}

} // namespace standin

#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...)                                        \
    standin::multiply<standin::Cdna>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k __builtin_amdgcn_mfma_f32_16x16x16f16
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 standin::multiply<standin::Rdna3>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 standin::multiply<standin::Rdna3>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 standin::multiply<standin::Rdna4>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 standin::multiply<standin::Rdna4>

#include "../../backends/hip/matrix.h"

#endif
