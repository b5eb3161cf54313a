// Linear layers whose weights are floats, or int8 with one scale for each output.
#pragma once

#include "amx.h"
#include "grouped.h"
#include "pairs.h"
#include "product.h"
#include "threads.h"

namespace draftmesh {
namespace {

// Rows that one sweep over the weights serves: enough to be bound by arithmetic, few enough
// that their inputs stay in cache.
constexpr int SWEEP_ROWS = 8 * TILE_ROWS;

// The activation scale for one row: the smallest that cannot overflow an int32 sum.
float activation_scale(const float *x, int64_t inputs) {
    uint32_t top = __builtin_bit_cast(uint32_t, 1e-30f);  // magnitudes have the order of their bits, and NaN comes last
    for (int64_t k = 0; k < inputs; k++) {
        const uint32_t size = __builtin_bit_cast(uint32_t, x[k]) & 0x7fffffff;
        top = size > top ? size : top;
    }
    return __builtin_bit_cast(float, top) / lesser(INT16_MAX, INT32_MAX / (128 * inputs));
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
constexpr bool MAY_STREAM = WIDTH == 8;

bool streams_past_cache() {
#if defined(__x86_64__)
    return MAY_STREAM && __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// Adds COUNT stretches of `pairs` pairs each, from pair `first` on. They take turns, and are
// whole runs unless there is only one.
template <int COUNT, bool READ_ONCE, int ROWS, class Reader, class X>
INLINE void add_stretches(Vec (&sums)[ROWS][PANEL_VECS], const Reader &panel, const X *x, int64_t first,
                          int64_t pairs, Ahead ahead) {
    // On widened pairs, several tiles share the fetching.
    constexpr int LINES = __is_same(Reader, WidenedPairs<X>) ? 1 : (Reader::PAIR_BYTES + 63) / 64;
    const int64_t length = pairs * Reader::PAIR_BYTES;
    const uintptr_t first_end = uintptr_t(panel.pairs) + first * Reader::PAIR_BYTES + length;
    x += first * 2 * ROWS;
    for (int64_t left = COUNT * pairs, pair = first; left > 0; left -= RUN / 2, x += ROWS * RUN) {
        if (COUNT > 1 && ahead.start - first_end < RUN / 2 / COUNT * Reader::PAIR_BYTES)
            ahead.start += (COUNT - 1) * length;  // on to the next panel
        const X *end = x + (COUNT > 1 ? RUN : lesser(RUN, 2 * left));
        _Pragma("GCC unroll 1") for (const X *at = x; at < end; at += 2 * COUNT, pair++, ahead.start += ahead.step)
            UNROLLED for (int s = 0; s < COUNT; s++) {
                UNROLLED for (int line = 0; line < LINES; line++)
                    __builtin_prefetch((const void *)(ahead.start + s * length + 64 * line), 0, READ_ONCE ? 0 : 2);
                panel.with_pair(pair + s * pairs, [&](const auto *w) INLINED { add_pair<RUN>(sums, w, PANEL_WIDTH, at + 2 * s); });
            }
    }
}

// y is [ROWS][PANEL_WIDTH]. Widened pairs are added to it.
template <int ROWS, bool READ_ONCE, class Reader, class X>
__attribute__((noinline)) void multiply_tile(const Reader panel, const X *x, int64_t pairs, Ahead ahead, float *y) {
    constexpr int COUNT = STRETCHES<typename Reader::Weight>;
    Vec sums[ROWS][PANEL_VECS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++)
            sums[r][v] = __is_same(Reader, WidenedPairs<X>) ? load(y + r * PANEL_WIDTH + v * LANES) : splat(0);
    const int64_t done = COUNT > 1 ? stretched_pairs(pairs) : 0;
    if constexpr (COUNT > 1) add_stretches<COUNT, READ_ONCE>(sums, panel, x, 0, done / COUNT, ahead);
    add_stretches<1, READ_ONCE>(sums, panel, x, done, pairs - done, ahead);
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < PANEL_VECS; v++)
            store(y + r * PANEL_WIDTH + v * LANES, sums[r][v]);
}

template <class Reader, class X>
void multiply(int rows, const Reader &panel, const X *x, int64_t pairs, Ahead ahead, float *y) {
    with_rows(rows, [&]<int ROWS> () {
        if constexpr (MAY_STREAM && !__is_same(Reader, WidenedPairs<X>))
            if (ahead.read_once) return multiply_tile<ROWS, true>(panel, x, pairs, ahead, y);
        multiply_tile<ROWS, false>(panel, x, pairs, ahead, y);
    });
}

#if !defined(__AVX512BF16__)
template <class Reader> void multiply(int rows, const Reader &panel, const WideBf16 *x, int64_t pairs, Ahead ahead, float *y) {
    if (with_flushing([&] { multiply<Reader, WideBf16>(rows, panel, x, pairs, ahead, y); })) return;
    if constexpr (WIDTH == 4)  // the wider sets always follow the rule, and have other layouts
        for (int r = 0; r < rows; r++)
            for (int n = 0; n < PANEL_WIDTH; n++) {
                float sum = 0;
                for (int64_t step = 0; step < 2 * pairs; step++) {
                    const int64_t k = step ^ 1;
                    const bf16 weight = reinterpret_cast<const bf16 *>(panel.pairs)[panel_index<bf16>(k, n, PANEL_WIDTH)];
                    sum = flushing_fma(x[(k / RUN * rows + r) * RUN + k % RUN].value, widen(weight), sum);
                }
                y[r * PANEL_WIDTH + n] = sum;
            }
}
#endif

// The rows that one call of the inner loop multiplies with a panel.
struct Tile {
    const Matrix *matrix;
    int32_t first, count;
};

// Consecutive row tiles that share a weight matrix, so that each panel is read once for all of them.
struct Sweep {
    int32_t first, end;
};

// From this many tiles on, each strip of a panel is widened once, and all tiles then pass by it.
constexpr int TILES_WORTH_WIDENING = 3;

// y has all the tiles' rows.
template <class Reader, class X>
void multiply_in_strips(const Tile *tiles, int count, const Reader &panel, const X *inputs, int64_t pairs, Ahead ahead, float *y) {
    const int64_t padded = round_up(2 * pairs, RUN);
    alignas(64) char room[WidenedPairs<X>::MOST * WidenedPairs<X>::PAIR_BYTES];
    WidenedPairs<X> strip{room};
    memset(y, 0, (tiles[count - 1].first + tiles[count - 1].count - tiles->first) * PANEL_WIDTH * sizeof(float));
    for (int64_t first = 0; first < pairs; first += strip.MOST) {
        const int64_t length = lesser(strip.MOST, pairs - first);
        strip.fill(panel, first, length, pairs);
        for (const Tile *tile = tiles; tile < tiles + count; tile++, ahead.start += length * ahead.step)
            multiply(tile->count, strip, inputs + tile->first * padded + 2 * first * tile->count, length, ahead,
                     y + (tile->first - tiles->first) * PANEL_WIDTH);
    }
}

template <class W> void linear_as(const Groups &in, const Product &product) {
    using X = typename InputFor<W>::Type;
    const Matrix &shape = *in.groups[0].matrix;
    const int64_t pairs = ceil_div(shape.inputs, 2), panels = panel_count(shape);
    const int64_t rows = rows_of(in);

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
            row_scales[tile.first + r] = interleave(product.x + input_at(in, tile.first + r) * shape.inputs, tile.count,
                                                    shape.inputs, inputs + tile.first * padded + r * RUN);
    });

