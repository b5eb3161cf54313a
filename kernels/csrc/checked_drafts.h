// Steps of a round that take one call here, and several of torch's. Between two passes the caches
// are cold, and each of those costs tens of microseconds.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "arrays.h"
#include "elementary.h"
#include "ops.h"
#include "sample.h"
#include "threads.h"

namespace draftmesh {
namespace {

void look_up(Rows table, std::vector<int64_t> rows, Output y) {
    require_shape(y, rows.size(), table.width, "y");
    for (int64_t row : rows) require(0 <= row && row < table.count, "row out of range");
    for (size_t i = 0; i < rows.size(); i++) std::copy_n(table[rows[i]], table.width, y[i]);
}

std::vector<double> gumbel_of(uint64_t key, const std::vector<uint64_t> &tokens) {
    std::vector<double> values;
    for (uint64_t token : tokens) values.push_back(noise(key, token));
    return values;
}

using Choices = std::pair<std::vector<int64_t>, std::vector<double>>;

// See Kernels.choices.
std::vector<Choices> choices(Array<const float, nb::ndim<2>> given, std::vector<int64_t> rows,
                             std::vector<double> temperatures, std::vector<uint64_t> keys, int count,
                             double sharpness) {
    const Rows logits{given.data(), int64_t(given.shape(0)), int64_t(given.shape(1))};
    require(0 < count && count <= logits.width, "count must be from 1 to the number of logits");
    require(temperatures.size() == rows.size() && keys.size() == rows.size(), "each row needs a temperature and a key");
    for (int64_t row : rows) require(0 <= row && row < logits.count, "row out of range");
    for (double temperature : temperatures) require(temperature >= 0, "temperature must not be negative");
    nb::gil_scoped_release unlocked;
    std::vector<Choices> all(rows.size(), {std::vector<int64_t>(count), std::vector<double>(count)});
    parallel_for(rows.size(), [&](int64_t i) {
        auto &[ids, shares] = all[i];
        std::vector<float> scores(count);
        sample(logits[rows[i]], logits.width, temperatures[i], keys[i], count, ids.data(), scores.data());
        if (!std::isfinite(scores[0])) return;
        double total = 0;
        for (int n = 0; n < count; n++) total += shares[n] = elementary::exp(sharpness * (double(scores[n]) - scores[0]));
        for (double &share : shares) share /= total;
    });
    return all;
}

float dot(const float *a, const float *b, int64_t size) {
    typedef float Quad __attribute__((vector_size(16)));
    const auto quad = [](const float *from) { return Quad{from[0], from[1], from[2], from[3]}; };
    Quad sums[4] = {};
    int64_t i = 0;
    for (; i + 16 <= size; i += 16)
        for (int n = 0; n < 4; n++) sums[n] += quad(a + i + 4 * n) * quad(b + i + 4 * n);
    const Quad four = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    float sum = (four[0] + four[1]) + (four[2] + four[3]);
    for (; i < size; i++) sum += a[i] * b[i];
    return sum;
}

// Writes `count` rows of y from `first` on. Each starts with its `common` logits. Token i's logit is
// x . weights[i], and all others are minus infinity.
void shortlist_logits(Rows x, Rows common, int64_t first, int64_t count, std::vector<int64_t> tokens, Rows weights,
                      Output y) {
    constexpr int64_t TOKENS_A_TASK = 32;
    const int64_t size = tokens.size();
    require_shape(common, x.count, std::min(common.width, y.width), "common");
    require_shape(weights, std::max(weights.count, size), x.width, "weights");
    require_shape(y, x.count, y.width, "y");
    require(0 <= first && 0 <= count && first + count <= x.count, "rows out of range");
    for (int64_t token : tokens) require(0 <= token && token < y.width, "token out of range");
    parallel_for(count, [&](int64_t i) {
        std::fill(std::copy_n(common[first + i], common.width, y[first + i]), y[first + i + 1], -INFINITY);
    });
    parallel_for((size + TOKENS_A_TASK - 1) / TOKENS_A_TASK, [&](int64_t task) {
        for (int64_t i = task * TOKENS_A_TASK; i < std::min(size, (task + 1) * TOKENS_A_TASK); i++)
            for (int64_t row = first; row < first + count; row++) y[row][tokens[i]] = dot(x[row], weights[i], x.width);
    });
}

}  // namespace
}  // namespace draftmesh
