// Paged attention over a trunk and its tree. A task takes a band of queries through a kv head's
// segments, whose results are merged in order. Where that would leave threads idle, each segment is a task.
#pragma once

#include "segment.h"
#include "threads.h"

namespace draftmesh {
namespace {

// Queries that pass by a segment while it is in the second cache.
constexpr int MOST_IN_BAND = 96;
// Segments that are tasks keep their results until all have ended.
constexpr int64_t MOST_KEPT_FLOATS = 8 << 20;

// Queries of one span that read a kv head together. Query q is row q / group, head q % group.
struct Band {
    const Span *span;
    int first, count;
    int oldest, horizon;  // the slots that they may see
    int low, segments;    // the first segment's first place
    int64_t segments_before, results_before;  // of earlier bands; a result is one query's, of one segment
};

// One layer's attention in a pass.
struct Attention {
    const Cache &cache;
    int layer, window;
    float scale;
    const float *sinks, *queries;
    float *y;

    int group() const { return cache.heads / cache.kv_heads; }
    int padded() const { return round_up(cache.head_dim, LANES); }

    Band band(const Span &span, int first, int count) const {
        const int first_slot = span.start + first / group(), horizon = span.start + (first + count - 1) / group() + 1;
        const int oldest = greater(cache.first_slot, lesser(first_slot, span.trunk) + 1 - window);
        const int low = oldest - (oldest + span.dropped) % SEGMENT;
        int deepest = 0;
        for (int slot = first_slot; slot < horizon; slot++) deepest = greater(deepest, place_of(span, slot));
        return {&span, first, count, oldest, horizon, low, (deepest - low) / SEGMENT + 1};
    }
};

// Some queries' softmaxes, and their weighted values, [queries][head_dim rounded up to LANES].
struct Results {
    Softmax *softmaxes;
    float *mixed;

