// Attention of one tile of queries to one segment of a kv head's keys. Every sum has an order that
// only positions decide, and a masked key adds nothing. So a tree's node gets the bits that it would
// get as the end of a plain sequence.
#pragma once

#include "pieces.h"
#include "tile.h"

namespace draftmesh {
namespace {

// Part of the arithmetic: a context may be divided among threads at its multiples, and nowhere else.
constexpr int SEGMENT = 256;
constexpr float NO_SCORE = -__FLT_MAX__;  // unlike MASKED, it can be subtracted from itself
// Slots whose values stay in the first cache while they are mixed. Prefetching is this far ahead too.
constexpr int CHUNK = 64;

// The slot that this one would be as the end of a plain sequence.
INLINE int place_of(const Span &span, int slot) {
    return slot < span.trunk ? slot : span.trunk + span.depths[slot - span.trunk];
}

// A segment's part of a block.
template <class T> struct Part {
    const T *data;
    int count;  // of values: their slots
};

// What a tile reads: slots [begin, last), whose scores lie from slot `first` on.
template <class T> struct Keys {
    const Part<T> *keys;  // LANES slots each from `first` on, as panels of `width`
    const Part<T> *values;  // from `begin` on
    int width, head_dim, first, begin, last;
};

// Registers of outputs that a tile of ROWS rows works on at once, as whole vectors.
template <int ROWS> constexpr int VECS_BESIDE = TILE_ROWS * PANEL_VECS / ROWS >= 4 ? 4 : TILE_ROWS * PANEL_VECS / ROWS >= 2 ? 2 : 1;

// queries is [head_dim / 2][ROWS][2]; scores is [ROWS][stride]. It may score up to CHUNK slots past the last.
template <int ROWS, bool FETCH, class T>
__attribute__((noinline)) void score(const Keys<T> &in, const float *queries, float *scores, int64_t stride, Pieces &shared) {
    constexpr int VECS = VECS_BESIDE<ROWS>;
    Pieces ahead = shared;
    const int count = ceil_div(in.last - in.first, LANES);
    const int64_t width = in.width, end = in.head_dim * width;
    for (int i = 0; i < count; i += VECS) {
        Part<T> parts[VECS];
        Vec sums[VECS][ROWS][1];
        UNROLLED for (int v = 0; v < VECS; v++) {
            parts[v] = in.keys[lesser(i + v, count - 1)];
            UNROLLED for (int r = 0; r < ROWS; r++) sums[v][r][0] = splat(0);
        }
        const float *query = queries;
        for (int64_t at = 0; at < end; at += 2 * width, query += 2 * ROWS) {
            if (FETCH) ahead.fetch<2 * LANES * sizeof(T), VECS>();
            UNROLLED for (int v = 0; v < VECS; v++) add_pair(sums[v], parts[v].data + at, width, ROWS > 3 && VECS > 1 ? afresh(query) : query);
        }
        UNROLLED for (int v = 0; v < VECS; v++)
            UNROLLED for (int r = 0; r < ROWS; r++) store(scores + r * stride + (i + v) * LANES, sums[v][r][0]);
    }
    shared = ahead;
}

// Hides from the row at `slot` all but the keys of its own path whose places are in [low, high).
void mask(const Span &span, int slot, int low, int high, int first, int count, float *scores) {
    for (int s = first; s < lesser(lesser(low, span.trunk), first + count); s++) scores[s - first] = MASKED;
    const int end = high <= span.trunk ? lesser(high, slot + 1) : slot + 1;
    for (int s = greater(first, end); s < first + count; s++) scores[s - first] = MASKED;
    for (int s = end - 1, ancestor = slot; s >= span.trunk; s--) {
        const bool on_path = s == ancestor;
        if (on_path) ancestor = span.trunk + span.parents[s - span.trunk];
        if (!on_path || place_of(span, s) < low || place_of(span, s) >= high) scores[s - first] = MASKED;
    }
}

// A softmax that is not yet normalised: the greatest score, whose weight is 1, and the weights' sum.
struct Softmax {
    float top = NO_SCORE, total = 0;
};

// Turns the scores of slots [first, last), padded with MASKED to whole CHUNKs, into weights. Each is summed
// in the lane of its place. Which lane comes first does not matter, since `fold` is the same for any rotation.
Softmax exponentiate(const Span &span, int first, int last, float scale, float *scores) {
    constexpr int TOGETHER = 4;  // registers
    const int count = round_up(last - first, TOGETHER * WIDTH);
    const int in_place = last > span.trunk ? (span.trunk - first) / LANES * LANES : count;
    Floats tops[TOGETHER];
    UNROLLED for (int j = 0; j < TOGETHER; j++) tops[j] = repeat(NO_SCORE);
    for (int i = 0; i < count; i += TOGETHER * WIDTH)
        UNROLLED for (int j = 0; j < TOGETHER; j++) tops[j] = at_least(read<Floats>(scores + i + j * WIDTH), tops[j]);
    const float top = across(at_least(at_least(tops[0], tops[1]), at_least(tops[2], tops[3])),
                             [](Floats a, Floats b) { return at_least(a, b); });
    for (int i = 0; i < count; i += TOGETHER * WIDTH) {
        Floats x[TOGETHER];
        UNROLLED for (int j = 0; j < TOGETHER; j++) x[j] = (read<Floats>(scores + i + j * WIDTH) - top) * scale;
        exp_in_place(x);
        UNROLLED for (int j = 0; j < TOGETHER; j++) memcpy(scores + i + j * WIDTH, &x[j], sizeof x[j]);
    }
    Vec sums = splat(0);
    for (int i = 0; i < in_place; i += LANES) sums = sums + load(scores + i);
    if (first + in_place >= last) return {top, total(sums)};
    float lanes[LANES];
    store(lanes, sums);
    for (int s = first + in_place; s < last; s++) lanes[(place_of(span, s) - first) % LANES] += scores[s - first];
    return {top, total(load(lanes))};
}

// Adds `count` weighted values, from those of `part` on, to VECS vectors of each row of mixed. They
// start at element d of a head, and `left` of each lie in it.
template <int ROWS, int VECS, bool FETCH, class T>
INLINE void mix_vectors(const Part<T> *part, int count, int head_dim, int d, int left, const float *weights, int64_t stride,
                        float *mixed, Pieces &ahead) {
    const int padded = round_up(head_dim, LANES);
    Vec sums[ROWS][VECS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECS; v++) sums[r][v] = load(mixed + r * padded + d + v * LANES);
    for (; count > 0; count -= part->count, part++) {
        const T *values = part->data + d;
        for (const float *end = weights + lesser(count, part->count); weights < end; weights++, values += head_dim) {
            if (FETCH) ahead.fetch<VECS * LANES * sizeof(T)>();
            Vec value[VECS];
            UNROLLED for (int v = 0; v < VECS; v++) value[v] = load(values + v * LANES, left);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const Vec weight = splat(weights[r * stride]);
                UNROLLED for (int v = 0; v < VECS; v++) sums[r][v] = fma(weight, value[v], sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < VECS; v++) store(mixed + r * padded + d + v * LANES, sums[r][v]);
}

// Adds the weighted values to mixed, [ROWS][head_dim rounded up to LANES].
template <int ROWS, bool FETCH, class T>
__attribute__((noinline)) void mix(const Keys<T> &in, const float *weights, int64_t stride, float *mixed, Pieces &shared) {
    Pieces ahead = shared;
    constexpr int VECS = VECS_BESIDE<ROWS>;
    const Part<T> *part = in.values;
    for (int slot = in.begin, count; slot < in.last; slot += count) {
        const Part<T> *first = part;
        for (count = 0; count < CHUNK && slot + count < in.last; part++) count += lesser(part->count, in.last - slot - count);
        const float *own = weights + slot - in.first;
        int d = 0;
        for (; d + VECS * LANES <= in.head_dim; d += VECS * LANES)
            mix_vectors<ROWS, VECS, FETCH>(first, count, in.head_dim, d, LANES, own, stride, mixed, ahead);
        for (; d < in.head_dim; d += LANES) mix_vectors<ROWS, 1, FETCH>(first, count, in.head_dim, d, in.head_dim - d, own, stride, mixed, ahead);
    }
    shared = ahead;
}

// `mix` multiplies a masked key's value by 0, which gives NaN if it is not finite. Then this does
// the rows again without those keys, or a row would depend on the others of its tile.
template <class T> void repair(const Keys<T> &in, int rows, const float *weights, int64_t stride, float *mixed) {
    const int head_dim = in.head_dim, padded = round_up(head_dim, LANES);
    Vec probe = splat(0);
    for (int i = 0; i < rows * padded; i += LANES) probe = probe + load(mixed + i);
    if (__builtin_expect(!__builtin_isnan(total(probe)), 1)) return;
    memset(mixed, 0, rows * padded * sizeof(float));
    for (int r = 0; r < rows; r++, weights += stride, mixed += padded) {
        const Part<T> *part = in.values;
        for (int s = in.begin, i = 0; s < in.last; s++, i++) {
            if (i == part->count) part++, i = 0;
            const float weight = weights[s - in.first];
            for (int d = 0; weight != 0 && d < head_dim; d += LANES)
                store(mixed + d, fma(splat(weight), load(part->data + i * head_dim + d, head_dim - d), load(mixed + d)));
        }
    }
}

// Adds a segment's softmax and its `size` weighted values to those of the segments before it.
void merge(Softmax next, const float *mixed, int size, float scale, Softmax &all, float *merged) {
    const float top = next.top > all.top ? next.top : all.top;
    const Floats factors = exp(Floats{all.top - top, next.top - top} * scale);
    all = {top, fma(next.total, factors[1], all.total * factors[0])};
    for (int d = 0; d < size; d += LANES)
        store(merged + d, fma(load(mixed + d), splat(factors[1]), load(merged + d) * splat(factors[0])));
}

}  // namespace
}  // namespace draftmesh
