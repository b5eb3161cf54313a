// The inner loop of linear layers and of attention's scores. Each sum takes its inputs in one fixed
// order, in a lane of its own, so it cannot depend on the tile's other rows: this is row invariance.
#pragma once

#include "flushing.h"

namespace draftmesh {
namespace {

constexpr int PANEL_WIDTH = PANEL_VECS * LANES;
// The most rows of a linear layer's tile, for weights of type W. Its inputs lie as
// [inputs / RUN][rows][RUN]: near each other, but in lines of their own.
template <class W> constexpr int TALLEST = TILE_ROWS;

// Input 2i + half for the 16 outputs from n on, where `pair` points at a panel's input 2i.
INLINE Vec inputs_of(const float *pair, int half, int n, int64_t width) {
    return load(pair + half * width + n);
}

INLINE Vec inputs_of(const f16 *pair, int half, int n, int64_t width) {
    return load(pair + half * width + n);
}

INLINE Vec inputs_of(const bf16 *pair, int half, int n, int64_t) {
    return each([&](int i) {
        const Words both = read<Words>(pair + 2 * (n + i * WIDTH));
        return (Floats)(half ? upper_halves(both) : both << 16);
    });
}

INLINE Vec inputs_of(const fp8 *pair, int half, int n, int64_t) {
    return each([&](int i) { return widen_fp8(read_halves(pair + 2 * (n + i * WIDTH)) >> 8 * half); });
}

// Adds two inputs to every sum. Row r's are at x + r * STRIDE.
template <int STRIDE = 2, int ROWS, int VECS, class W>
INLINE void add_pair(Vec (&sums)[ROWS][VECS], const W *pair, int64_t width, const float *x) {
    UNROLLED for (int half = 0; half < 2; half++) {
        Vec w[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) w[v] = inputs_of(pair, half, v * LANES, width);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Vec input = splat(x[STRIDE * r + half]);
            UNROLLED for (int v = 0; v < VECS; v++) sums[r][v] = fma(input, w[v], sums[r][v]);
        }
        asm("" : "+r"(pair));  // reload the weights rather than keep them: no register is spare
    }
}

// What a linear layer's input is rounded to before it meets weights of type W.
template <class W> struct InputFor { using Type = float; };
template <> struct InputFor<int8_t> { using Type = int16_t; };

// Here the sums' lanes hold integers.
template <int STRIDE, int ROWS, int VECS>
INLINE void add_pair(Vec (&sums)[ROWS][VECS], const int8_t *pair, int64_t, const int16_t *x) {
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECS; v++)
            sums[r][v] = each([&](int i) {
                return (Floats)dot_pairs(pair + 2 * (v * LANES + i * WIDTH), x + STRIDE * r, (Ints)sums[r][v].part[i]);
            });
}

#if defined(__AVX512BF16__)
template <> struct InputFor<bf16> { using Type = bf16; };

template <int STRIDE, int ROWS, int VECS>
INLINE void add_pair(Vec (&sums)[ROWS][VECS], const bf16 *pair, int64_t, const bf16 *x) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
        const Words input = Words{} + read<uint32_t>(x + STRIDE * r);
        UNROLLED for (int v = 0; v < VECS; v++)
            sums[r][v] = each([&](int i) {
                const Words w = read<Words>(pair + 2 * (v * LANES + i * WIDTH));
                return dot_pairs(w, input, sums[r][v].part[i]);
            });
    }
}
#else
// A float that holds a bfloat16's value.
struct WideBf16 {
    float value;
};

INLINE void narrow(float x, WideBf16 &to) {
    bf16 rounded;
    narrow(x, rounded);
    to.value = widen(rounded);
}

template <> struct InputFor<bf16> { using Type = WideBf16; };

// The odd input first, as vdpbf16ps has it. It must run inside `with_flushing`.
template <int STRIDE, int ROWS, int VECS, class W>
INLINE void add_pair(Vec (&sums)[ROWS][VECS], const W *pair, int64_t width, const WideBf16 *x) {
    UNROLLED for (int half = 1; half >= 0; half--) {
        Vec w[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) w[v] = inputs_of(pair, half, v * LANES, width);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Vec input = splat(x[STRIDE * r + half].value);
            UNROLLED for (int v = 0; v < VECS; v++) sums[r][v] = add_product(input, w[v], sums[r][v]);
        }
        asm("" : "+r"(pair));
    }
}
#endif

// For attention with a query in each lane: sums[r] += x[r * row_step + k * depth_step] * panel[k],
// for each k below `depth`. A row of the panel is VECS vectors.
template <int ROWS, int VECS>
INLINE void add_products(Vec (&sums)[ROWS][VECS], const float *x, int64_t row_step, int64_t depth_step, const float *panel, int depth) {
    for (int k = 0; k < depth; k++, x += depth_step, panel += VECS * LANES) {
        Vec w[VECS];
        UNROLLED for (int v = 0; v < VECS; v++) w[v] = load(panel + v * LANES);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Vec input = splat(x[r * row_step]);
            UNROLLED for (int v = 0; v < VECS; v++) sums[r][v] = fma(input, w[v], sums[r][v]);
        }
    }
}

// Calls body.template operator()<rows>(), for rows in [1, TILE_ROWS].
template <int ROWS = TILE_ROWS, class Body> INLINE void with_rows(int rows, const Body &body) {
    if (rows == ROWS) body.template operator()<ROWS>();
    else if constexpr (ROWS > 1) with_rows<ROWS - 1>(rows, body);
}

}  // namespace
}  // namespace draftmesh
