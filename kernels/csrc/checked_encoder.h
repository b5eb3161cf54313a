// An encoder's kernels, as Python calls them, with their shapes checked.
#pragma once

#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "encoder.h"

namespace draftmesh {
namespace {

void checked_layer_norm(const Ops *ops, Rows x, Vector weight, Vector bias, float eps, Output y) {
    require_shape(x, x.count, weight.size, "x");
    require(bias.size == weight.size, "the bias must have the weight's size");
    require_shape(y, x.count, x.width, "y");
    ops->encoder->layer_norm(x.data, x.count, x.width, weight.data, bias.data, eps, y.data);
}

template <Ungated KIND> void checked_activate(const Ops *ops, Rows x, Output y) {
    require_shape(y, x.count, x.width, "y");
    ops->encoder->activate(KIND, x.data, x.count, x.width, y.data);
}

// y has the results of the rows from `first_row` on.
void checked_attend_all(const Ops *ops, Rows qkv, std::vector<int64_t> lengths, int heads, int kv_heads, float scale,
                        int64_t first_row, Output y) {
    require(0 < kv_heads && kv_heads <= heads && heads % kv_heads == 0, "the kv heads must divide the heads");
    const int64_t head_dim = y.width / heads, end_row = first_row + y.count;
    require_shape(y, y.count, heads * head_dim, "y");
    require_shape(qkv, qkv.count, (heads + 2 * int64_t(kv_heads)) * head_dim, "qkv");
    require(0 <= first_row && first_row <= qkv.count - y.count, "rows out of range");
    std::vector<QueryBlock> blocks;
    int64_t start = 0;
    for (const int64_t length : lengths) {
        require(0 <= length && length <= qkv.count - start, "the lengths must add up to the rows");
        const int64_t end = lesser(start + length, end_row);
        for (int64_t first = greater(start, first_row); first < end; first += BLOCK_QUERIES)
            blocks.push_back({start, length, first, lesser(BLOCK_QUERIES, end - first)});
        start += length;
    }
    require(start == qkv.count, "the lengths must add up to the rows");
    const PackedRows rows{qkv.data, y.data, first_row, heads, kv_heads, int(head_dim)};
    ops->encoder->attend_all(rows, blocks.data(), blocks.size(), scale);
}

}  // namespace
}  // namespace draftmesh
