// The linear kernels of each instruction set, with no Python, so that an emulator can run them.
// Each format must give the product of the weights that it holds, and a row the same bits in any batch.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "pack.h"
#include "panels.h"
#include "processor.h"
#include "threads.h"

using namespace draftmesh;

constexpr int OUTPUTS = 70, INPUTS = 512, ROWS = 23;
std::mt19937 engine;

template <class T, class Make> std::vector<T> filled(int count, Make make) {
    std::vector<T> values(count);
    for (T &value : values) value = make();
    return values;
}

template <class T> std::vector<T> random_bits(int count, uint32_t mask, uint32_t set = 0) {
    std::vector<T> values(count);
    for (T &value : values) {
        const uint32_t bits = (engine() & mask) | set;
        memcpy(&value, &bits, sizeof value);
    }
    return values;
}

char *allocate(int64_t bytes) { return static_cast<char *>(std::aligned_alloc(64, round_up(bytes, 64))); }

bool holds(const Ops &ops, const char *format, const Matrix &m) {
    // Rounding these to int8 changes nothing.
    auto x = filled<float>(ROWS * INPUTS, [] { return int(engine() % 255) - 127; });
    for (size_t i = 0; i < x.size(); i += RUN) x[i] = 127;
    const auto product = [&](int first, int count) {
        std::vector<float> y(count * OUTPUTS);
        const Group group{&m, 0, count};
        ops.linear({&group, nullptr, 1}, {x.data() + first * INPUTS, nullptr, nullptr, y.data(), OUTPUTS});
        return y;
    };
    const auto y = product(0, ROWS);
    double worst = 0;
    for (int n = 0; n < OUTPUTS; n++) {
        float weights[INPUTS];
        embed(m, n, weights);
        for (int r = 0; r < ROWS; r++) {
            double sum = 0, size = 0;
            for (int k = 0; k < INPUTS; k++) sum += double(weights[k]) * x[r * INPUTS + k], size += std::abs(weights[k] * x[r * INPUTS + k]);
            const double error = std::abs(y[r * OUTPUTS + n] - sum) / size;
            if (!(error <= worst)) worst = std::isnan(error) ? INFINITY : error;
        }
    }
    bool same = true;
    for (int count = 1; count < ROWS; count++)
        same &= !memcmp(product(ROWS - count, count).data(), &y[(ROWS - count) * OUTPUTS], 4 * count * OUTPUTS);
    std::printf("%s, %s: error %.1e, rows %s\n", ops.name, format, worst, same ? "independent" : "DIFFER");
    return same && worst < 1e-5;
}

bool plain_holds(const Ops &ops, const char *format, DType dtype, const void *weights) {
    const std::vector<float> scales(OUTPUTS * INPUTS, 0.25f);
    Matrix m{nullptr, dtype, OUTPUTS, INPUTS, ops.panel_width, dtype == DType::int8 ? scales.data() : nullptr, 7};
    pack_plain(m, weights, scales.data(), allocate);
    return holds(ops, format, m);
}

bool grouped_holds(const Ops &ops, const char *format, Grouping g) {
    g.scale_type = g.offset_type = DType::float16, g.columns = INPUTS;
    for (uint8_t &code : g.table) code = engine();
    const int low = grouped::low_bits(g.bits), count = OUTPUTS * INPUTS;
    const auto bytes = random_bits<uint8_t>(2 * count, 0xff);
    const auto factors = random_bits<int8_t>(2 * count, 0xff);
    const auto halves = random_bits<f16>(2 * count, 0x83ff, 0x2000);
    const auto text = reinterpret_cast<const char *>(halves.data());
    GroupedSource source{{{bytes.data(), low, 1}}, text, text + 2 * count, factors.data(), factors.data() + count};
    if (g.bits > low) source.fields.push_back({bytes.data() + count, g.bits - low, 1});
    Matrix m{nullptr, DType::grouped, OUTPUTS, INPUTS, grouped::OUTPUTS, nullptr, 0, g};
    pack_grouped(m, source, allocate);
    return holds(ops, format, m);
}

int main() {
    constexpr int COUNT = OUTPUTS * INPUTS;
    const struct {
        const char *name;
        Grouping grouping;
    } formats[] = {
        {"Q2_K", {.bits = 2, .block = 256, .groups = 2, .has_offsets = true, .has_factors = true}},
        {"Q3_K", {.bits = 3, .zero = 4, .block = 256, .groups = 2, .has_factors = true}},
        {"Q4_0", {.bits = 4, .zero = 8, .block = 32, .groups = 1}},
        {"Q4_K", {.bits = 4, .block = 256, .groups = 1, .has_offsets = true, .has_factors = true}},
        {"IQ4_NL", {.bits = 4, .zero = 128, .block = 32, .groups = 1, .has_table = true}},
        {"Q5_0", {.bits = 5, .zero = 16, .block = 32, .groups = 1}},
        {"Q5_1", {.bits = 5, .block = 32, .groups = 1, .has_offsets = true}},
        {"Q6_K", {.bits = 6, .zero = 32, .block = 256, .groups = 2, .has_factors = true}},
        {"Q8_0", {.bits = 8, .zero = 128, .block = 32, .groups = 1}},
    };
    set_threads(2);
    bool good = supported().size() > 1;  // more than the portable kernels
    for (const Ops *ops : supported()) {
        good &= plain_holds(*ops, "float32", DType::float32, random_bits<float>(COUNT, 0x80ffffff, 0x3e000000).data());
        good &= plain_holds(*ops, "bfloat16", DType::bfloat16, random_bits<bf16>(COUNT, 0x80ff, 0x3e00).data());
        good &= plain_holds(*ops, "float16", DType::float16, random_bits<f16>(COUNT, 0x87ff, 0x3000).data());
        good &= plain_holds(*ops, "fp8", DType::fp8, random_bits<fp8>(COUNT, 0xbf).data());
        good &= plain_holds(*ops, "int8", DType::int8, random_bits<int8_t>(COUNT, 0xff).data());
        for (const auto &[name, grouping] : formats) good &= grouped_holds(*ops, name, grouping);
    }
    return !good;
}
