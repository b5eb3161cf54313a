#pragma once

#include "threads.h"
#include "vec.h"

namespace draftmesh {
namespace {

// Handing fewer elements than this to another thread takes longer than computing them.
constexpr int64_t LEAST_IN_TASK = 1024, LEAST_SHARED = 4096;

// Calls body(row, first, end) on pieces of rows, so that one long row is shared out too.
template <class Body> void for_pieces(int64_t rows, int64_t size, const Body &body) {
    const int64_t pieces = greater(1, lesser(size / LEAST_IN_TASK, thread_count() / greater(1, rows)));
    const int64_t length = round_up(ceil_div(size, pieces), LANES);
    const auto task = [&](int64_t i) { body(i / pieces, i % pieces * length, lesser(size, (i % pieces + 1) * length)); };
    if (rows * size >= LEAST_SHARED) return parallel_for(rows * pieces, task);
    for (int64_t i = 0; i < rows * pieces; i++) task(i);
}

void rms_norm(const float *x, int64_t rows, int64_t size, const float *weight, float eps, float *y) {
    // A norm is so cheap that a task needs more elements.
    const int64_t in_task = ceil_div(8 * LEAST_IN_TASK, greater(1, size));
    const auto normalize = [&](int64_t row) {
        const float *in = x + row * size;
        Vec squares = splat(0);
        for (int64_t i = 0; i < size; i += LANES) {
            const Vec v = load(in + i, size - i);
            squares = fma(v, v, squares);
        }
        const float mean = total(squares) / size;
        const Vec scale = splat(1 / __builtin_sqrtf(mean + eps));
        for (int64_t i = 0; i < size; i += LANES)
            store(y + row * size + i, load(in + i, size - i) * scale * load(weight + i, size - i), size - i);
    };
    parallel_for(ceil_div(rows, in_task), [&](int64_t task) {
        for (int64_t row = task * in_task; row < lesser(rows, (task + 1) * in_task); row++) normalize(row);
    });
}

// x is [rows][gate, up], each of `size`. SiLU is g * sigmoid(g), and GELU's tanh form is
// g * sigmoid(sqrt(8 / pi) * (g + 0.044715 g^3)).
void gated(Activation activation, const float *x, int64_t rows, int64_t size, float *y) {
    for_pieces(rows, size, [&](int64_t row, int64_t first, int64_t end) {
        const float *gates = x + row * 2 * size, *ups = gates + size;
        const auto compute = [&]<int VECS>(int64_t i, int64_t left) INLINED {
            Floats gate[VECS * PARTS], grown[VECS * PARTS];
            UNROLLED for (int v = 0; v < VECS; v++) {
                const Vec g = load(gates + i + v * LANES, left);
                UNROLLED for (int part = 0; part < PARTS; part++) gate[v * PARTS + part] = g.part[part];
            }
            UNROLLED for (int j = 0; j < VECS * PARTS; j++) {
                const Floats g = gate[j];
                grown[j] = 0 - (activation == Activation::silu ? g : g * fma(g * g, repeat(0.0713548163f), repeat(1.59576912f)));
            }
            exp_in_place(grown);
            UNROLLED for (int v = 0; v < VECS; v++) {
                const Vec activated = each([&](int part) { return gate[v * PARTS + part] / (1 + grown[v * PARTS + part]); });
                store(y + row * size + i + v * LANES, activated * load(ups + i + v * LANES, left), left);
            }
        };
        constexpr int TOGETHER = 4 / PARTS;  // four registers keep `exp` from waiting on itself
        for (; first + TOGETHER * LANES <= end; first += TOGETHER * LANES) compute.template operator()<TOGETHER>(first, LANES);
        for (; first < end; first += LANES) compute.template operator()<1>(first, end - first);
    });
}

// g * sigmoid(alpha * g) * (u + 1), where the gate g is at most `limit`, and u is within it of 0.
void gated_clamped(const float *x, int64_t rows, int64_t size, float alpha, float limit, float *y) {
    const auto at_most = [&](Vec v) { return splat(0) - max(splat(-limit), splat(0) - v); };
    for_pieces(rows, size, [&](int64_t row, int64_t first, int64_t end) {
        const float *gates = x + row * 2 * size, *ups = gates + size;
        for (int64_t i = first; i < end; i += LANES) {
            const Vec gate = at_most(load(gates + i, size - i));
            const Vec up = max(splat(-limit), at_most(load(ups + i, size - i)));
            store(y + row * size + i, gate / (splat(1) + exp(gate * splat(-alpha))) * (up + splat(1)), size - i);
        }
    });
}

// cap * tanh(x / cap), where tanh(z) = 1 - 2 / (e^2z + 1).
void soft_cap(const float *x, int64_t rows, int64_t size, float cap, float *y) {
    for_pieces(rows, size, [&](int64_t row, int64_t first, int64_t end) {
        for (int64_t i = first; i < end; i += LANES) {
            const Vec grown = exp(load(x + row * size + i, size - i) * splat(2 / cap));
            store(y + row * size + i, splat(cap) - splat(2 * cap) / (grown + splat(1)), size - i);
        }
    });
}

void scale_add(const float *x, int64_t size, float factor, const float *addend, float *y) {
    for (int64_t i = 0; i < size; i += LANES) {
        const Vec v = load(x + i, size - i);
        store(y + i, addend ? fma(v, splat(factor), load(addend + i, size - i)) : v * splat(factor), size - i);
    }
}

}  // namespace
}  // namespace draftmesh
