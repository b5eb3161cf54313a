// From one row of logits to a token and its logprob. draftmesh_kernels/noise.py defines the noise.
#include "sample.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "elementary.h"
#include "ops.h"

namespace draftmesh {
namespace {

uint64_t random_bits(uint64_t key, uint64_t token) {
    uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

double gumbel(uint64_t bits) { return -elementary::log(-elementary::log(((bits >> 12) + 0.5) * 0x1p-52)); }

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

// The `count` greatest, in order. NaN counts as minus infinity.
std::vector<Entry> leaders(const float *logits, int64_t size, int64_t count) {
    std::vector<Entry> best;
    if (!count) return best;
    const auto trim = [&] {
        std::nth_element(best.begin(), best.begin() + count - 1, best.end());
        best.resize(count);
        return float(best.back().score);
    };
    best.reserve(2 * count);
    for (int64_t i = 0; i < count; i++) best.push_back({std::max(-INFINITY, logits[i]), i});
    float least = trim();
    for (int64_t i = count; i < size; i++) {
        if (__builtin_expect(!(logits[i] > least), 1)) continue;
        best.push_back({logits[i], i});
        if (std::ssize(best) == 2 * count) least = trim();
    }
    trim();
    std::sort(best.begin(), best.end());
    return best;
}

// The sum of exp((logit - top) * coldness): that of the even ids, in order, plus that of the odd.
double total_weight(const float *logits, int64_t size, double top, double coldness) {
    using elementary::Pair;
    Pair sums{};
    for (int64_t i = 0; i + 1 < size; i += 2) sums += elementary::exp((Pair{logits[i], logits[i + 1]} - top) * coldness);
    if (size % 2) sums[0] += elementary::exp((logits[size - 1] - top) * coldness);
    return sums[0] + sums[1];
}

// The least logit among the fewest that have `share` of the probability together.
double nucleus_edge(const float *logits, int64_t size, double top, double coldness, double share) {
    const double mass = share * total_weight(logits, size, top, coldness);
    for (int64_t count = 64;; count *= 16) {  // a nucleus is seldom large
        double sum = 0;
        for (const Entry &entry : leaders(logits, size, std::min(count, size)))
            if ((sum += elementary::exp((entry.score - top) * coldness)) >= mass) return entry.score;
        if (count >= size) return -INFINITY;
    }
}

}  // namespace

void filter(float *logits, int64_t size, const Filter &f) {
    const double top = leaders(logits, size, 1)[0].score, coldness = 1 / f.temperature;
    if (!std::isfinite(top)) return;
    double least = top + f.temperature * elementary::log(f.min_p);
    if (f.top_k) least = std::max(least, leaders(logits, size, f.top_k).back().score);
    if (f.top_p < 1 && least == -INFINITY) {
        least = nucleus_edge(logits, size, top, coldness, f.top_p);
    } else if (f.top_p < 1) {
        std::vector<float> kept;
        std::copy_if(logits, logits + size, std::back_inserter(kept), [&](float logit) { return logit >= least; });
        least = std::max(least, nucleus_edge(kept.data(), kept.size(), top, coldness, f.top_p));
    }
    const float rounded = least, edge = rounded < least ? std::nextafter(rounded, INFINITY) : rounded;
    for (int64_t i = 0; i < size; i++) logits[i] = logits[i] < edge ? -INFINITY : logits[i];
}

int64_t logprobs(const float *logits, int64_t size, bool raw, int64_t count, int64_t *ids, float *values) {
    const std::vector<Entry> best = leaders(logits, size, std::max<int64_t>(count, 1));
    const double top = raw ? 0 : best[0].score;
    const double log_total = raw ? 0 : elementary::log(total_weight(logits, size, top, 1));
    for (int64_t i = 0; i < count; i++) ids[i + 1] = best[i].id;
    for (int64_t i = 0; i <= count; i++) values[i] = logits[ids[i]] - top - log_total;
    int32_t ahead = 0;
    for (int64_t i = 0; i < size; i++) ahead += logits[i] > logits[ids[0]];
    return ahead + 1;
}

void sample(const float *logits, int64_t size, double temperature, uint64_t key, int count, int64_t *ids,
          float *scores) {
    std::vector<Entry> best = leaders(logits, size, count);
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
