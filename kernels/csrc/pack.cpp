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

// Copies one pair of inputs of OUTPUTS outputs, whose rows are `inputs` apart, with one store.
template <int OUTPUTS, class T> void copy_pairs(const T *from, int64_t inputs, T *to) {
    T pairs[OUTPUTS][2];
    for (int n = 0; n < OUTPUTS; n++) memcpy(pairs[n], from + n * inputs, sizeof pairs[n]);
    memcpy(to, pairs, sizeof pairs);
}

template <class T> void fill_panel(const Matrix m, int64_t index, const T *weight, T *panel) {
    constexpr int64_t STEP = 256;  // inputs whose part of the panel stays in the first cache
    constexpr int ROWS = 8;
    const int64_t width = m.width, inputs = m.inputs, outputs = outputs_in(m, index);
    const bool paired = panel_index<T>(1, 0, width) == 1;
    if (outputs < width || inputs % 2) memset(panel, 0, round_up(inputs, 2) * width * sizeof(T));
    for (int64_t start = 0; start < inputs; start += STEP)
        for (int64_t first = 0; first < outputs; first += ROWS) {
            const T *rows = weight + (index * width + first) * inputs;
            const int64_t end = lesser(inputs, start + STEP), count = lesser(ROWS, outputs - first);
            int64_t k = start;
            for (; paired && count == ROWS && k + 1 < end; k += 2) copy_pairs<ROWS>(rows + k, inputs, panel + panel_index<T>(k, first, m.width));
            for (; k < end; k++)
                for (int n = 0; n < count; n++) panel[panel_index<T>(k, first + n, m.width)] = rows[n * inputs + k];
        }
}

// Weights are compared sixteen at a time, which is several times as fast as looking each one up.
typedef int8_t Bytes __attribute__((vector_size(16)));

// The low bytes of eight weights and of eight more, or with a shift of 8 their high bytes.
template <int SHIFT> Bytes bytes_of(const bf16 *first, const bf16 *second) {
    typedef uint16_t Weights __attribute__((vector_size(32)));
    Weights weights;
    memcpy(&weights, first, 16), memcpy(reinterpret_cast<char *>(&weights) + 16, second, 16);
    return __builtin_convertvector(weights >> SHIFT, Bytes);
}

// A panel's high bytes, which are in the order of signed numbers.
struct Table {
    explicit Table(const twelve::Header &header) {
        for (int i = 0; i < twelve::TABLE; i++) entries[i] = Bytes{} + int8_t(header.table[i]);
    }

    Bytes holds(Bytes high) const {
        Bytes found = {};
        for (const Bytes entry : entries) found |= high == entry;
        return found;
    }

    // Under 16 for any byte.
    Bytes index_of(Bytes high) const {
        Bytes index = {};
        for (int i = 0; i + 1 < twelve::TABLE; i++) index -= high > entries[i];
        return index;
    }

    Bytes entries[twelve::TABLE];
};

void choose_table(const bf16 *weights, int64_t count, bool padded, twelve::Header &header) {
    int32_t counts[256] = {};
    for (int64_t i = 0; i < count; i += 5) counts[weights[i].bits >> 8]++;
    if (padded) counts[0] = INT32_MAX;
    uint8_t bytes[256];
    std::iota(bytes, bytes + 256, 0);
    std::partial_sort(bytes, bytes + twelve::TABLE, bytes + 256, [&](int a, int b) { return counts[a] > counts[b]; });
    std::sort(bytes, bytes + twelve::TABLE, [](int8_t a, int8_t b) { return a < b; });
    memcpy(header.table, bytes, twelve::TABLE);
}

// Chooses the panel's table and marks its exceptions. Returns their number.
int64_t survey(const Matrix &m, int64_t index, const bf16 *weight, twelve::Header &header, twelve::Mask *masks) {
    const bf16 *rows = weight + index * m.width * m.inputs;
    const int64_t outputs = outputs_in(m, index), inputs = m.inputs;
    choose_table(rows, outputs * inputs, outputs < m.width || inputs % 2, header);

    const Table table(header);
    auto *held = static_cast<int8_t *>(memset(scratch(inputs), -1, inputs));  // for each input, by all outputs
    for (const bf16 *row = rows; row < rows + outputs * inputs; row += inputs) {
        int64_t k = 0;
        for (; k + 16 <= inputs; k += 16) *reinterpret_cast<Bytes *>(held + k) &= table.holds(bytes_of<8>(row + k, row + k + 8));
        for (; k < inputs; k++) held[k] &= table.holds(Bytes{int8_t(row[k].bits >> 8)})[0];
    }
    for (int64_t k = 0; k < inputs; k++)
        if (!held[k]) masks[k / 2 / twelve::MASK_PAIRS].exceptions |= 1u << k / 2 % twelve::MASK_PAIRS;
    int64_t total = 0;
    for (int64_t i = 0; i < ceil_div(inputs, 2 * twelve::MASK_PAIRS); i++)
        masks[i].before = total, total += __builtin_popcount(masks[i].exceptions);
    return total;
}

// Each sixteen bytes are eight weights from each half of the plain pair: see twelve::place.
void compress_pair(const bf16 *plain, int width, const Table &table, uint8_t *to) {
    for (int at = 0; at < width; at += 16) {
        Bytes nibbles = {};
        for (int half = 0; half < 2; half++) {
            const bf16 *from = plain + (half * width + at) / 2;
            const Bytes low = bytes_of<0>(from, from + width);
            memcpy(to + half * width + at, &low, sizeof low);
            nibbles |= table.index_of(bytes_of<8>(from, from + width)) << 4 * half;
        }
        memcpy(to + 2 * width + at, &nibbles, sizeof nibbles);
    }
}

void compress_panel(const Matrix &m, int64_t index, const bf16 *weight, const twelve::Header &header) {
    const int width = m.width;
    bf16 *plain = static_cast<bf16 *>(scratch(plain_panel_bytes(m)));
    fill_panel(m, index, weight, plain);
    const Table table(header);
    const auto *masks = reinterpret_cast<const twelve::Mask *>(m.data + header.masks);
    const auto *exceptions = reinterpret_cast<const bf16 *>(m.data + header.exceptions);
    uint8_t *to = reinterpret_cast<uint8_t *>(m.data + header.pairs);
    for (int64_t pair = 0; pair < ceil_div(m.inputs, 2); pair++, plain += 2 * width, to += 3 * width) {
        compress_pair(plain, width, table, to);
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