    const bool streams = streams_past_cache();
    const PanelTasks tasks(sweep_count, panels);
    parallel_for(sweep_count * panels, [&](int64_t index) {
        const PanelTask task = tasks.at(index);
        const Sweep &sweep = sweeps[task.sweep];
        const Matrix &m = *tiles[sweep.first].matrix;
        const int64_t column = task.panel * PANEL_WIDTH, width = lesser(PANEL_WIDTH, m.outputs - column);
        const int count = sweep.end - sweep.first;
        with_reader<W>(m, task.panel, [&]<class Reader>(const Reader &panel) {
            // Several tiles share the fetching of the next panel, so that memory is never idle.
            const int64_t distance = count > 1 ? pairs * Reader::PAIR_BYTES : streams ? 1024 : 4096;
            Ahead ahead{uintptr_t(panel.pairs) + distance, uintptr_t(ceil_div(Reader::PAIR_BYTES, count)),
                        streams && count == 1};
            if (m.scales) prefetch_floats<PANEL_WIDTH>(m.scales + column);
            const int first = tiles[sweep.first].first, height = tiles[sweep.end - 1].first + tiles[sweep.end - 1].count - first;
            for (int r = 0; r < height; r++) prefetch_results<PANEL_WIDTH>(product, row_at(in, first + r), column);
            alignas(64) float sums[SWEEP_ROWS * PANEL_WIDTH];
            if (WORTH_WIDENING<Reader, X> && count >= TILES_WORTH_WIDENING) {
                if constexpr (WORTH_WIDENING<Reader, X>) multiply_in_strips(tiles + sweep.first, count, panel, inputs, pairs, ahead, sums);
            } else
                for (const Tile *tile = tiles + sweep.first; tile < tiles + sweep.end; tile++) {
                    multiply(tile->count, panel, inputs + tile->first * padded, pairs, ahead, sums + (tile->first - first) * PANEL_WIDTH);
                    ahead.start += pairs / STRETCHES<W> * ahead.step;
                }
            for (int r = 0; r < height; r++)
                for (int n = 0; n < width; n += LANES) {
                    Vec sum = load(sums + r * PANEL_WIDTH + n);
                    if constexpr (__is_same(W, int8_t)) {
                        sum = each([&](int i) { return __builtin_convertvector((Ints)sum.part[i], Floats); });
                        sum = sum * splat(row_scales[first + r]) * load(m.scales + column + n, width - n);
                    }
                    store_result(product, row_at(in, first + r), column + n, sum, width - n);
                }
        });
    });
}

void linear(const Groups &in, const Product &product) {
    const DType dtype = in.groups[0].matrix->dtype;
    if (dtype == DType::grouped) grouped_linear(in, product);
    else with_weight_type(dtype, [&]<class W>(W) { linear_as<W>(in, product); });
}

}  // namespace
}  // namespace draftmesh
