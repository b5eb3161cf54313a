// Kernel calls that are recorded once and played with no Python in between; see tape.py.
#pragma once

#include <concepts>
#include <functional>
#include <typeindex>

#include "checked_cache.h"
#include "shared_memory.h"

namespace draftmesh {
namespace {

// Calls are recorded on buffers for `capacity` rows. A pass with fewer uses the start of each.
// Python keeps the arguments alive.
class Tape {
  public:
    using Parts = std::vector<const Prepared *>;  // one for each cache

    Tape(int64_t capacity, Parts traced) : capacity(capacity), traced(traced), kinds(kinds_of(traced)) {
        require(capacity > 0, "capacity must be positive");
    }

    template <class... Args> void record(void (*kernel)(Args...), Args... args) {
        calls.push_back([=](Pass &pass) {
            if (pass.rows) kernel(pass.adapt(args)...);
        });
    }

    // For what no kernel does, such as a collective over the network. It gets the number of rows.
    void record_python(nb::handle function) {
        calls_python = true;
        calls.push_back([=](Pass &pass) {
            nb::gil_scoped_acquire locked;
            function(pass.all_rows);
        });
    }

    // Until `select_all`, calls see only the rows that have this key. Those must be consecutive.
    void select(Array<const int32_t> keys, int32_t key) {
        require(int64_t(keys.size()) == capacity, "each row needs one key");
        calls.push_back([first = keys.data(), key](Pass &pass) {
            pass.first_row = std::find(first, first + pass.all_rows, key) - first;
            pass.rows = std::count(first, first + pass.all_rows, key);
        });
    }

    void select_all() {
        calls.push_back([](Pass &pass) { pass.first_row = 0, pass.rows = pass.all_rows; });
    }

    // The buffers that `play` fills before the calls, and the one that it reads after them.
    void set_ends(std::vector<Array<>> new_inputs, Array<> new_result) {
        inputs = std::move(new_inputs), result = new_result;
    }

    void play(const Parts &parts, const std::vector<Array<>> &given, Array<> y) const {
        require(kinds_of(parts) == kinds, "the pass has other caches than the tape");
        require(result.is_valid() && given.size() == inputs.size(), "the pass has other inputs than the tape");
        const int64_t rows = y.ndim() ? y.shape(0) : -1;
        require(0 <= rows && rows <= capacity, "the pass has more rows than the tape");
        const auto fits = [&](const Array<> &x, const Array<> &buffer) {
            return x.dtype() == buffer.dtype() && x.size() * capacity == buffer.size() * rows;
        };
        require(fits(y, result) && std::ranges::equal(given, inputs, fits), "the pass has other shapes than the tape");
        nb::gil_scoped_release unlocked;
        const auto copy = [](const Array<> &from, size_t bytes, const Array<> &to) {
            std::copy_n(static_cast<const char *>(from.data()), bytes, static_cast<char *>(to.data()));
        };
        for (size_t i = 0; i < given.size(); i++) copy(given[i], given[i].nbytes(), inputs[i]);
        // Logits are too large to copy, so y stands in for the result's buffer where it can.
        const bool copies = calls_python || std::ranges::any_of(inputs, [&](auto &x) { return x.data() == result.data(); });
        Pass pass{traced, parts, capacity, rows, 0, rows, copies ? nullptr : result.data(), y.data()};
        for (const auto &call : calls) call(pass);
        if (copies) copy(result, y.nbytes(), y);
    }

  private:
    struct Pass {
        const Parts &traced, &parts;
        int64_t capacity, all_rows, first_row, rows;
        void *replaced, *replacement;

        template <class T> T adapt(T value) const { return value; }
        template <class T> RowsOf<T> adapt(RowsOf<T> all) const {
            if (all.data == replaced) all.data = static_cast<T *>(replacement);
            return {all[all.count / capacity * first_row], all.count / capacity * rows, all.width};
        }
        std::optional<Rows> adapt(std::optional<Rows> all) const { return all ? adapt(*all) : all; }
        template <std::derived_from<Prepared> T> const T *adapt(const T *part) const {
            return static_cast<const T *>(parts.at(std::find(traced.begin(), traced.end(), part) - traced.begin()));
        }
    };

    static std::vector<std::type_index> kinds_of(const Parts &parts) {
        std::vector<std::type_index> kinds;
        for (const Prepared *part : parts) kinds.emplace_back(typeid(*part));
        return kinds;
    }

    int64_t capacity;
    Parts traced;
    std::vector<std::type_index> kinds;
    std::vector<Array<>> inputs;
    Array<> result;
    bool calls_python = false;
    std::vector<std::function<void(Pass &)>> calls;
};

// Binds a kernel as `name(tape, *arguments)`, which runs it at once if there is no tape.
template <class... Args> void def_kernel(nb::module_ &m, const char *name, void (*kernel)(Args...)) {
    m.def(name, [kernel](std::optional<Tape *> tape, typename Argument<Args>::Python... args) {
        if (tape) return (*tape)->record(kernel, Argument<Args>::view(args)...);
        nb::gil_scoped_release unlocked;
        kernel(Argument<Args>::view(args)...);
    });
}

void subtract(RowsOf<const int32_t> x, int32_t amount, RowsOf<int32_t> y) {
    require_shape(y, x.count, x.width, "y");
    for (int64_t i = 0; i < x.count * x.width; i++) y.data[i] = int64_t(x.data[i]) - amount;
}

// Binds the tape, and what ranks record on it besides the kernels.
inline void def_tape(nb::module_ &m) {
    nb::class_<Tape>(m, "Tape")
        .def(nb::init<int64_t, Tape::Parts>())
        .def("record_python", &Tape::record_python)
        .def("select", &Tape::select)
        .def("select_all", &Tape::select_all)
        .def("set_ends", &Tape::set_ends)
        .def("play", &Tape::play);
    nb::class_<SharedMemory>(m, "SharedMemory").def(nb::init<SharedMemory::Bytes, int, int, double>());
    def_kernel(m, "gather", &gather);
    def_kernel(m, "merge", &merge);
    def_kernel(m, "subtract", &subtract);
}

}  // namespace
}  // namespace draftmesh
