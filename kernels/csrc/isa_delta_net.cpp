// The recurrent layers of one instruction set; see isa.cpp. Every token goes through `advance`, in
// prefill, in a tree and in a commit, so a state's bits depend only on the tokens before it.
#include "delta_net.h"
#include "elementary.h"
#include "threads.h"
#include "vec.h"

namespace draftmesh {
namespace {

// A state's columns are independent. A strip of them has the same layout on every instruction set.
// SIDE strips advance together, and stay in the L1 cache over a tile of rows.
constexpr int STRIP_VECS = 2, STRIP = STRIP_VECS * LANES, SIDE = WIDTH == 16 ? 2 : 1, TILE = 32;
constexpr float L2_EPS = 1e-6f;

INLINE Vec sigmoid_times(Vec gate, Vec x) { return x / (splat(1) + exp(splat(0) - gate)); }

float sum_of_squares(const float *x, int size) {
    Vec squares = splat(0);
    for (int i = 0; i < size; i += LANES) {
        const Vec v = load(x + i, size - i);
        squares = fma(v, v, squares);
    }
    return total(squares);
}

// Calls body(first column, columns) for SIDE strips, for one, or for a last one of up to LANES.
template <class Body> INLINE void for_strips(const StateShape &s, Body body) {
    for (int first = 0, count; first < s.value_dim; first += count) {
        const int left = s.value_dim - first;
        count = left >= SIDE * STRIP ? SIDE * STRIP : left >= STRIP ? STRIP : lesser(LANES, left);
        body(first, count);
    }
}

// state = decay * state + key (beta * (value - decay * key . state)), and y = query . state.
// Without the delta rule, nothing is taken from the value. Each strip has `count` columns.
template <int VECS>
INLINE void advance_columns(const StateShape &s, const float *query, const float *value, Vec decay, Vec beta,
                            int count, const float *from, float *to, float *y) {
    const int key_dim = s.key_dim;
    const float *key = query + key_dim;
    const auto at = [&](int i, int v) { return (v / STRIP_VECS * int64_t(key_dim) + i) * count + v % STRIP_VECS * LANES; };
    Vec sums[VECS], deltas[VECS];
    UNROLLED for (int v = 0; v < VECS; v++) sums[v] = splat(0);
    for (int i = 0; i < (s.delta_rule ? key_dim : 0); i++)
        UNROLLED for (int v = 0; v < VECS; v++)
            sums[v] = fma(load(from + at(i, v), count), splat(key[i]), sums[v]);
    UNROLLED for (int v = 0; v < VECS; v++) {
        deltas[v] = fma(splat(0) - decay, sums[v], load(value + v * LANES, count)) * beta;
        sums[v] = splat(0);
    }
    for (int i = 0; i < key_dim; i++) {
        const Vec k = splat(key[i]), q = splat(query[i]);
        Vec state[VECS];  // all are read first: strips lie a multiple of 4 KiB apart, so a store would stall the next load
        UNROLLED for (int v = 0; v < VECS; v++) state[v] = fma(k, deltas[v], decay * load(from + at(i, v), count));
        UNROLLED for (int v = 0; v < VECS; v++) {
            store(to + at(i, v), state[v], count);
            sums[v] = fma(state[v], q, sums[v]);
        }
    }
    UNROLLED for (int v = 0; v < VECS; v++) store(y + v * LANES, sums[v], count);
}

// One token on the strips of `count` columns from `first` on. `to` may be `from`.
void advance(const StateShape &s, const float *step, int first, int count, const float *from, float *to, float *y) {
    const float *values = step + 2 * s.key_dim;
    const Vec decay = splat(values[s.value_dim]), beta = splat(values[s.value_dim + 1]);
    if (count == SIDE * STRIP) advance_columns<SIDE * STRIP_VECS>(s, step, values + first, decay, beta, STRIP, from, to, y);
    else if (count == STRIP) advance_columns<STRIP_VECS>(s, step, values + first, decay, beta, STRIP, from, to, y);
    else advance_columns<1>(s, step, values + first, decay, beta, count, from, to, y);
}

float *state_of(const StateShape &s, float *slot, int layer, int head) {
    return slot + layer * layer_size(s) + int64_t(head) * s.key_dim * s.value_dim;
}

float *history_of(const StateShape &s, float *slot, int layer) { return state_of(s, slot, layer, s.value_heads); }

template <class T> T *saved_row(const StateShape &s, T *saved, int row, int layer) {
    return saved + (int64_t(row) * s.layers + layer) * saved_size(s);
}

// Appends `count` inputs, which input_of(i) gives, to a history.
template <class InputOf> void shift(const StateShape &s, float *history, int count, InputOf input_of) {
    const int length = s.conv_width - 1;
    for (int i = 0; count && i < length; i++) {
        const float *from = i + count < length ? history + (i + count) * channels(s) : input_of(i + count - length);
        memcpy(history + i * channels(s), from, channels(s) * sizeof(float));
    }
}

// One value head of one span, in one layer.
struct HeadTask {
    const StateShape &s;
    const StateSpan &span;
    const DeltaNetWeights &weights;
    int layer, head;
    const float *x;  // the span's rows
    float *y;

