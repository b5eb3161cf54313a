// The kernels that take each row on its own, as Python calls them, with their shapes checked.
#pragma once

#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "ops.h"
#include "threads.h"

namespace draftmesh {
namespace {

void checked_rms_norm(const Ops *ops, Rows x, Vector weight, float eps, Output y) {
    require_shape(x, x.count, weight.size, "x");
    require_shape(y, x.count, weight.size, "y");
    ops->rms_norm(x.data, x.count, x.width, weight.data, eps, y.data);
}

template <Activation ACTIVATION> void checked_gated(const Ops *ops, Rows x, Output y) {
    require_shape(x, y.count, 2 * y.width, "x");
    ops->gated(ACTIVATION, x.data, y.count, y.width, y.data);
}

void checked_gated_clamped(const Ops *ops, Rows x, float alpha, float limit, Output y) {
    require_shape(x, y.count, 2 * y.width, "x");
    ops->gated_clamped(x.data, y.count, y.width, alpha, limit, y.data);
}

void checked_soft_cap(const Ops *ops, Rows x, float cap, Output y) {
    require_shape(y, x.count, x.width, "y");
    ops->soft_cap(x.data, x.count, x.width, cap, y.data);
}

void scale_add(const Ops *ops, Rows x, float factor, std::optional<Rows> residual, Output y) {
    require_shape(y, x.count, x.width, "y");
    if (residual) require_shape(*residual, x.count, x.width, "residual");
    ops->scale_add(x.data, x.count * x.width, factor, residual ? residual->data : nullptr, y.data);
}

// `count` columns of x from `from` on, to y's from `to` on.
void copy_columns(Rows x, int64_t from, int64_t count, int64_t to, Output y) {
    require(x.count == y.count, "x and y must have as many rows");
    require(from >= 0 && to >= 0 && count >= 0 && count <= x.width - from && count <= y.width - to,
            "columns out of range");
    for (int64_t row = 0; row < x.count; row++) memcpy(y[row] + to, x[row] + from, count * sizeof(float));
}

// x has the same number of heads for each row of rotations.
void checked_rotate(Rows x, Rows rotations, Output y) {
    const int64_t heads = rotations.count ? x.count / rotations.count : 0;
    require(x.width % 2 == 0, "a head's size must be even");
    require_shape(x, rotations.count * heads, rotations.width, "x");
    require_shape(y, x.count, x.width, "y");
    for (int64_t row = 0; row < x.count; row++) rotate(x[row], rotations[row / heads], x.width, y[row]);
}

// x has a row for each weight. They are added in order, and the residual last.
void weighted_sum(const Ops *ops, Rows x, Rows weights, std::optional<Rows> residual, Output y) {
    require(weights.width > 0, "there must be weights");
    require_shape(x, weights.count * weights.width, y.width, "x");
    require_shape(y, weights.count, x.width, "y");
    if (residual) require_shape(*residual, y.count, y.width, "residual");
    parallel_for(y.count, [&](int64_t row) {
        float *sum = y[row];
        for (int64_t k = 0; k < weights.width; k++)
            ops->scale_add(x[row * weights.width + k], y.width, weights[row][k], k ? sum : nullptr, sum);
        for (int64_t i = 0; residual && i < y.width; i++) sum[i] += (*residual)[row][i];
    });
}

// Row i becomes `x[i] * scales[e] + biases[e]` for e = which[i], or zeros if there is no such expert.
void scale_add_chosen(const Ops *ops, Rows x, RowsOf<const int32_t> which, Vector scales,
                      std::optional<Vector> biases, Output y) {
    require_shape(x, which.count * which.width, y.width, "x");
    require_shape(y, x.count, x.width, "y");
    require(!biases || biases->size == scales.size * x.width, "biases must have a row for each scale");
    parallel_for(x.count, [&](int64_t row) {
        const int64_t expert = which.data[row];
        if (expert < 0 || expert >= scales.size) return void(memset(y[row], 0, y.width * sizeof(float)));
        ops->scale_add(x[row], x.width, scales.data[expert], biases ? biases->data + expert * x.width : nullptr, y[row]);
    });
}

void checked_route(Rows logits, Vector bias, int top_k, int groups, int top_groups, bool sigmoid, bool normalize,
                   float scale, RowsOf<int32_t> experts, Output weights) {
    const int64_t rows = logits.count, count = bias.size;
    require_shape(logits, rows, count, "logits");
    require(0 < top_groups && top_groups <= groups && count % groups == 0 && 0 < top_k &&
                top_k <= count / groups * top_groups,
            "the open groups must hold top_k experts");
    require_shape(experts, rows, top_k, "experts");
    require_shape(weights, rows, top_k, "weights");
    const Routing routing{int(count), top_k, groups, top_groups, sigmoid, normalize, scale};
    parallel_for(rows, [&](int64_t row) { route(routing, logits[row], bias.data, experts[row], weights[row]); });
}

void checked_sample(Rows logits, std::vector<double> temperatures, std::vector<uint64_t> keys, RowsOf<int64_t> ids,
                    Output scores) {
    const int64_t rows = logits.count, count = ids.width;
    require(0 < count && count <= logits.width, "count must be from 1 to the number of logits");
    require(int64_t(temperatures.size()) == rows && int64_t(keys.size()) == rows,
            "each row needs a temperature and a key");
    for (double temperature : temperatures) require(temperature >= 0, "temperature must not be negative");
    require_shape(ids, rows, count, "ids");
    require_shape(scores, rows, count, "scores");
    parallel_for(rows, [&](int64_t row) {
        sample(logits[row], logits.width, temperatures[row], keys[row], count, ids[row], scores[row]);
    });
}

}  // namespace
}  // namespace draftmesh
