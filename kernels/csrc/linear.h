#pragma once

#include "amx.h"
#include "threads.h"
#include "tile.h"

namespace draftmesh {
namespace {

// Rows that one sweep over the weights serves: enough to be bound by arithmetic, few enough
// that their inputs stay in cache.
constexpr int SWEEP_ROWS = 8 * TILE_ROWS;

// The activation scale for one row: the smallest that cannot overflow an int32 sum.
float activation_scale(const float *x, int64_t inputs) {
    Vec tops = splat(1e-30f);
    for (int64_t k = 0; k < inputs; k += LANES) {
        const Vec v = load(x + k, inputs - k);
        tops = max(tops, max(v, splat(0) - v));
    }
    return greatest(tops) / lesser(INT16_MAX, INT32_MAX / (128 * inputs));
}

// Writes x as one row of a tile of `count` rows, rounded to X. Returns its activation scale.
template <class X> float interleave(const float *x, int count, int64_t inputs, X *to) {
    constexpr bool INTEGER = __is_same(X, int16_t);
    const float scale = INTEGER ? activation_scale(x, inputs) : 1, inverse = 1 / scale;
    for (int64_t k = 0; k < round_up(inputs, RUN); k += LANES) {
        alignas(64) float wide[LANES];
        X *out = to + k / RUN * count * RUN + k % RUN;
        store(wide, k < inputs ? load(x + k, inputs - k) : splat(0));
        _Pragma("GCC unroll 1") for (int i = 0; i < LANES; i++) {  // left whole, it is vectorised
            // Adding ROUNDER leaves the nearest integer in the low bits.
            if constexpr (INTEGER) out[i] = __builtin_bit_cast(uint32_t, wide[i] * inverse + ROUNDER);
            else narrow(wide[i], out[i]);
        }
    }
    return scale;
}

// Weights that only one tile reads are best kept out of the outer caches, where they evict the
// interpreter between every two kernels. That takes a tenth off a pass on Zen 1, and adds a
// twentieth on Zen 4.
bool streams_past_cache() {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// How many stretches of a panel are read side by side. On Zen 3, two are a fifth faster than one
// for bfloat16, and slower for int8. On Zen 5, with AVX-512, two gain nothing, and neither do
// other prefetch distances.
template <class W> constexpr int STRETCHES = WIDTH == 8 && sizeof(W) == 2 ? 2 : 1;

// Adds COUNT stretches of `pairs` pairs each, which are whole runs unless there is only one.
template <int COUNT, bool READ_ONCE, int ROWS, class W, class X>
INLINE void add_stretches(Vec (&sums)[ROWS][PANEL_VECS], const W *panel, const X *x, int64_t pairs, Ahead ahead) {
    constexpr int LINES = (2 * PANEL_WIDTH * sizeof(W) + 63) / 64;
    const int64_t length = pairs * 2 * PANEL_WIDTH;
    const uintptr_t first_end = uintptr_t(panel + length);
    for (int64_t left = pairs; left > 0; left -= RUN / 2, x += ROWS * RUN) {
        if (ahead.start == first_end) ahead.start += (COUNT - 1) * length * sizeof(W);  // on to the next panel
        const X *end = x + (COUNT > 1 ? RUN : lesser(RUN, 2 * left));
        _Pragma("GCC unroll 1") for (const X *at = x; at < end; at += 2) {
            UNROLLED for (int s = 0; s < COUNT; s++) {
                UNROLLED for (int line = 0; line < LINES; line++)
                    __builtin_prefetch((const void *)(ahead.start + s * length * sizeof(W) + 64 * line), 0,
                                       READ_ONCE ? 0 : 2);
                add_pair<RUN>(sums, panel + s * length, PANEL_WIDTH, at + s * pairs * 2 * ROWS);
            }
            panel += 2 * PANEL_WIDTH, ahead.start += ahead.step;
        }
    }
}

// y is [ROWS][PANEL_WIDTH].
template <int ROWS, bool READ_ONCE, class W, class X>
__attribute__((noinline)) void multiply_tile(const W *panel, const X *x, int64_t pairs, Ahead ahead, float *y) {
    Vec sums[ROWS][PANEL_VECS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = splat(0);
    const int64_t done = STRETCHES<W> > 1 ? pairs - pairs % (STRETCHES<W> * RUN / 2) : 0;
    add_stretches<STRETCHES<W>, READ_ONCE>(sums, panel, x, done / STRETCHES<W>, ahead);
    add_stretches<1, READ_ONCE>(sums, panel + done * 2 * PANEL_WIDTH, x + done * 2 * ROWS, pairs - done, ahead);
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++)
            store(y + r * PANEL_WIDTH + v * LANES, sums[r][v]);
}

template <class W, class X>
void multiply(int rows, const W *panel, const X *x, int64_t pairs, Ahead ahead, float *y) {
    with_rows(rows, [&]<int ROWS> () {
        if (ahead.read_once) multiply_tile<ROWS, true>(panel, x, pairs, ahead, y);
        else multiply_tile<ROWS, false>(panel, x, pairs, ahead, y);
    });
}

INLINE void prefetch_panel_row(const float *row) {
    UNROLLED for (int v = 0; v < PANEL_VECS; v++) __builtin_prefetch((const void *)(uintptr_t(row) + 64 * v), 0, 2);
}

// The rows that one call of the inner loop multiplies with a panel.
struct Tile {
    const Matrix *matrix;
    int32_t first, count;
};

// Consecutive row tiles that share a weight matrix, so that each panel is read once for all of them.
struct Sweep {
    int32_t first, end;
};

template <class W>
void linear_as(const Groups &in, const float *x, const float *bias, const float *residual, float *y) {
    using X = typename InputFor<W>::Type;
    const Matrix &shape = *in.groups[0].matrix;
    const int64_t pairs = ceil_div(shape.inputs, 2), panels = panel_count(shape);
    const int64_t rows = in.groups[in.count - 1].first + in.groups[in.count - 1].count;
    const auto row_at = [&](int64_t i) { return in.order ? in.order[i] : i; };

    const int64_t padded = round_up(shape.inputs, RUN);
    X *inputs = static_cast<X *>(
        scratch(rows * (padded * sizeof(X) + sizeof(Tile) + sizeof(Sweep) + sizeof(float))));
    Tile *tiles = reinterpret_cast<Tile *>(inputs + rows * padded);
    Sweep *sweeps = reinterpret_cast<Sweep *>(tiles + rows);
    float *row_scales = reinterpret_cast<float *>(sweeps + rows);
    int32_t tile_count = 0, sweep_count = 0;
    for (const Group *group = in.groups; group < in.groups + in.count; group++) {
        const int64_t count = ceil_div(group->count, TALLEST<W>), parts = ceil_div(group->count, SWEEP_ROWS);
        for (int64_t i = 0; i < parts; i++)
            sweeps[sweep_count++] = {int32_t(tile_count + count * i / parts),
                                     int32_t(tile_count + count * (i + 1) / parts)};
        for (int64_t i = 0; i < count; i++) {
            const int64_t first = group->count * i / count, end = group->count * (i + 1) / count;
            tiles[tile_count++] = {group->matrix, int32_t(group->first + first), int32_t(end - first)};
        }
    }
    const int64_t tallest = lesser(rows, TALLEST<W>);
    parallel_for(tile_count * tallest, [&](int64_t task) {
        const Tile &tile = tiles[task / tallest];
        if (const int r = task % tallest; r < tile.count)
            row_scales[tile.first + r] = interleave(x + row_at(tile.first + r) * shape.inputs, tile.count,
                                               shape.inputs, inputs + tile.first * padded + r * RUN);
    });

    const bool streams = streams_past_cache();
    parallel_for(sweep_count * panels, [&](int64_t task) {
        const Sweep &sweep = sweeps[task / panels];
        const Matrix &m = *tiles[sweep.first].matrix;
        const W *panel = static_cast<const W *>(m.data) + task % panels * panel_size(m);
        const int64_t column = task % panels * PANEL_WIDTH, width = lesser(PANEL_WIDTH, m.outputs - column);
        const int count = sweep.end - sweep.first;
        // Several tiles share the fetching of the next panel, so that memory is never idle.
        Ahead ahead{uintptr_t(panel) + (count > 1 ? panel_size(m) * sizeof(W) : streams ? 1024 : 4096),
                    uintptr_t(ceil_div(2 * PANEL_WIDTH * sizeof(W), count)), streams && count == 1};
        if (m.scales) prefetch_panel_row(m.scales + column);
        for (const Tile *tile = tiles + sweep.first; tile < tiles + sweep.end; tile++) {
            for (int r = 0; r < tile->count; r++) {
                const int64_t at = row_at(tile->first + r) * m.outputs + column;
                prefetch_panel_row(y + at);
                if (residual) prefetch_panel_row(residual + at);
            }
            alignas(64) float sums[TALLEST<W> * PANEL_WIDTH];
            multiply(tile->count, panel, inputs + tile->first * padded, pairs, ahead, sums);
            ahead.start += pairs / STRETCHES<W> * ahead.step;
            for (int r = 0; r < tile->count; r++)
                for (int n = 0; n < width; n += LANES) {
                    const int64_t at = row_at(tile->first + r) * m.outputs + column + n;
                    Vec sum = load(sums + r * PANEL_WIDTH + n);
                    if constexpr (sizeof(W) == 1) {
                        sum = each([&](int i) { return __builtin_convertvector((Ints)sum.part[i], Floats); });
                        sum = sum * splat(row_scales[tile->first + r]) * load(m.scales + column + n, width - n);
                    }
                    if (bias) sum = sum + load(bias + column + n, width - n);
                    if (residual) sum = sum + load(residual + at, width - n);
                    store(y + at, sum, width - n);
                }
        }
    });
}

void linear(const Groups &in, const float *x, const float *bias, const float *residual, float *y) {
    with_weight_type(in.groups[0].matrix->dtype, [&]<class W>(W) { linear_as<W>(in, x, bias, residual, y); });
}

}  // namespace
}  // namespace draftmesh
