#pragma once

#include "threads.h"
#include "vec.h"

namespace draftmesh {
namespace {

void rms_norm(const float *x, int64_t rows, int64_t size, const float *weight, float eps, float *y) {
    parallel_for(rows, [&](int64_t row) {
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
    });
}

// x is [rows][gate, up], each of `size`. SiLU is g * sigmoid(g), and GELU's tanh form is
// g * sigmoid(sqrt(8 / pi) * (g + 0.044715 g^3)).
void gated(Activation activation, const float *x, int64_t rows, int64_t size, float *y) {
    parallel_for(rows, [&](int64_t row) {
        const float *gates = x + row * 2 * size, *ups = gates + size;
        for (int64_t i = 0; i < size; i += LANES) {
            const Vec gate = load(gates + i, size - i);
            const Vec z = activation == Activation::silu
                              ? gate
                              : gate * fma(gate * gate, splat(0.0713548163f), splat(1.59576912f));
            store(y + row * size + i, gate / (splat(1) + exp(splat(0) - z)) * load(ups + i, size - i), size - i);
        }
    });
}

// g * sigmoid(alpha * g) * (u + 1), where the gate g is at most `limit`, and u is within it of 0.
void gated_clamped(const float *x, int64_t rows, int64_t size, float alpha, float limit, float *y) {
    const auto at_most = [&](Vec v) { return splat(0) - max(splat(-limit), splat(0) - v); };
    parallel_for(rows, [&](int64_t row) {
        const float *gates = x + row * 2 * size, *ups = gates + size;
        for (int64_t i = 0; i < size; i += LANES) {
            const Vec gate = at_most(load(gates + i, size - i));
            const Vec up = max(splat(-limit), at_most(load(ups + i, size - i)));
            store(y + row * size + i, gate / (splat(1) + exp(gate * splat(-alpha))) * (up + splat(1)), size - i);
        }
    });
}

// cap * tanh(x / cap), where tanh(z) = 1 - 2 / (e^2z + 1).
void soft_cap(const float *x, int64_t rows, int64_t size, float cap, float *y) {
    parallel_for(rows, [&](int64_t row) {
        for (int64_t i = 0; i < size; i += LANES) {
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
