// Attention in which many queries share each key: MLA's absorbed form over the pool, and its
// expanded form over a piece. Each query has a lane of its own, and every sum runs in order, so
// a node gets the bits that it would get as the end of a plain sequence.
#pragma once

#include "elementary.h"
#include "threads.h"
#include "tile.h"

namespace draftmesh {
namespace {

constexpr int QUERIES = PANEL_VECS * LANES;  // at most, in one tile
constexpr int PATCH_KEYS = 64, PATCH_COLUMNS = 128;
constexpr int SUM_ROWS = TILE_ROWS < 8 ? TILE_ROWS : 8;

// Part of the keys or values, as floats.
struct Patch {
    const float *data;
    int64_t stride;
};

// `add_products` for any number of rows, whose sums are in memory.
template <int VECS>
void accumulate(const float *x, int64_t row_step, int64_t depth_step, int rows, const float *panel, int depth,
                float *sums) {
    for (int row = 0; row < rows; row += SUM_ROWS)
        with_rows<SUM_ROWS>(lesser(SUM_ROWS, rows - row), [&]<int ROWS> () {
            float *out = sums + row * VECS * LANES;
            Vec held[ROWS][VECS];
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < VECS; v++) held[r][v] = load(out + (r * VECS + v) * LANES);
            add_products(held, x + row * row_step, row_step, depth_step, panel, depth);
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < VECS; v++) store(out + (r * VECS + v) * LANES, held[r][v]);
        });
}

// One column of one query's weighted values, without the keys of weight 0: see segment.h's `repair`.
template <class Tile> float mix_again(const Tile &tile, const float *weights, int stride, int column, float *room) {
    float sum = 0;
    for (int key = 0; key < tile.keys && sum == sum; key++, weights += stride)
        if (*weights != 0) sum = fma(*weights, *tile.value_patch(key, 1, column, 1, room).data, sum);
    return sum;
}

// A tile has `queries`, `keys`, `key_dim` and `value_dim`, and these:
//   query(q), result(q)                         where they are
//   key_patch, value_patch(first, count, column, width, room)
//   last_seen(q), sees(q, key)                  the second only for keys after the first
//   report(q, top, total)                       takes what makes the log-sum-exp
//   each(count, body)                           a loop, on all threads or on this one
template <int VECS, class Tile> void attend_in_lanes(const Tile &tile, float scale) {
    constexpr int WIDE = VECS * LANES;
    const int patches = ceil_div(tile.keys, PATCH_KEYS);
    float *queries = static_cast<float *>(
        scratch(sizeof(float) * WIDE * (int64_t(tile.key_dim) + tile.value_dim + tile.keys + patches)));
    float *mixed = queries + WIDE * tile.key_dim, *scores = mixed + WIDE * tile.value_dim;
    float *tops = scores + WIDE * int64_t(tile.keys);
    memset(queries, 0, sizeof(float) * WIDE * (tile.key_dim + tile.value_dim));
    for (int q = 0; q < tile.queries; q++) {
        const float *query = tile.query(q);
        for (int k = 0; k < tile.key_dim; k++) queries[k * WIDE + q] = query[k];
    }

    tile.each(patches, [&](int64_t p) {
        alignas(64) float room[PATCH_KEYS * PATCH_COLUMNS];
        const int first = p * PATCH_KEYS, count = lesser(PATCH_KEYS, tile.keys - first);
        float *its = scores + int64_t(first) * WIDE;
        memset(its, 0, sizeof(float) * WIDE * count);
        for (int column = 0; column < tile.key_dim; column += PATCH_COLUMNS) {
            const int width = lesser(PATCH_COLUMNS, tile.key_dim - column);
            const Patch keys = tile.key_patch(first, count, column, width, room);
            accumulate<VECS>(keys.data, keys.stride, 1, count, queries + column * WIDE, width, its);
        }
        for (int q = 0; q < tile.queries; q++)
            for (int key = greater(first, tile.last_seen(q) + 1); key < first + count; key++)
                if (!tile.sees(q, key)) its[(key - first) * WIDE + q] = MASKED;
        for (int lane = 0; lane < WIDE; lane += LANES) {
            Vec top = splat(MASKED);
            for (int i = 0; i < count; i++) top = max(top, load(its + i * WIDE + lane));
            store(tops + p * WIDE + lane, top);
        }
    });
    for (int64_t i = WIDE; i < int64_t(patches) * WIDE; i += LANES)
        store(tops + i % WIDE, max(load(tops + i % WIDE), load(tops + i)));

    tile.each(patches, [&](int64_t p) {
        for (int64_t i = p * PATCH_KEYS * WIDE; i < lesser((p + 1) * PATCH_KEYS, tile.keys) * WIDE; i += LANES)
            store(scores + i, exp((load(scores + i) - load(tops + i % WIDE)) * splat(scale)));
    });
    double totals[WIDE] = {};  // a sequential float sum would drift over a long context
    for (int64_t key = 0; key < tile.keys; key++)
        for (int q = 0; q < WIDE; q++) totals[q] += scores[key * WIDE + q];

    tile.each(ceil_div(tile.value_dim, PATCH_COLUMNS), [&](int64_t part) {
        alignas(64) float room[PATCH_KEYS * PATCH_COLUMNS];
        const int column = part * PATCH_COLUMNS, width = lesser(PATCH_COLUMNS, tile.value_dim - column);
        for (int first = 0; first < tile.keys; first += PATCH_KEYS) {
            const int count = lesser(PATCH_KEYS, tile.keys - first);
            const Patch values = tile.value_patch(first, count, column, width, room);
            accumulate<VECS>(values.data, 1, values.stride, width, scores + int64_t(first) * WIDE, count,
                             mixed + column * WIDE);
        }
        for (int q = 0; q < tile.queries; q++) {
            float *result = tile.result(q);
            const float total = totals[q];
            // Adding 0 hides the sign of a zero, which a masked key can change.
            for (int d = column; d < column + width; d++) result[d] = (mixed[d * WIDE + q] + 0.f) / total;
            bool spoilt = false;
            for (int d = column; d < column + width; d++) spoilt |= __builtin_isnan(result[d]);
            for (int d = column; spoilt && total == total && d < column + width; d++)
                if (__builtin_isnan(result[d])) result[d] = (mix_again(tile, scores + q, WIDE, d, room) + 0.f) / total;
        }
    });
    for (int q = 0; q < tile.queries; q++) tile.report(q, tops[q] * scale, totals[q]);
}

