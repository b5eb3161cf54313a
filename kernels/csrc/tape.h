// Kernel calls that are recorded once and played with no Python in between; see tape.py.
#pragma once

#include <concepts>
#include <functional>
#include <typeindex>

#include "checked_cache.h"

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
        calls.push_back([=](const Pass &pass) { kernel(pass.adapt(args)...); });
    }

    void play(const Parts &parts, int64_t rows) const {
        require(kinds_of(parts) == kinds, "the pass has other caches than the tape");
        require(0 <= rows && rows <= capacity, "the pass has more rows than the tape");
        nb::gil_scoped_release unlocked;
        for (const auto &call : calls) call({traced, parts, rows, capacity});
    }

  private:
    struct Pass {
        const Parts &traced, &parts;
        int64_t rows, capacity;

        template <class T> T adapt(T value) const { return value; }
        template <class T> RowsOf<T> adapt(RowsOf<T> all) const {
            return {all.data, all.count / capacity * rows, all.width};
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
    std::vector<std::function<void(const Pass &)>> calls;
};

// Binds a kernel as `name(tape, *arguments)`, which runs it at once if there is no tape.
template <class... Args> void def_kernel(nb::module_ &m, const char *name, void (*kernel)(Args...)) {
    m.def(name, [kernel](std::optional<Tape *> tape, typename Argument<Args>::Python... args) {
        if (tape) return (*tape)->record(kernel, Argument<Args>::view(args)...);
        nb::gil_scoped_release unlocked;
        kernel(Argument<Args>::view(args)...);
    });
}

}  // namespace
}  // namespace draftmesh
