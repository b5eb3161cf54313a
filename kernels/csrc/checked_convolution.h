// DFlash 2's convolution over the rows of a draft block. One build of it serves every back end.
#pragma once

#include <algorithm>

#include "arrays.h"
#include "threads.h"

namespace draftmesh {
namespace {

// See `Kernels.convolve_blocks`. Each product is rounded, and the taps are added in order.
void convolve_blocks(Rows x, RowsOf<const int32_t> places, Vector base, Rows deltas, std::optional<Rows> residual,
                     Output y) {
    require(x.width > 0 && base.size > 0 && base.size % x.width == 0, "base must have whole taps");
    const int64_t taps = base.size / x.width, groups = deltas.width / taps;
    require(groups > 0 && x.width % groups == 0, "the groups must be of one size");
    const int64_t size = x.width / groups;
    require_shape(deltas, x.count, taps * groups, "deltas");
    require_shape(places, x.count, 1, "places");
    require_shape(y, x.count, x.width, "y");
    if (residual) require_shape(*residual, x.count, x.width, "residual");
    parallel_for(x.count, [&](int64_t row) {
        float *sum = y[row];
        std::fill_n(sum, x.width, 0.f);
        for (int64_t tap = 0; tap < taps && tap <= row && tap <= places.data[row]; tap++) {
            const float *in = x[row - tap], *weights = base.data + tap * x.width;
            for (int64_t group = 0; group < groups; group++) {
                const float delta = deltas[row][tap * groups + group];
                for (int64_t i = group * size; i < (group + 1) * size; i++) sum[i] += (weights[i] + delta) * in[i];
            }
        }
        for (int64_t i = 0; residual && i < x.width; i++) sum[i] += (*residual)[row][i];
    });
}

}  // namespace
}  // namespace draftmesh