    const float *input(int row) const { return x + row * input_size(s); }
    float *output(int row) const { return y + row * values_size(s) + head * s.value_dim; }

    // SiLU of the convolution over a row's path, for `size` channels from `first` on.
    void convolve(int row, int64_t first, int size, float *out) const {
        const float *history_end = history_of(s, span.slot, layer) + (s.conv_width - 1) * channels(s);
        const float *so_far = weights.convolution_bias ? weights.convolution_bias + first : nullptr;
        for (int tap = s.conv_width - 1; tap >= 0; tap--) {
            const float *in = (row < 0 ? history_end + row * channels(s) : input(row)) + first;
            const float *weight = weights.convolution + tap * channels(s) + first;
            for (int i = 0; i < size; i += LANES) {
                const Vec before = so_far ? load(so_far + i, size - i) : splat(0);
                const Vec sum = fma(load(in + i, size - i), load(weight + i, size - i), before);
                store(out + i, tap ? sum : sigmoid_times(sum, sum), size - i);
            }
            so_far = out;
            row = row < 0 ? row - 1 : span.parents[row];
        }
    }

    void normalize(float *v, float length) const {
        const Vec scale = splat(length / __builtin_sqrtf(sum_of_squares(v, s.key_dim) + L2_EPS));
        for (int i = 0; i < s.key_dim; i += LANES) store(v + i, load(v + i, s.key_dim - i) * scale, s.key_dim - i);
    }

    void prepare(int row, float *step) const {
        const int64_t keys = int64_t(s.key_heads) * s.key_dim, own = head / (s.value_heads / s.key_heads) * s.key_dim;
        float *key = step + s.key_dim, *value = key + s.key_dim;
        convolve(row, own, s.key_dim, step);
        convolve(row, keys + own, s.key_dim, key);
        convolve(row, 2 * keys + head * s.value_dim, s.value_dim, value);
        const float *own_step = input(row + 1) - s.value_heads + head;
        const double a = *own_step + weights.step_bias[head];
        const double length = a > 30 ? a : elementary::log1p(elementary::exp(a)), exponent = -weights.rates[head] * length;
        value[s.value_dim] = exponent < -64 ? 0 : elementary::exp(exponent);
        value[s.value_dim + 1] = s.delta_rule ? 1 / (1 + elementary::exp(-double(own_step[-s.value_heads]))) : length;
        if (!s.delta_rule) return;
        normalize(step, 1 / __builtin_sqrtf(s.key_dim));
        normalize(key, 1);
    }

    // SiLU of a row's gate, times the RMS norm of its result; in Mamba-2, times its result and its skipped value.
    void finish(int row, const float *step) const {
        const int size = s.value_dim;
        const float *gates = input(row) + channels(s) + head * size;
        float *out = output(row);
        const float *value = step + 2 * s.key_dim;
        const Vec scale = splat(s.delta_rule ? 1 / __builtin_sqrtf(sum_of_squares(out, size) / size + weights.eps)
                                             : weights.skip[head]);
        for (int i = 0; i < size; i += LANES) {
            const Vec gate = load(gates + i, size - i), y = load(out + i, size - i);
            const Vec ungated = s.delta_rule ? y * scale * load(weights.norm + i, size - i)
                                             : fma(load(value + i, size - i), scale, y);
            store(out + i, ungated * sigmoid_times(gate, gate), size - i);
        }
    }

