#include "pack.h"

#include <algorithm>
#include <numeric>

#include "panels.h"
#include "threads.h"

namespace draftmesh {
namespace {

// Each further exception is read as well as its 12-bit form, and costs a mispredicted branch.
constexpr double MOST_EXCEPTIONS = 0.08;  // as a share of all pairs

int64_t outputs_in(const Matrix &m, int64_t panel) { return lesser(m.width, m.outputs - panel * m.width); }

template <class T> void fill_panel(const Matrix &m, int64_t index, const T *weight, T *panel) {
    constexpr int64_t STEP = 256;  // inputs whose part of the panel stays in the first cache
    const int64_t width = m.width, inputs = m.inputs, outputs = outputs_in(m, index);
    const int64_t apart = panel_index<T>(1, 0, width);
    if (outputs < width || inputs % 2) memset(panel, 0, round_up(inputs, 2) * width * sizeof(T));
    for (int64_t start = 0; start < inputs; start += STEP)
        for (int64_t n = 0; n < outputs; n++) {
            const T *row = weight + (index * width + n) * inputs;
            T *to = panel + panel_index<T>(start, n, width);
            int64_t k = start;
            for (; k + 1 < lesser(inputs, start + STEP); k += 2, to += 2 * width)
                if (apart == 1) memcpy(to, row + k, 2 * sizeof(T));
                else to[0] = row[k], to[apart] = row[k + 1];
            if (k + 1 == inputs && k < start + STEP) to[0] = row[k];
        }
}

// For each high byte, its index in the table, or OUTSIDE.
struct Indices {
    static constexpr uint8_t OUTSIDE = twelve::TABLE;

    explicit Indices(const twelve::Header &header) {
        memset(of, OUTSIDE, sizeof of);
        for (int i = 0; i < twelve::TABLE; i++) of[header.table[i]] = i;
    }

