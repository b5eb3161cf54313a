// Views of Python's arrays. They hold no reference, so kernels can use them without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <stdexcept>
#include <string>

namespace nb = nanobind;

namespace draftmesh {
namespace {

template <class... Traits> using Array = nb::ndarray<Traits..., nb::c_contig, nb::device::cpu>;

// An activation: its last dimension is the width, and all others count as rows.
template <class T> struct RowsOf {
    T *data;
    int64_t count, width;

    T *operator[](int64_t row) const { return data + row * width; }
};

using Rows = RowsOf<const float>;
using Output = RowsOf<float>;

// A parameter of the model, such as a bias. Unlike rows, it is the same in every pass.
struct Vector {
    const float *data;
    int64_t size;
};

// What a cache has prepared for one pass. A tape is played with those of the current pass.
struct Prepared {
    virtual ~Prepared() = default;
};

// The type in which Python passes a kernel's argument, and the argument's view of it.
template <class T> struct Argument {
    using Python = T;
    static T view(T value) { return value; }
};

template <class T> struct Argument<RowsOf<T>> {
    using Python = Array<T>;
    static RowsOf<T> view(const Python &array) {
        const int64_t width = array.ndim() ? array.shape(array.ndim() - 1) : 1;
        return {array.data(), width ? int64_t(array.size()) / width : 0, width};
    }
};

template <> struct Argument<Vector> {
    using Python = Array<const float, nb::ndim<1>>;
    static Vector view(const Python &array) { return {array.data(), int64_t(array.size())}; }
};

template <class T> struct Argument<std::optional<T>> {
    using Python = std::optional<typename Argument<T>::Python>;
    static std::optional<T> view(const Python &value) {
        return value ? std::optional(Argument<T>::view(*value)) : std::nullopt;
    }
};

void require(bool condition, const char *message) {
    if (!condition) throw std::invalid_argument(message);
}

template <class T> void require_shape(RowsOf<T> rows, int64_t count, int64_t width, const char *name) {
    if (rows.count != count || rows.width != width)
        throw std::invalid_argument(std::string(name) + " must have shape [" + std::to_string(count) + ", " +
                                    std::to_string(width) + "]");
}

}  // namespace
}  // namespace draftmesh