    Results from(int64_t query, int padded) const { return {softmaxes + query, mixed + query * padded}; }
};

// One band's work on one kv head. Its buffers are the thread's scratch.
template <class T> class BandOnHead {
  public:
    BandOnHead(const Attention &a, const Band &band, int kv_head)
        : a(a), band(band), span(*band.span), kv_head(kv_head), padded(a.padded()), group(a.group()),
          tiles(ceil_div(band.count, TILE_ROWS)),
          stride(round_up(SEGMENT + greater(0, band.horizon - span.trunk), CHUNK) + CHUNK + LANES) {
        const int64_t floats = TILE_ROWS * stride + 3 * band.count * padded + (whole_vectors() ? 0 : stride * padded);
        const int64_t parts = stride / LANES + stride / a.cache.block_size + 2;
        scores = static_cast<float *>(scratch(4 * floats + parts * (sizeof(Part<T>) + 2 * sizeof(char *)) + 2 * band.count * sizeof(Softmax)));
        queries = scores + TILE_ROWS * stride;
        latest.mixed = queries + band.count * padded, all.mixed = latest.mixed + band.count * padded;
        copied_keys = reinterpret_cast<T *>(all.mixed + band.count * padded);
        keys = reinterpret_cast<Part<T> *>(scores + floats), values = keys + stride / LANES;
        pieces = reinterpret_cast<const char **>(keys + parts);
        latest.softmaxes = reinterpret_cast<Softmax *>(pieces + 2 * parts), all.softmaxes = latest.softmaxes + band.count;
        for (int tile = 0; tile < tiles; tile++)
            for (int first = start_of(tile), rows = start_of(tile + 1) - first, r = 0; r < rows; r++) {
                const float *query = a.queries + offset(first + r);
                for (int k = 0; k < a.cache.head_dim; k += 2) memcpy(queries + first * padded + k * rows + 2 * r, query + k, 8);
            }
    }

    void attend_to_all() {
        finish([&](int segment) { return attend(segment, latest), latest; });
    }

    void attend(int segment, Results to) {
        const int low = band.low + segment * SEGMENT, high = low + SEGMENT;
        const auto located = locate(segment);
        const Keys<T> whole = located.keys;
        Pieces ahead = located.ahead;
        memset(to.mixed, 0, band.count * padded * sizeof(float));
        for (int tile = 0; tile < tiles; tile++) {
            const int first = start_of(tile), rows = start_of(tile + 1) - first;
            const Results own = to.from(first, padded);
            Keys<T> in = whole;
            in.last = lesser(in.last, slot(first + rows - 1) + 1);
            if (in.last <= in.begin) {
                for (int r = 0; r < rows; r++) own.softmaxes[r] = {};
                continue;
            }
            // The first tile fetches for all. The others are mostly whole, so only those have loops that do not.
            const auto with_tile = [&](const auto &body) {
                if (tile && rows == TILE_ROWS) body.template operator()<TILE_ROWS, false>();
                else with_rows(rows, [&]<int ROWS>() { body.template operator()<ROWS, true>(); });
            };
            with_tile([&]<int ROWS, bool FETCH>() { score<ROWS, FETCH>(in, queries + first * padded, scores, stride, ahead); });
            for (int r = 0; r < rows; r++) {
                const int own_slot = slot(first + r);
                const int seen = greater(greater(low, band.oldest), place_of(span, own_slot) + 1 - a.window);
                mask(span, own_slot, seen, high, in.first, round_up(in.last - in.first, CHUNK), scores + r * stride);
                own.softmaxes[r] = exponentiate(span, in.first, in.last, a.scale, scores + r * stride);
            }
            with_tile([&]<int ROWS, bool FETCH>() { mix<ROWS, FETCH>(in, scores, stride, own.mixed, ahead); });
            repair(in, rows, scores, stride, own.mixed);
        }
    }

    // Merges `results_of(segment)` for each one, and writes the band's part of y.
    template <class Source> void finish(const Source &results_of) {
        for (int q = 0; q < band.count; q++) all.softmaxes[q] = {};
        memset(all.mixed, 0, band.count * padded * sizeof(float));
        for (int segment = 0; segment < band.segments; segment++) {
            const Results next = results_of(segment);
            for (int q = 0; q < band.count; q++)
                merge(next.softmaxes[q], next.mixed + q * padded, padded, a.scale, all.softmaxes[q], all.mixed + q * padded);
        }
        for (int q = 0; q < band.count; q++) {
            const auto [top, sum] = all.softmaxes[q];
            const float sink = a.sinks ? exp(repeat(fma(-top, a.scale, a.sinks[head(q)])))[0] : 0;
            // Adding 0 hides the sign of a zero, which a masked key can change.
            for (int d = 0; d < a.cache.head_dim; d += LANES)
                store(a.y + offset(q) + d, (load(all.mixed + q * padded + d) + splat(0)) / splat(sum + sink), a.cache.head_dim - d);
        }
    }

  private:
    int start_of(int tile) const { return band.count * tile / tiles; }
    int slot(int q) const { return span.start + (band.first + q) / group; }
    int head(int q) const { return kv_head * group + (band.first + q) % group; }
    int64_t offset(int q) const {
        return ((span.first_row + int64_t(band.first + q) / group) * a.cache.heads + head(q)) * a.cache.head_dim;
    }

    bool whole_vectors() const { return a.cache.block_size % LANES == 0; }
    const T *keys_in(int index, int of_head) const { return keys_of<T>(a.cache, span.blocks[index], a.layer, of_head); }

    struct Located {
        Keys<T> keys;
        Pieces ahead;
    };

    // Lists where the segment's keys and values lie, and what to fetch meanwhile. Its keys are
    // followed by its values, and those by the next segment's keys, or else by the next head's.
    Located locate(int segment) {
        const int block_size = a.cache.block_size, head_dim = a.cache.head_dim, size = block_size * head_dim;
        // A tree's slots are not in the order of their places, so a segment that reaches it reads it all.
        const int low = band.low + segment * SEGMENT, high = low + SEGMENT, begin = greater(band.oldest, lesser(low, span.trunk));
        const int first = begin - begin % LANES, last = high <= span.trunk ? lesser(high, band.horizon) : band.horizon;
        const int first_block = begin / block_size, count = (last - 1) / block_size + 1 - first_block;
        const int lead = lesser(ceil_div(CHUNK, block_size), count), last_block = (band.horizon - 1) / block_size;
        const bool goes_on = last < band.horizon;
        const int next_block = (goes_on ? last : band.oldest) / block_size;
        const int next_head = goes_on ? kv_head : lesser(kv_head + 1, a.cache.kv_heads - 1);
        const auto piece = [&](int i) {
            if (i >= 2 * count) return keys_in(lesser(next_block + i - 2 * count, last_block), next_head);
            return i < count ? keys_in(first_block + i, kv_head) : keys_in(first_block + i - count, kv_head) + size;
        };
        if (!whole_vectors()) memset(copied_keys, 0, stride * head_dim * sizeof(T));
        for (int i = 0; i < count; i++) {
            const int base = (first_block + i) * block_size, from = greater(0, begin - base), to = lesser(block_size, last - base);
            const T *own = piece(i);
            values[i] = {own + size + from * head_dim, to - from};
            for (int n = from - from % LANES; whole_vectors() && n < to; n += LANES)
                keys[(base + n - first) / LANES] = {own + panel_index<T>(0, n, block_size)};
            for (int n = from; !whole_vectors() && n < to; n++) {  // or a vector would read past its block
                const int at = base + n - first;
                T *panel = copied_keys + at / LANES * LANES * head_dim;
                for (int k = 0; k < head_dim; k++) panel[panel_index<T>(k, at % LANES, LANES)] = own[panel_index<T>(k, n, block_size)];
                keys[at / LANES] = {panel};
            }
        }
        for (int i = 0; i < 2 * count; i++) pieces[i] = reinterpret_cast<const char *>(piece(i + lead));
        return {{keys, values, whole_vectors() ? block_size : LANES, head_dim, first, begin, last}, {pieces, 2 * count, lead, int64_t(size * sizeof(T))}};
    }

    const Attention &a;
    const Band &band;
    const Span &span;
    const int kv_head, padded, group, tiles;
    const int64_t stride;  // of a row of scores
    float *scores, *queries;
    T *copied_keys;
    Part<T> *keys, *values;
    const char **pieces;
    Results latest, all;
};

// Calls body with each band of at most `size` queries, and returns what one more would have before it.
template <class Body> Band for_each_band(const Attention &a, const Batch &batch, int size, const Body &body) {
    Band end{};
    for (const Span *span = batch.spans; span < batch.spans + batch.span_count; span++) {
        const int queries = (span->end - span->start) * a.group();
        for (int first = 0; first < queries; first += size) {
            Band band = a.band(*span, first, lesser(size, queries - first));
            band.segments_before = end.segments_before, band.results_before = end.results_before;
            end.count++, end.segments_before += band.segments, end.results_before += band.segments * band.count;
            body(band);
        }
    }
    return end;
}

template <class T> void attend_in_bands(const Attention &a, const Batch &batch) {
    const int kv_heads = a.cache.kv_heads, padded = a.padded(), threads = thread_count();
    // With four tasks a thread, none ends long after the others.
    const int64_t wanted = threads > 1 ? ceil_div(4 * threads, kv_heads) : 1;
    int size = MOST_IN_BAND;
    Band end;
    bool by_segment;
    for (;; size /= 2) {
        end = for_each_band(a, batch, size, [](const Band &) {});
        by_segment = end.count < lesser(wanted, end.segments_before) && end.results_before * kv_heads * padded <= MOST_KEPT_FLOATS;
        // Smaller bands read the keys more often, and below a tile they also waste the registers.
        const int64_t tasks = by_segment ? end.segments_before : end.count;
        if (size == 1 || (size > TILE_ROWS ? tasks >= wanted : tasks * kv_heads >= threads)) break;
    }

    const int64_t results = by_segment ? end.results_before * kv_heads : 0, units = int64_t(end.count) * kv_heads;
    float *room = static_cast<float *>(
        job_scratch(results * (4 * padded + sizeof(Softmax)) + end.count * sizeof(Band) + units * sizeof(int)));
    const Results kept{reinterpret_cast<Softmax *>(room + results * padded), room};
    Band *bands = reinterpret_cast<Band *>(kept.softmaxes + results), *filled = bands;
    for_each_band(a, batch, size, [&](const Band &band) { *filled++ = band; });
    if (!by_segment)
        return parallel_for(units, [&](int64_t task) { BandOnHead<T>(a, bands[task % end.count], task / end.count).attend_to_all(); });

    // The thread that finishes a band's last segment merges them all, which saves a barrier.
    int *finished = static_cast<int *>(memset(filled, 0, units * sizeof(int)));
    parallel_for(end.segments_before * kv_heads, [&](int64_t task) {
        const int kv_head = task / end.segments_before, index = task % end.segments_before;
        const Band *band = bands;
        while (index >= band->segments_before + band->segments) band++;
        const auto results_of = [&](int segment) {
            return kept.from(kv_head * end.results_before + band->results_before + segment * band->count, padded);
        };
        BandOnHead<T> work(a, *band, kv_head);
        work.attend(index - band->segments_before, results_of(index - band->segments_before));
        if (__atomic_add_fetch(finished + kv_head * end.count + (band - bands), 1, __ATOMIC_ACQ_REL) == band->segments)
            work.finish(results_of);
    });
}

void attention(const Cache &cache, const Batch &batch, int layer, float scale, int window, const float *sinks,
               const float *queries, float *y) {
    with_cache_type(cache.dtype, [&]<class T>(T) { attend_in_bands<T>({cache, layer, window, scale, sinks, queries, y}, batch); });
}

}  // namespace
}  // namespace draftmesh
