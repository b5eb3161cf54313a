// Sampling with keyed noise; draftmesh_kernels/noise.py defines the noise.
#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "ops.h"

namespace draftmesh {
namespace {

uint64_t random_bits(uint64_t key, uint64_t token) {
    uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

double gumbel(uint64_t bits) { return -std::log(-std::log(((bits >> 12) + 0.5) * 0x1p-52)); }

// gumbel(u) < -log(1 - u), and the leading one bits of u bound 1 - u from below.
double gumbel_bound(uint64_t bits) { return 0.7 * (std::countl_one(bits) + 1); }

struct Entry {
    double score;
    int64_t id;

    bool operator<(const Entry &other) const {  // ranks ahead of it
        return score > other.score || (score == other.score && id < other.id);
    }
};

// Puts an entry in its place among the first `last` + 1, over the one that was there last.
void rank(std::vector<Entry> &best, size_t last, Entry entry) {
    for (; last && entry < best[last - 1]; last--) best[last] = best[last - 1];
    best[last] = entry;
}

}  // namespace

void sample(const float *logits, int64_t size, double temperature, uint64_t key, int count, int64_t *ids,
          float *scores) {
    std::vector<Entry> best(count);
    for (int i = 0; i < count; i++) rank(best, i, {logits[i], i});
    float least = best.back().score;
    for (int64_t i = count; i < size; i++)
        if (__builtin_expect(logits[i] > least, 0)) rank(best, count - 1, {logits[i], i}), least = best.back().score;

    if (temperature) {
        // Starting from the likeliest tokens, the bound rules out nearly all others with no logarithm.
        for (int i = 0; i < count; i++)
            rank(best, i, {best[i].score / temperature + gumbel(random_bits(key, best[i].id)), best[i].id});
        for (int64_t i = 0; i < size; i++) {
            const uint64_t bits = random_bits(key, i);
            const double scaled = logits[i] / temperature;
            if (!(scaled + gumbel_bound(bits) > best.back().score)) continue;
            const Entry entry{scaled + gumbel(bits), i};
            if (entry < best.back() && std::ranges::find(best, i, &Entry::id) == best.end())
                rank(best, count - 1, entry);
        }
    }
    for (int i = 0; i < count; i++) ids[i] = best[i].id, scores[i] = best[i].score * (temperature ? temperature : 1);
}

}  // namespace draftmesh