    void settle(float *state) const {
        float *steps = static_cast<float *>(scratch(TILE * step_size(s) * sizeof(float)));
        for (int start = 0; start < span.settled; start += TILE) {
            const int rows = lesser(TILE, span.settled - start);
            for (int i = 0; i < rows; i++) prepare(start + i, steps + i * step_size(s));
            for_strips(s, [&](int first, int count) {
                float *strip = state + first * s.key_dim;
                for (int i = 0; i < rows; i++)
                    advance(s, steps + i * step_size(s), first, count, strip, strip, output(start + i) + first);
            });
            for (int i = 0; i < rows; i++) finish(start + i, steps + i * step_size(s));
        }
    }

    void speculate(const float *state) const {
        const int64_t size = int64_t(s.key_dim) * SIDE * STRIP;
        float *buffers = static_cast<float *>(scratch(span.buffer_count * size * sizeof(float)));
        auto buffer = [&](int row) { return buffers + span.buffers[row - span.settled] * size; };
        auto step = [&](int row) {
            return saved_row(s, span.saved, row - span.settled, layer) + channels(s) + head * step_size(s);
        };
        for (int row = span.settled; row < span.rows; row++) prepare(row, step(row));
        for_strips(s, [&](int first, int count) {
            for (int row = span.settled; row < span.rows; row++) {
                const int parent = span.parents[row];
                const float *from = parent < span.settled ? state + first * s.key_dim : buffer(parent);
                advance(s, step(row), first, count, from, buffer(row), output(row) + first);
            }
        });
        for (int row = span.settled; row < span.rows; row++) finish(row, step(row));
    }
};

void forward(const StateShape &s, const StateSpan *spans, int count, int layer, const DeltaNetWeights &weights,
             const float *x, float *y) {
    for (int i = 0; i < count; i++)
        if (spans[i].fresh) memset(state_of(s, spans[i].slot, layer, 0), 0, layer_size(s) * sizeof(float));
    parallel_for(int64_t(count) * s.value_heads, [&](int64_t index) {
        // By head first, so that each thread's share has a part of a long span.
        const StateSpan &span = spans[index % count];
        const int head = index / count;
        const HeadTask task{s, span, weights, layer, head, x + span.first_row * input_size(s),
                            y + span.first_row * values_size(s)};
        task.settle(state_of(s, span.slot, layer, head));
        task.speculate(state_of(s, span.slot, layer, head));
    });
    parallel_for(count, [&](int64_t index) {
        const StateSpan &span = spans[index];
        auto input_of = [&](int row) { return x + (span.first_row + row) * input_size(s); };
        shift(s, history_of(s, span.slot, layer), span.settled, input_of);
        for (int row = span.settled; row < span.rows; row++)
            memcpy(saved_row(s, span.saved, row - span.settled, layer), input_of(row), channels(s) * sizeof(float));
    });
}

void commit(const StateShape &s, const StatePath *paths, int count) {
    parallel_for(int64_t(count) * s.layers * s.value_heads, [&](int64_t index) {
        const StatePath &path = paths[index / s.value_heads / s.layers];
        const int layer = index / s.value_heads % s.layers, head = index % s.value_heads;
        auto row_of = [&](int i) { return saved_row(s, path.saved, path.rows[i], layer); };
        for_strips(s, [&](int first, int columns) {
            float *strip = state_of(s, path.slot, layer, head) + first * s.key_dim, unused[SIDE * STRIP];
            for (int i = 0; i < path.count; i++)
                advance(s, row_of(i) + channels(s) + head * step_size(s), first, columns, strip, strip, unused);
        });
        if (head == 0) shift(s, history_of(s, path.slot, layer), path.count, row_of);
    });
}

void sigmoid_gate(const float *x, const float *gates, int64_t rows, int64_t size, bool one_gate, float *y) {
    parallel_for(rows, [&](int64_t row) {
        for (int64_t i = 0, at = row * size; i < size; i += LANES, at += LANES) {
            const Vec gate = one_gate ? splat(gates[row]) : load(gates + at, size - i);
            store(y + at, sigmoid_times(gate, load(x + at, size - i)), size - i);
        }
    });
}

}  // namespace

namespace compiled::ISA {
extern const DeltaNetOps delta_net = {forward, commit, sigmoid_gate};
}

}  // namespace draftmesh
