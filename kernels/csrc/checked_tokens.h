// Filters, logprobs and the elementary functions, as Python calls them, with their shapes checked.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "elementary.h"
#include "sample.h"
#include "threads.h"

namespace draftmesh {
namespace {

void checked_filter(std::vector<int64_t> rows, std::vector<std::tuple<double, double, int64_t, double>> settings,
                    Output logits) {
    require(rows.size() == settings.size(), "each row needs a filter");
    for (int64_t row : rows) require(0 <= row && row < logits.count, "row out of range");
    std::vector<Filter> filters;
    for (const auto &[temperature, min_p, top_k, top_p] : settings) {
        require(0 <= top_k && top_k <= logits.width, "top_k out of range");
        filters.push_back({temperature, min_p, top_k, top_p});
    }
    parallel_for(rows.size(), [&](int64_t i) { filter(logits[rows[i]], logits.width, filters[i]); });
}

void checked_logprobs(Rows logits, bool raw, RowsOf<int64_t> ids, RowsOf<int64_t> ranks, Output values) {
    const int64_t rows = logits.count, count = ids.width - 1;
    require(0 <= count && count <= logits.width, "there must not be more alternatives than logits");
    require_shape(ids, rows, count + 1, "ids");
    require_shape(ranks, rows, 1, "ranks");
    require_shape(values, rows, count + 1, "values");
    for (int64_t row = 0; row < rows; row++) require(0 <= *ids[row] && *ids[row] < logits.width, "token out of range");
    parallel_for(rows, [&](int64_t row) {
        *ranks[row] = logprobs(logits[row], logits.width, raw, count, ids[row], values[row]);
    });
}

// In place.
template <double (*FUNCTION)(double)> void elementwise(RowsOf<double> x) {
    for (int64_t i = 0; i < x.count * x.width; i++) x.data[i] = FUNCTION(x.data[i]);
}

}  // namespace
}  // namespace draftmesh