    uint8_t of[256];
};

// Chooses the panel's table and marks its exceptions. Returns their number.
int64_t survey(const Matrix &m, int64_t index, const bf16 *weight, twelve::Header &header, twelve::Mask *masks) {
    const bf16 *rows = weight + index * m.width * m.inputs;
    const int64_t outputs = outputs_in(m, index), inputs = m.inputs;
    int32_t counts[256] = {};
    for (int64_t i = 0; i < outputs * inputs; i += 5) counts[rows[i].bits >> 8]++;
    if (outputs < m.width || inputs % 2) counts[0] = INT32_MAX;  // the padding's
    uint8_t bytes[256];
    std::iota(bytes, bytes + 256, 0);
    std::partial_sort(bytes, bytes + twelve::TABLE, bytes + 256, [&](int a, int b) { return counts[a] > counts[b]; });
    memcpy(header.table, bytes, twelve::TABLE);

    const Indices indices(header);
    for (int64_t n = 0; n < outputs; n++)
        for (int64_t k = 0; k < inputs; k++)
            if (indices.of[rows[n * inputs + k].bits >> 8] == Indices::OUTSIDE)
                masks[k / 2 / twelve::MASK_PAIRS].exceptions |= 1u << k / 2 % twelve::MASK_PAIRS;
    int64_t total = 0;
    for (int64_t i = 0; i < ceil_div(inputs, 2 * twelve::MASK_PAIRS); i++)
        masks[i].before = total, total += __builtin_popcount(masks[i].exceptions);
    return total;
}

template <int WIDTH> void compress_pair(const bf16 *plain, const Indices &indices, uint8_t *to) {
    uint8_t high[2 * WIDTH];
    for (int first = 0; first < 2 * WIDTH; first += 8)
        for (int i = 0, place = twelve::place(first, WIDTH); i < 8; i++)
            to[place + i] = plain[first + i].bits, high[place + i] = indices.of[plain[first + i].bits >> 8];
    for (int i = 0; i < WIDTH; i++) to[2 * WIDTH + i] = (high[i] & 15) | high[WIDTH + i] << 4;
}

void compress_panel(const Matrix &m, int64_t index, const bf16 *weight, const twelve::Header &header) {
    const int width = m.width;
    bf16 *plain = static_cast<bf16 *>(scratch(plain_panel_bytes(m)));
    fill_panel(m, index, weight, plain);
    const Indices indices(header);
    const auto *masks = reinterpret_cast<const twelve::Mask *>(m.data + header.masks);
    const auto *exceptions = reinterpret_cast<const bf16 *>(m.data + header.exceptions);
    uint8_t *to = reinterpret_cast<uint8_t *>(m.data + header.pairs);
    for (int64_t pair = 0; pair < ceil_div(m.inputs, 2); pair++, plain += 2 * width, to += 3 * width) {
        width == LANES ? compress_pair<LANES>(plain, indices, to) : compress_pair<2 * LANES>(plain, indices, to);
        if (const bf16 *exception = twelve::exception(masks, exceptions, pair, width))
            memcpy(const_cast<bf16 *>(exception), plain, 2 * width * sizeof(bf16));
    }
}

void embed_12_bits(const Matrix &m, int64_t output, float *y) {
    const auto &header = reinterpret_cast<const twelve::Header *>(m.data)[output / m.width];
    const auto *masks = reinterpret_cast<const twelve::Mask *>(m.data + header.masks);
    const auto *exceptions = reinterpret_cast<const bf16 *>(m.data + header.exceptions);
    const int width = m.width, first = output % width * 2;
    const int places[] = {twelve::place(first, width), twelve::place(first + 1, width)};
    for (int64_t k = 0; k < m.inputs; k++) {
        const auto *pair = reinterpret_cast<const uint8_t *>(m.data + header.pairs) + k / 2 * 3 * width;
        const int place = places[k % 2];
        const int index = place < width ? pair[2 * width + place] & 15 : pair[width + place] >> 4;
        const bf16 *exception = twelve::exception(masks, exceptions, k / 2, width);
        y[k] = widen(exception ? exception[first + k % 2] : bf16{uint16_t(header.table[index] << 8 | pair[place])});
    }
}

}  // namespace

void pack_plain(Matrix &m, const void *weight, const float *scales, const Allocate &allocate) {
    m.data = allocate(panel_count(m) * plain_panel_bytes(m));
    const int64_t blocks = scale_bytes(m) / (m.width * sizeof(float));
    with_weight_type(m.dtype, [&]<class T>(T) {
        parallel_for(panel_count(m), [&](int64_t index) {
            float *panel = reinterpret_cast<float *>(m.data + index * plain_panel_bytes(m));
            for (int64_t block = 0; block < blocks; block++)
                for (int64_t n = 0; n < m.width; n++)
                    *panel++ = n < outputs_in(m, index) ? scales[(index * m.width + n) * blocks + block] : 0;
            fill_panel(m, index, static_cast<const T *>(weight), reinterpret_cast<T *>(panel));
        });
    });
}

void pack_in_12_bits(Matrix &m, const bf16 *weight, const Allocate &allocate) {
    const int64_t panels = panel_count(m), pairs = ceil_div(m.inputs, 2), each = ceil_div(pairs, twelve::MASK_PAIRS);
    std::vector<twelve::Header> headers(panels);
    std::vector<twelve::Mask> masks(panels * each);
    std::vector<int64_t> exceptions(panels);
    parallel_for(panels, [&](int64_t i) { exceptions[i] = survey(m, i, weight, headers[i], &masks[i * each]); });
    if (std::reduce(exceptions.begin(), exceptions.end()) > MOST_EXCEPTIONS * panels * pairs)
        return pack_plain(m, weight, nullptr, allocate);

    int64_t end = panels * sizeof(twelve::Header);
    const auto take = [&](int64_t bytes) { return (end = round_up(end, 64) + bytes) - bytes; };
    for (int64_t i = 0; i < panels; i++) {
        headers[i].masks = take(each * sizeof(twelve::Mask));
        headers[i].exceptions = take(exceptions[i] * 2 * m.width * sizeof(bf16));
        headers[i].pairs = take(pairs * 3 * m.width);
    }
    m.data = allocate(end), m.dtype = DType::bf16_in_12_bits;
    memcpy(m.data, headers.data(), panels * sizeof(twelve::Header));
    parallel_for(panels, [&](int64_t i) {
        memcpy(m.data + headers[i].masks, &masks[i * each], each * sizeof(twelve::Mask));
        compress_panel(m, i, weight, headers[i]);
    });
}

void embed(const Matrix &m, int64_t output, float *y) {
    if (m.dtype == DType::grouped) return embed_grouped(m, output, y);
    if (m.dtype == DType::bf16_in_12_bits) return embed_12_bits(m, output, y);
    const char *panel = m.data + output / m.width * plain_panel_bytes(m);
    const int64_t n = output % m.width;
    with_weight_type(m.dtype, [&]<class T>(T) {
        const T *weights = reinterpret_cast<const T *>(panel + scale_bytes(m));
        for (int64_t k = 0; k < m.inputs; k++) {
            y[k] = widen(weights[panel_index<T>(k, n, m.width)]);
            if constexpr (__is_same(T, int8_t)) y[k] *= m.scales[output];
            if constexpr (__is_same(T, fp8)) y[k] *= reinterpret_cast<const float *>(panel)[(k >> m.scale_shift) * m.width + n];
        }
    });
}

}  // namespace draftmesh
