// The rows that a linear layer reads and writes, whatever its weights are.
#pragma once

#include "vec.h"

namespace draftmesh {
namespace {

INLINE int64_t row_at(const Groups &in, int64_t i) { return in.order ? in.order[i] : i; }
INLINE int64_t input_at(const Groups &in, int64_t i) { return uint32_t(row_at(in, i)) / uint32_t(in.results_of_input); }
INLINE int64_t rows_of(const Groups &in) { return in.groups[in.count - 1].first + in.groups[in.count - 1].count; }

template <int COUNT> INLINE void prefetch_floats(const float *first) {
    UNROLLED for (int i = 0; i < COUNT / LANES; i++) prefetch((const void *)(uintptr_t(first) + 64 * i));
}

template <int COUNT> INLINE void prefetch_results(const Product &product, int64_t row, int64_t column) {
    prefetch_floats<COUNT>(product.y + row * product.stride + column);
    if (product.residual) prefetch_floats<COUNT>(product.residual + row * product.stride + column);
}

// `left` outputs exist from this column on.
INLINE void store_result(const Product &product, int64_t row, int64_t column, Vec sum, int64_t left) {
    const int64_t at = row * product.stride + column;
    if (product.bias) sum = sum + load(product.bias + column, left);
    if (product.residual) sum = sum + load(product.residual + at, left);
    store(product.y + at, sum, left);
}

}  // namespace
}  // namespace draftmesh
