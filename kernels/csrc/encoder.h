// The kernels that only encoders use; see ops.h for what may be in here.
#pragma once

#include "ops.h"

namespace draftmesh {

enum class Ungated { gelu_erf, gelu_tanh, relu2, tanh };

// Queries of one sequence that read its keys together. All are rows of qkv.
struct QueryBlock {
    int64_t first_key, keys, first, count;
};

constexpr int BLOCK_QUERIES = 8 * LANES;  // at most

// qkv is [rows][heads + 2 * kv_heads][head_dim]. y is [queries][heads][head_dim], from `first_row` on.
struct PackedRows {
    const float *qkv;
    float *y;
    int64_t first_row;
    int heads, kv_heads, head_dim;
};

struct EncoderOps {
    void (*layer_norm)(const float *x, int64_t rows, int64_t size, const float *weight, const float *bias, float eps,
                       float *y);
    void (*activate)(Ungated, const float *x, int64_t rows, int64_t size, float *y);
    void (*attend_all)(const PackedRows &, const QueryBlock *, int64_t count, float scale);
};

}  // namespace draftmesh
