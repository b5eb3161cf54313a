// Puts weights into the panels that panels.h describes, and reads an output's weights back.
#pragma once

#include <functional>
#include <vector>

#include "ops.h"

namespace draftmesh {

// Returns that many bytes, aligned to 64. Only the calling thread calls it.
using Allocate = std::function<char *(int64_t)>;

// Some bits of each code; see draftmesh_kernels.BitField.
struct BitField {
    const uint8_t *data;
    int width, run;
};

// Row-major arrays, with the types and sizes that a Grouping gives them.
struct GroupedSource {
    std::vector<BitField> fields;
    const char *scales, *offsets;
    const int8_t *scale_factors, *offset_factors;
    const uint8_t *indices;
};

// Each sets m.data. `scales` is [outputs][blocks], for fp8.
void pack_plain(Matrix &m, const void *weight, const float *scales, const Allocate &);
// Falls back to a plain bfloat16 matrix if that would be nearly as small.
void pack_in_12_bits(Matrix &m, const bf16 *weight, const Allocate &);
void pack_grouped(Matrix &m, const GroupedSource &, const Allocate &);

void embed(const Matrix &, int64_t output, float *y);
void embed_grouped(const Matrix &, int64_t output, float *y);

}  // namespace draftmesh
