// Kernel calls that are recorded once and played with no Python in between; see tape.py.
#pragma once

#include <functional>

#include "checked_cache.h"

namespace draftmesh {
namespace {

// Calls are recorded on buffers for `capacity` rows. A pass with fewer uses the start of each.
// Python keeps the arguments alive.
class Tape {
  public:
    explicit Tape(int64_t capacity) : capacity(capacity) { require(capacity > 0, "capacity must be positive"); }

    template <class... Args> void record(void (*kernel)(Args...), Args... args) {
        calls.push_back([=](const Pass &pass) { kernel(pass.adapt(args)...); });
    }

    void play(const PagedAttention *attention, int64_t rows) const {
        require(0 <= rows && rows <= capacity, "the pass has more rows than the tape");
        nb::gil_scoped_release unlocked;
        for (const auto &call : calls) call({attention, rows, capacity});
    }

  private:
    struct Pass {
        const PagedAttention *attention;
        int64_t rows, capacity;

        template <class T> T adapt(T value) const { return value; }
        template <class T> RowsOf<T> adapt(RowsOf<T> all) const {
            return {all.data, all.count / capacity * rows, all.width};
        }
        std::optional<Rows> adapt(std::optional<Rows> all) const { return all ? adapt(*all) : all; }
        const PagedAttention *adapt(const PagedAttention *) const { return attention; }
    };

    int64_t capacity;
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
