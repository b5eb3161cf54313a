#pragma once

#include <stdint.h>

namespace draftmesh {

// See draftmesh_kernels.Filter.
struct Filter {
    double temperature, min_p;
    int64_t top_k;
    double top_p;
};

double noise(uint64_t key, uint64_t token);

// Sets the logits that it drops to minus infinity.
void filter(float *logits, int64_t size, const Filter &);

// ids[0] is a token, and the next `count` become the likeliest ones. Writes a value for each of
// them all, and returns the token's rank. `raw` values are logits, and the others logprobs.
int64_t logprobs(const float *logits, int64_t size, bool raw, int64_t count, int64_t *ids, float *values);

}  // namespace draftmesh
