// What the bindings and the recurrent layers' kernels agree on. The rules of ops.h hold here too.
// Mamba-2 is a gated delta net that adds each value as it is, so both have these kernels.
#pragma once

#include "ops.h"

namespace draftmesh {

// See draftmesh_kernels.StateShape. A slot is [layer][each value head's state, then the history].
// A head's state is cut into strips of columns, each [key_dim][its columns]. The history is the
// convolution's last conv_width - 1 inputs, oldest first.
struct StateShape {
    int layers, key_heads, value_heads, key_dim, value_dim, conv_width;
    bool delta_rule;
};

// See draftmesh_kernels.DeltaNetWeights and MambaWeights. Those of the other kind are null.
struct DeltaNetWeights {
    const float *convolution, *rates, *step_bias, *norm;
    float eps;
    const float *convolution_bias, *skip;
};

// One sequence's rows in a pass. The first `settled` advance its slot. The others leave it alone,
// and are saved as [row][layer][the convolution's input, then a step for each value head].
struct StateSpan {
    float *slot, *saved;
    const int32_t *parents;  // the row before each row; -1 for the slot's last token
    const int32_t *buffers;  // the scratch state in which each unsettled row is computed
    int first_row, rows, settled, buffer_count;
    bool fresh;  // it starts from zeros
};

// Saved rows by which a slot advances.
struct StatePath {
    float *slot;
    const float *saved;
    const int32_t *rows;
    int count;
};

struct DeltaNetOps {
    void (*forward)(const StateShape &, const StateSpan *, int count, int layer, const DeltaNetWeights &,
                    const float *x, float *y);
    void (*commit)(const StateShape &, const StatePath *, int count);
    void (*sigmoid_gate)(const float *x, const float *gates, int64_t rows, int64_t size, bool one_gate, float *y);
};

namespace {

// Sizes, in floats.
inline int64_t values_size(const StateShape &s) { return int64_t(s.value_heads) * s.value_dim; }
inline int64_t channels(const StateShape &s) { return 2 * int64_t(s.key_heads) * s.key_dim + values_size(s); }
inline int64_t input_size(const StateShape &s) { return channels(s) + values_size(s) + (1 + s.delta_rule) * s.value_heads; }
inline int64_t layer_size(const StateShape &s) { return values_size(s) * s.key_dim + (s.conv_width - 1) * channels(s); }
// A step is what a token does to one head: its query, key and value, then its decay and beta.
inline int64_t step_size(const StateShape &s) { return round_up(2 * s.key_dim + s.value_dim + 2, LANES); }
inline int64_t saved_size(const StateShape &s) { return channels(s) + s.value_heads * step_size(s); }

}  // namespace
}  // namespace draftmesh
