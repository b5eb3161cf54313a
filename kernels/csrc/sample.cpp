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

// Every processor has vectors of this size.
typedef float Quad __attribute__((vector_size(16)));
typedef uint32_t QuadBits __attribute__((vector_size(16)));

Quad quad(const float *from) { return Quad{from[0], from[1], from[2], from[3]}; }

bool any_of_16_above(const float *x, float least) {
    const auto above = (quad(x) > least) | (quad(x + 4) > least) | (quad(x + 8) > least) | (quad(x + 12) > least);
    const auto halves = (elementary::PairBits)above;
    return halves[0] | halves[1];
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
    for (int64_t start = count; start < size; start += 16) {
        if (start + 16 <= size && !any_of_16_above(logits + start, least)) continue;
        for (int64_t i = start; i < std::min(start + 16, size); i++) {
            if (logits[i] > least) best.push_back({logits[i], i});
            if (std::ssize(best) == 2 * count) least = trim();
        }
    }
    trim();
    std::sort(best.begin(), best.end());
    return best;
}

// Tokens' probabilities, as shares of the likeliest one's.
struct Weights {
    float top, coldness;  // the greatest logit, and 1 / temperature

    // elementary::exp in float32, which is four times as fast. 0 below -64.
    Quad of(Quad logits) const {
        const Quad x = (logits - top) * coldness;
        const Quad shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
        const Quad r = x - n * 0.693145752f - n * 1.42860677e-6f, square = r * r;
        const Quad low = r * (1.f / 6) + .5f, middle = r * (1.f / 120) + 1.f / 24, high = r * (1.f / 5040) + 1.f / 720;
        const Quad y = 1 + (r + square * (low + square * (middle + square * high)));
        return x < -64 ? Quad{} : y * (Quad)(((QuadBits)shifted + 127) << 23);
    }

    // Token i goes to sum i % 4, in float64.
    double total(const float *logits, int64_t size) const {
        typedef double Sums __attribute__((vector_size(32)));
        Sums sums{};
        int64_t i = 0;
        for (; i + 4 <= size; i += 4) sums += __builtin_convertvector(of(quad(logits + i)), Sums);
        double last[4] = {};
        for (; i < size; i++) last[i % 4] = of(Quad{} + logits[i])[0];
        return ((sums[0] + last[0]) + (sums[1] + last[1])) + ((sums[2] + last[2]) + sums[3]);
    }
};

// The least logit among the fewest that have `share` of the probability together.
double nucleus_edge(const float *logits, int64_t size, Weights weights, double share) {
    const double mass = share * weights.total(logits, size);
    for (int64_t count = 64;; count *= 16) {  // a nucleus is seldom large
        double sum = 0;
        for (const Entry &entry : leaders(logits, size, std::min(count, size)))
            if ((sum += weights.of(Quad{} + float(entry.score))[0]) >= mass) return entry.score;
        if (count >= size) return -INFINITY;
    }
}

}  // namespace

double noise(uint64_t key, uint64_t token) { return gumbel(random_bits(key, token)); }

void filter(float *logits, int64_t size, const Filter &f) {
    const float top = leaders(logits, size, 1)[0].score;
    if (!std::isfinite(top)) return;
    const Weights weights{top, float(std::min(1 / f.temperature, 1e38))};
    double least = top + f.temperature * elementary::log(f.min_p);
    if (f.top_k) least = std::max(least, leaders(logits, size, f.top_k).back().score);
    if (f.top_p < 1 && least == -INFINITY) {
        least = nucleus_edge(logits, size, weights, f.top_p);
    } else if (f.top_p < 1) {
        std::vector<float> kept;
        std::copy_if(logits, logits + size, std::back_inserter(kept), [&](float logit) { return logit >= least; });
        least = std::max(least, nucleus_edge(kept.data(), kept.size(), weights, f.top_p));
    }
    const float rounded = least, edge = rounded < least ? std::nextafter(rounded, INFINITY) : rounded;
    for (int64_t i = 0; i < size; i++) logits[i] = logits[i] < edge ? -INFINITY : logits[i];
}

int64_t logprobs(const float *logits, int64_t size, bool raw, int64_t count, int64_t *ids, float *values) {
    const std::vector<Entry> best = leaders(logits, size, std::max<int64_t>(count, 1));
    const double top = raw ? 0 : best[0].score;
    const double log_total = raw ? 0 : elementary::log(Weights{float(top), 1}.total(logits, size));
    for (int64_t i = 0; i < count; i++) ids[i + 1] = best[i].id;
    for (int64_t i = 0; i <= count; i++) values[i] = logits[ids[i]] - top - log_total;
    int32_t ahead = 0;
    const float own = logits[ids[0]];
    for (int64_t i = 0; i < size; i++) ahead += logits[i] > own;
    return ahead + 1;
}

void sample(const float *logits, int64_t size, double temperature, uint64_t key, int count, int64_t *ids,
          float *scores) {
    std::vector<Entry> best = leaders(logits, size, count);
    if (temperature) {
        // Starting from the likeliest tokens, the bound rules out nearly all others with no logarithm.
        for (int i = 0; i < count; i++)
            rank(best, i, {best[i].score / temperature + noise(key, best[i].id), best[i].id});
        for (int64_t i = 0; i < size; i++) {
            // Filters, grammars and shortlists leave long runs of minus infinity.
            while (i % 16 == 0 && i + 16 < size && !any_of_16_above(logits + i, -INFINITY)) i += 16;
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
