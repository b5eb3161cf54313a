#pragma once

#include "threads.h"
#include "tile.h"

namespace draftmesh {
namespace {

constexpr int PANEL_WIDTH = PANEL_VECS * LANES;
// Tiles that one sweep over the weights serves: enough to be bound by arithmetic, few enough
// that their inputs stay in cache.
constexpr int SWEEP_TILES = 8;

// The unit in which a row is counted against int8 weights: as fine as int32 sums allow.
float integer_unit(const float *x, int64_t inputs) {
    Vec tops = splat(1e-30f);
    for (int64_t k = 0; k < inputs; k += LANES) {
        const Vec v = load(x + k, inputs - k);
        tops = max(tops, max(v, splat(0) - v));
    }
    return greatest(tops) / lesser(INT16_MAX, INT32_MAX / (128 * inputs));
}

// A row becomes row r of [pairs][count][2], the order in which a tile reads. Returns its unit.
template <class X> float interleave(const float *x, int r, int count, int64_t inputs, X *to) {
    constexpr bool INTEGER = __is_same(X, int16_t);
    const float unit = INTEGER ? integer_unit(x, inputs) : 1, per_unit = 1 / unit;
    X *out = to + 2 * r;
    for (int64_t k = 0; k < inputs; k += LANES) {
        alignas(64) float wide[LANES];
        alignas(64) X narrowed[LANES];
        store(wide, load(x + k, inputs - k));
        for (int i = 0; i < LANES; i++) {
            // Adding ROUNDER leaves the nearest integer in the low bits.
            if constexpr (INTEGER) narrowed[i] = __builtin_bit_cast(uint32_t, wide[i] * per_unit + ROUNDER);
            else narrow(wide[i], narrowed[i]);
        }
        for (int i = 0; i < lesser(LANES, inputs - k); i += 2, out += 2 * count)
            memcpy(out, narrowed + i, 2 * sizeof(X));
    }
    return unit;
}

// Weights that only one tile reads are best kept out of the outer caches, where they evict the
// interpreter between every two kernels. That takes a tenth off a pass on Zen 1. It has not been
// measured elsewhere.
bool streams_past_cache() {
#if defined(__AVX2__) && !defined(__AVX512F__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

template <bool READ_ONCE> INLINE void prefetch_ahead(uintptr_t address) {
    if (READ_ONCE) __builtin_prefetch((const void *)(address + 1024), 0, 0);
    else __builtin_prefetch((const void *)(address + 4096), 0, 2);
}

// y is [ROWS][PANEL_WIDTH].
template <int ROWS, bool READ_ONCE, class W, class X>
__attribute__((noinline)) void multiply_tile(const W *panel, const X *x, int64_t pairs, float *y) {
    Vec sums[ROWS][PANEL_VECS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = splat(0);
    for (; pairs; pairs--, panel += 2 * PANEL_WIDTH, x += 2 * ROWS) {
        UNROLLED for (size_t line = 0; line < 2 * PANEL_WIDTH * sizeof(W); line += 64)
            prefetch_ahead<READ_ONCE>(uintptr_t(panel) + line);
        add_pair(sums, panel, PANEL_WIDTH, x);
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++)
            store(y + r * PANEL_WIDTH + v * LANES, sums[r][v]);
}

// Rows that meet a panel together. A sweep is a run of tiles with one matrix.
struct Tile {
    const Matrix *matrix;
    int32_t first, count;
};

struct Sweep {
    int32_t first, end;
};

template <class W>
void linear_as(const Groups &in, const float *x, const float *bias, const float *residual, float *y) {
    using X = typename InputFor<W>::Type;
    const Matrix &shape = *in.groups[0].matrix;
    const int64_t pairs = ceil_div(shape.inputs, 2), panels = panel_count(shape);
    const int64_t rows = in.groups[in.count - 1].first + in.groups[in.count - 1].count;
    const auto row_at = [&](int64_t place) { return in.order ? in.order[place] : place; };

    Tile *tiles = static_cast<Tile *>(
        scratch(rows * (sizeof(Tile) + sizeof(Sweep) + sizeof(float) + 2 * pairs * sizeof(X))));
    Sweep *sweeps = reinterpret_cast<Sweep *>(tiles + rows);
    float *units = reinterpret_cast<float *>(sweeps + rows);
    X *inputs = reinterpret_cast<X *>(units + rows);
    int32_t tile_count = 0, sweep_count = 0;
    for (const Group *group = in.groups; group < in.groups + in.count; group++) {
        const int64_t count = ceil_div(group->count, TILE_ROWS), parts = ceil_div(count, SWEEP_TILES);
        for (int64_t i = 0; i < parts; i++)
            sweeps[sweep_count++] = {int32_t(tile_count + count * i / parts),
                                     int32_t(tile_count + count * (i + 1) / parts)};
        for (int64_t i = 0; i < count; i++) {
            const int64_t first = group->count * i / count, end = group->count * (i + 1) / count;
            tiles[tile_count++] = {group->matrix, int32_t(group->first + first), int32_t(end - first)};
        }
    }
    parallel_for(tile_count, [&](int64_t t) {
        const Tile &tile = tiles[t];
        for (int r = 0; r < tile.count; r++)
            units[tile.first + r] = interleave(x + row_at(tile.first + r) * shape.inputs, r, tile.count,
                                               shape.inputs, inputs + tile.first * 2 * pairs);
    });

    const bool streams = streams_past_cache();
    parallel_for(sweep_count * panels, [&](int64_t task) {
        const Sweep &sweep = sweeps[task / panels];
        const Matrix &m = *tiles[sweep.first].matrix;
        const W *panel = static_cast<const W *>(m.data) + task % panels * panel_size(m);
        const int64_t column = task % panels * PANEL_WIDTH, width = lesser(PANEL_WIDTH, m.outputs - column);
        const bool read_once = streams && sweep.end - sweep.first == 1;
        for (const Tile *tile = tiles + sweep.first; tile < tiles + sweep.end; tile++) {
            float sums[TILE_ROWS * PANEL_WIDTH];
            with_rows(tile->count, [&]<int ROWS> () {
                const X *its = inputs + tile->first * 2 * pairs;
                if (read_once) multiply_tile<ROWS, true>(panel, its, pairs, sums);
                else multiply_tile<ROWS, false>(panel, its, pairs, sums);
            });
            for (int r = 0; r < tile->count; r++)
                for (int n = 0; n < width; n += LANES) {
                    const int64_t at = row_at(tile->first + r) * m.outputs + column + n;
                    Vec sum = load(sums + r * PANEL_WIDTH + n);
                    if constexpr (sizeof(W) == 1) {
                        sum = each([&](int i) { return __builtin_convertvector((Ints)sum.part[i], Floats); });
                        sum = sum * splat(units[tile->first + r]) * load(m.scales + column + n, width - n);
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
