// One token's choice of experts. It is scalar, and so row-invariant, which torch's sigmoid is not.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "elementary.h"
#include "ops.h"

namespace draftmesh {
namespace {

constexpr double CLOSED = -INFINITY;

// The indices of the `count` greatest, greatest first; ties go to the lower.
std::vector<int> leaders(const double *merits, int size, int count) {
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + count, order.end(),
                      [&](int a, int b) { return merits[a] > merits[b] || (merits[a] == merits[b] && a < b); });
    order.resize(count);
    return order;
}

}  // namespace

void route(const Routing &r, const float *logits, const float *bias, int32_t *experts, float *weights) {
    std::vector<double> scores(r.experts), merits(r.experts), of_groups(r.groups);
    const double top = *std::max_element(logits, logits + r.experts);
    for (int e = 0; e < r.experts; e++)
        scores[e] = r.sigmoid ? 1 / (1 + elementary::exp(-logits[e])) : elementary::exp(logits[e] - top);
    const double total = r.sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.0);
    for (int e = 0; e < r.experts; e++) {
        merits[e] = (scores[e] /= total) + bias[e];
        if (!std::isfinite(merits[e])) merits[e] = CLOSED;  // NaN would break the sort
    }

    const int size = r.experts / r.groups;
    for (int g = 0; g < r.groups; g++)
        for (int e : leaders(&merits[g * size], size, std::min(size, r.sigmoid ? 2 : 1)))
            of_groups[g] += merits[g * size + e];
    const std::vector<int> ranked = leaders(of_groups.data(), r.groups, r.groups);
    for (int i = r.top_groups; i < r.groups; i++) std::fill_n(&merits[ranked[i] * size], size, CLOSED);

    std::ranges::copy(leaders(merits.data(), r.experts, r.top_k), experts);
    double chosen = 1e-20;
    for (int i = 0; i < r.top_k; i++) chosen += scores[experts[i]];
    for (int i = 0; i < r.top_k; i++) weights[i] = scores[experts[i]] / (r.normalize ? chosen : 1) * r.scale;
}

}  // namespace draftmesh
