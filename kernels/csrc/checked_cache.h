// Attention as Python calls it. Every shape, block id and parent that the kernels trust is checked here.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"
#include "ops.h"

namespace draftmesh {
namespace {

using Ids = std::vector<int32_t>;

constexpr int32_t MAX_SLOTS = 1 << 24;

struct PagedCache {
    using Blocks = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;

    PagedCache(const Ops &ops, Blocks memory, int element_bytes, int layers, int heads, int kv_heads,
               int head_dim, int block_size, int latent, int first_slot)
        : ops(ops), memory(memory) {
        require(std::min({layers, heads, kv_heads, head_dim, block_size}) > 0, "sizes must be positive");
        require(heads % kv_heads == 0, "heads must be a multiple of kv_heads");
        require(latent || head_dim % 2 == 0, "head_dim must be even");
        require(latent == 0 || (0 < latent && latent <= head_dim && kv_heads == 1),
                "a latent must lie within the one kv head");
        require(first_slot >= 0, "first_slot must not be negative");
        require(element_bytes == 1 || element_bytes == 2 || element_bytes == 4, "no such element type");
        const int64_t values = int64_t(latent ? 1 : 2) * layers * kv_heads * head_dim * block_size;
        require(int64_t(memory.shape(1)) == values * element_bytes, "memory must have a block in each row");
        require(memory.stride(1) == 1, "a block's bytes must be contiguous");
        const DType dtype = element_bytes == 1 ? DType::fp8 : element_bytes == 2 ? DType::bfloat16 : DType::float32;
        cache = {reinterpret_cast<char *>(memory.data()), dtype, int64_t(memory.shape(0)), memory.stride(0),
                 layers, heads, kv_heads, head_dim, block_size, latent, first_slot};
    }

    void check(int layer, bool latent) const {
        require(0 <= layer && layer < cache.layers, "layer out of range");
        require(latent == (cache.latent > 0), "the cache is of the other kind");
    }

    void check(const Ids &blocks, int64_t slots) const {
        require(slots <= MAX_SLOTS, "too many slots");
        require(slots <= int64_t(blocks.size()) * cache.block_size, "too few blocks for the slots");
        for (int32_t block : blocks) require(0 <= block && block < cache.blocks, "block id out of range");
    }

    void move(const Ids &blocks, int from, int to) const {
        require(std::min(from, to) >= 0, "slots must not be negative");
        check(blocks, int64_t(std::max(from, to)) + 1);
        move_slot(cache, blocks.data(), from, to);
    }

    const Ops &ops;
    Blocks memory;
    Cache cache;
};

struct PagedAttention : Prepared {
    using Spans = std::vector<std::tuple<Ids, int, int, Ids, int>>;  // blocks, start, end, parents, dropped

    PagedAttention(const PagedCache &paged, Spans given)
        : paged(paged), owned(std::move(given)), depths(owned.size()) {
        const Cache &cache = paged.cache;
        for (const auto &[blocks, start, end, parents, dropped] : owned) {
            require(cache.first_slot <= start && start < end, "a span needs first_slot <= start < end");
            require(int64_t(parents.size()) < end - cache.first_slot, "a tree needs a trunk");
            require(0 <= dropped && dropped <= MAX_SLOTS, "dropped tokens out of range");
            Ids &its = depths[spans.size()];
            for (int parent : parents) {
                require(-1 <= parent && parent < int(its.size()), "a parent must precede its child");
                its.push_back(parent < 0 ? 0 : its[parent] + 1);
            }
            paged.check(blocks, end);
            spans.push_back({blocks.data(), parents.data(), its.data(), rows, start, end, end - int(parents.size()), dropped});
            rows += end - start;
        }
    }

    PagedAttention(const PagedAttention &) = delete;  // spans point into the members

    Batch batch() const { return {spans.data(), int(spans.size())}; }

    const PagedCache &paged;
    Spans owned;
    std::vector<Ids> depths;
    std::vector<Span> spans;
    int rows = 0;
};

void checked_rope_and_store(const PagedAttention *pass, int layer, Rows qkv, Rows rotations, Output queries) {
    const Cache &cache = pass->paged.cache;
    pass->paged.check(layer, false);
    require_shape(queries, pass->rows, cache.heads * cache.head_dim, "queries");
    require_shape(qkv, pass->rows, (cache.heads + 2 * cache.kv_heads) * cache.head_dim, "qkv");
    require_shape(rotations, pass->rows, cache.head_dim, "rotations");
    rope_and_store(cache, pass->batch(), layer, qkv.data, rotations.data, queries.data);
}

void checked_store_latents(const PagedAttention *pass, int layer, Rows keys) {
    pass->paged.check(layer, true);
    require_shape(keys, pass->rows, pass->paged.cache.head_dim, "keys");
    store_latents(pass->paged.cache, pass->batch(), layer, keys.data);
}

void checked_load_latents(const PagedCache *paged, int layer, Ids blocks, int start, int end, Output y) {
    paged->check(layer, true);
    require(0 <= start && start <= end, "slots need 0 <= start <= end");
    paged->check(blocks, end);
    require_shape(y, end - start, paged->cache.head_dim, "y");
    load_latents(paged->cache, blocks.data(), layer, start, end, y.data);
}

void checked_attend(const PagedAttention *pass, int layer, Rows queries, float scale, std::optional<int> window,
                    std::optional<Vector> sinks, Output y) {
    const Cache &cache = pass->paged.cache;
    const Ops &ops = pass->paged.ops;
    pass->paged.check(layer, cache.latent && !window && !sinks);
    require_shape(queries, pass->rows, cache.heads * cache.head_dim, "queries");
    require_shape(y, pass->rows, cache.heads * (cache.latent ? cache.latent : cache.head_dim), "y");
    require(window.value_or(1) > 0 && scale > 0, "window and scale must be positive");
    require(!sinks || sinks->size == cache.heads, "sinks must have one value a head");
    if (cache.latent) return ops.latent_attention(cache, pass->batch(), layer, scale, queries.data, y.data);
    ops.attention(cache, pass->batch(), layer, scale, window.value_or(MAX_SLOTS), sinks ? sinks->data : nullptr,
                  queries.data, y.data);
}

// queries and y are [rows, heads, size]; keys and values are [heads, count, size]; lse is [rows, heads].
void checked_attend_piece(const Ops *ops, Rows queries, Rows keys, Rows values, float scale, bool causal, Output y,
                          Output lse) {
    const int rows = lse.count, heads = lse.width, count = heads ? keys.count / heads : 0;
    require(count > 0, "there must be keys");
    require_shape(queries, rows * heads, keys.width, "queries");
    require_shape(keys, heads * count, keys.width, "keys");
    require_shape(values, heads * count, values.width, "values");
    require_shape(y, rows * heads, values.width, "y");
    ops->attend_piece({queries.data, keys.data, values.data, y.data, lse.data, rows, count, heads, int(keys.width),
                       int(values.width), causal},
                      scale);
}

}  // namespace
}  // namespace draftmesh
