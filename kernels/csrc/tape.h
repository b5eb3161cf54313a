// Kernel calls on numbered buffers, played with no Python in between; see draftmesh_kernels/tape.py.
#pragma once

#include <functional>

#include "checked.h"

namespace draftmesh {
namespace {

class Tape {
  public:
    using Buffers = std::vector<Output>;

    void linear(PackedMatrix matrix, int x, std::optional<Row> bias, std::optional<int> residual, int y) {
        calls.push_back([=](const PagedAttention &, const Buffers &b) {
            matrix.linear(Rows(b.at(x)), bias, residual ? std::optional(Rows(b.at(*residual))) : std::nullopt, b.at(y));
        });
    }

    void rms_norm(const Ops *ops, int x, Row weight, float eps, int y) {
        calls.push_back([=](const PagedAttention &, const Buffers &b) {
            checked_rms_norm(*ops, Rows(b.at(x)), weight, eps, b.at(y));
        });
    }

    void gated_silu(const Ops *ops, int x, int y) {
        calls.push_back([=](const PagedAttention &, const Buffers &b) {
            checked_gated_silu(*ops, Rows(b.at(x)), b.at(y));
        });
    }

    void rope_and_store(int layer, int qkv, int rotations, int queries) {
        calls.push_back([=](const PagedAttention &attention, const Buffers &b) {
            attention.rope_and_store(layer, Rows(b.at(qkv)), Rows(b.at(rotations)), b.at(queries));
        });
    }

    void attend(int layer, int queries, float scale, std::optional<int> window, int y) {
        calls.push_back([=](const PagedAttention &attention, const Buffers &b) {
            attention.attend(layer, Rows(b.at(queries)), scale, window, b.at(y));
        });
    }

    void play(const PagedAttention &attention, const Buffers &buffers) const {
        for (const auto &call : calls) call(attention, buffers);
    }

  private:
    std::vector<std::function<void(const PagedAttention &, const Buffers &)>> calls;
};

}  // namespace
}  // namespace draftmesh