template <class Tile> void attend_in_lanes(const Tile &tile, float scale) {
    tile.queries > LANES ? attend_in_lanes<PANEL_VECS>(tile, scale) : attend_in_lanes<1>(tile, scale);
}

// Query q is head (first + q) % heads of the span's row (first + q) / heads. Key 0 is first_slot.
template <class T> struct PagedTile {
    const Cache &cache;
    const Span &span;
    const float *all_queries;
    float *y;
    int layer, first, queries, keys, key_dim, value_dim;

    int64_t index(int q) const { return int64_t(span.first_row) * cache.heads + first + q; }
    int slot(int q) const { return span.start + (first + q) / cache.heads; }
    const float *query(int q) const { return all_queries + index(q) * key_dim; }
    float *result(int q) const { return y + index(q) * value_dim; }
    int last_seen(int q) const { return lesser(slot(q), span.trunk - 1) - cache.first_slot; }
    void report(int, float, double) const {}
    template <class Body> void each(int64_t count, const Body &body) const { parallel_for(count, body); }

    bool sees(int q, int key) const {
        const int wanted = key + cache.first_slot;
        int ancestor = slot(q);
        while (ancestor > wanted) ancestor = span.trunk + span.parents[ancestor - span.trunk];
        return ancestor == wanted;
    }

    Patch key_patch(int from, int count, int column, int width, float *room) const {
        for (int i = 0; i < count; i++) {
            const T *key = at(from + i) + column, *ahead = at(lesser(from + i + PATCH_KEYS, keys - 1)) + column;
            for (int k = 0; k < width; k += 64 / sizeof(T)) __builtin_prefetch(ahead + k, 0, 2);
            for (int k = 0; k < width; k += LANES) store(room + i * PATCH_COLUMNS + k, load(key + k, width - k));
        }
        return {room, PATCH_COLUMNS};
    }

    Patch value_patch(int from, int count, int column, int width, float *room) const {
        return key_patch(from, count, column, width, room);
    }

    const T *at(int key) const { return latent_of<T>(cache, span.blocks, layer, key + cache.first_slot); }
};

void latent_attention(const Cache &cache, const Batch &batch, int layer, float scale, const float *queries,
                      float *y) {
    with_cache_type(cache.dtype, [&]<class T>(T) {
        for (const Span *span = batch.spans; span < batch.spans + batch.span_count; span++) {
            const int total = (span->end - span->start) * cache.heads;
            for (int first = 0; first < total; first += QUERIES) {
                const int count = lesser(QUERIES, total - first);
                const int keys = span->start + (first + count - 1) / cache.heads + 1 - cache.first_slot;
                attend_in_lanes(PagedTile<T>{cache, *span, queries, y, layer, first, count, keys,
                                             cache.head_dim, cache.latent},
                                scale);
            }
        }
    });
}

// Query q is row first + q of one head.
struct PieceTile {
    const Piece &piece;
    int head, first, queries, keys, key_dim, value_dim;

    int64_t index(int q) const { return int64_t(first + q) * piece.heads + head; }
    const float *query(int q) const { return piece.queries + index(q) * key_dim; }
    float *result(int q) const { return piece.y + index(q) * value_dim; }
    int last_seen(int q) const { return piece.causal ? first + q : keys; }
    bool sees(int, int) const { return false; }
    void report(int q, float top, double total) const { piece.lse[index(q)] = top + elementary::log(total); }

    template <class Body> void each(int64_t count, const Body &body) const {
        for (int64_t i = 0; i < count; i++) body(i);
    }

    Patch key_patch(int from, int, int column, int, float *) const {
        return {piece.keys + (int64_t(head) * piece.count + from) * key_dim + column, key_dim};
    }

    Patch value_patch(int from, int, int column, int, float *) const {
        return {piece.values + (int64_t(head) * piece.count + from) * value_dim + column, value_dim};
    }
};

void attend_piece(const Piece &piece, float scale) {
    const int64_t tiles = ceil_div(piece.rows, QUERIES);
    parallel_for(piece.heads * tiles, [&](int64_t task) {
        const int first = task % tiles * QUERIES, count = lesser(QUERIES, piece.rows - first);
        const int keys = piece.causal ? lesser(piece.count, first + count) : piece.count;
        attend_in_lanes(PieceTile{piece, int(task / tiles), first, count, keys, piece.key_dim, piece.value_dim},
                        scale);
    });
}

}  // namespace
}  // namespace draftmesh
