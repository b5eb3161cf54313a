// Moves keys and values into and out of the cache layouts that ops.h describes.
#include "ops.h"
#include "threads.h"

namespace draftmesh {
namespace {

// rotation is [cos, sin], each of head_dim / 2; element i turns with element i + head_dim / 2.
template <class Put> void rotate_with(const float *x, const float *rotation, int head_dim, Put put) {
    const int half = head_dim / 2;
    for (int i = 0; i < half; i++) put(i, x[i] * rotation[i] - x[i + half] * rotation[i + half]);
    for (int i = 0; i < half; i++) put(i + half, x[i + half] * rotation[i] + x[i] * rotation[i + half]);
}

// One token's key and value for one kv head.
template <class T> class Slot {
  public:
    Slot(const Cache &c, const int32_t *blocks, int slot, int layer, int kv_head)
        : block_size(c.block_size), offset(slot % c.block_size),
          keys(keys_of<T>(c, blocks[slot / c.block_size], layer, kv_head)),
          values(values_of<T>(c, blocks[slot / c.block_size], layer, kv_head) + offset * c.head_dim) {}

    T &key(int i) const { return keys[panel_index<T>(i, offset, block_size)]; }
    T &value(int i) const { return values[i]; }

  private:
    int64_t block_size, offset;
    T *keys, *values;
};

}  // namespace

void rotate(const float *x, const float *rotation, int size, float *y) {
    rotate_with(x, rotation, size, [&](int i, float value) { y[i] = value; });
}

void rope_and_store(const Cache &c, const Batch &batch, int layer, const float *qkv,
                    const float *rotations, float *queries) {
    const int64_t dim = c.head_dim, group = c.heads / c.kv_heads;
    with_cache_type(c.dtype, [&]<class T>(T) {
        parallel_for(int64_t(c.kv_heads) * batch.span_count, [&](int64_t task) {
            const int kv_head = task / batch.span_count;
            const Span &span = batch.spans[task % batch.span_count];
            for (int s = span.start; s < span.end; s++) {
                const int64_t row = span.first_row + s - span.start;
                const float *in = qkv + row * (c.heads + 2 * c.kv_heads) * dim;
                const float *rotation = rotations + row * dim;
                for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
                    rotate(in + head * dim, rotation, dim, queries + (row * c.heads + head) * dim);
                const float *key = in + (c.heads + kv_head) * dim, *value = key + c.kv_heads * dim;
                const Slot<T> slot(c, span.blocks, s, layer, kv_head);
                rotate_with(key, rotation, dim, [&](int i, float x) { narrow(x, slot.key(i)); });
                for (int i = 0; i < dim; i++) narrow(value[i], slot.value(i));
            }
        });
    });
}

void store_latents(const Cache &c, const Batch &batch, int layer, const float *keys) {
    with_cache_type(c.dtype, [&]<class T>(T) {
        for (const Span *span = batch.spans; span < batch.spans + batch.span_count; span++)
            for (int s = span->start; s < span->end; s++, keys += c.head_dim) {
                T *slot = latent_of<T>(c, span->blocks, layer, s);
                for (int i = 0; i < c.head_dim; i++) narrow(keys[i], slot[i]);
            }
    });
}

void load_latents(const Cache &c, const int32_t *blocks, int layer, int start, int end, float *keys) {
    with_cache_type(c.dtype, [&]<class T>(T) {
        for (int s = start; s < end; s++, keys += c.head_dim) {
            const T *slot = latent_of<T>(c, blocks, layer, s);
            for (int i = 0; i < c.head_dim; i++) keys[i] = widen(slot[i]);
        }
    });
}

void move_slot(const Cache &c, const int32_t *blocks, int from, int to) {
    with_cache_type(c.dtype, [&]<class T>(T) {
        parallel_for(c.layers, [&](int64_t layer) {
            if (c.latent) {
                memmove(latent_of<T>(c, blocks, layer, to), latent_of<T>(c, blocks, layer, from),
                        c.head_dim * sizeof(T));
                return;
            }
            for (int kv_head = 0; kv_head < c.kv_heads; kv_head++) {
                const Slot<T> source(c, blocks, from, layer, kv_head), target(c, blocks, to, layer, kv_head);
                for (int i = 0; i < c.head_dim; i++) {
                    target.key(i) = source.key(i);
                    target.value(i) = source.value(i);
                }
            }
        });
    });
}

}  // namespace draftmesh
