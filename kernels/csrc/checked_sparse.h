// Sparse MLA as Python calls it. Every shape and slot that the kernels trust is checked here.
#pragma once

#include "checked_cache.h"

namespace draftmesh {
namespace {

void checked_choose_keys(const PagedAttention *pass, int layer, Rows queries, Rows weights, RowsOf<int32_t> slots) {
    const Cache &cache = pass->paged.cache;
    pass->paged.check(layer, true);
    require(weights.width > 0 && slots.width > 0, "there must be heads, and room for slots");
    const int heads = weights.width, size = queries.width / heads;
    require(0 < size && size <= cache.head_dim, "an index key must lie within the cached key");
    require_shape(queries, pass->rows, heads * size, "queries");
    require_shape(weights, pass->rows, heads, "weights");
    require_shape(slots, pass->rows, slots.width, "slots");
    pass->paged.ops.choose_keys(cache, pass->batch(), layer,
                                {queries.data, weights.data, slots.data, heads, size, int(slots.width)});
}

void checked_attend_chosen(const PagedAttention *pass, int layer, Rows queries, RowsOf<const int32_t> slots, float scale,
                           Output y) {
    const Cache &cache = pass->paged.cache;
    pass->paged.check(layer, true);
    const int size = queries.width / cache.heads;
    require(0 < size && size <= cache.head_dim && scale > 0, "a query must fit the cached key, and scale be positive");
    require_shape(queries, pass->rows, cache.heads * size, "queries");
    require_shape(slots, pass->rows, std::max<int64_t>(1, slots.width), "slots");
    require_shape(y, pass->rows, cache.heads * cache.latent, "y");
    for (const Span &span : pass->spans)
        for (int row = span.first_row; row < span.first_row + span.end - span.start; row++)
            require(slots[row][0] >= 0 && *std::max_element(slots[row], slots[row + 1]) < span.end,
                    "each row needs slots within its span's");
    if (pass->rows)
        pass->paged.ops.attend_chosen(cache, pass->batch(), layer, scale,
                                      {queries.data, slots.data, size, int(slots.width)}, y.data);
}

}  // namespace
}  // namespace draftmesh
