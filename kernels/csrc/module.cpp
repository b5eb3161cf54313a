// The Python bindings.
#include "checked.h"
#include "processor.h"
#include "tape.h"

using namespace draftmesh;

NB_MODULE(_cpu, m) {
    using namespace nb::literals;
    nb::set_leak_warnings(false);  // workers exit with their model loaded

    m.def("supported", &supported, nb::rv_policy::reference);
    m.def("set_threads", &set_threads);
    m.def("sample", &checked_sample);
    m.def("route", &checked_route);

    nb::class_<Ops>(m, "Ops")
        .def_ro("name", &Ops::name)
        .def("attend_piece", &checked_attend_piece)
        .def("rms_norm", &checked_rms_norm)
        .def("gated_silu", &checked_gated_silu);

    nb::class_<PackedMatrix>(m, "PackedMatrix")
        .def(nb::init<const Ops &, Array<nb::ro, nb::ndim<2>>, std::optional<Row>, nb::callable>(),
             "ops"_a, "weight"_a, "scales"_a.none(), "allocate"_a)
        .def("linear", &PackedMatrix::linear, "x"_a, "bias"_a.none(), "residual"_a.none(), "y"_a.noconvert())
        .def("embed", &PackedMatrix::embed, "ids"_a, "y"_a.noconvert());

    nb::class_<PackedStack>(m, "PackedStack")
        .def(nb::init<std::vector<PackedMatrix>>())
        .def("chosen", &PackedStack::chosen, "x"_a, "which"_a, "y"_a.noconvert());

    nb::class_<PagedCache>(m, "PagedCache")
        .def(nb::init<const Ops &, PagedCache::Blocks, int, int, int, int, int, int, int, int>())
        .def("latents", &PagedCache::latents)
        .def("move", &PagedCache::move);

    nb::class_<PagedAttention>(m, "PagedAttention")
        .def(nb::init<const PagedCache &, PagedAttention::Spans>(), nb::keep_alive<1, 2>())
        .def("rope_and_store", &PagedAttention::rope_and_store)
        .def("store_latents", &PagedAttention::store_latents)
        .def("attend", &PagedAttention::attend, "layer"_a, "queries"_a, "scale"_a, "window"_a.none(),
             "y"_a.noconvert());

    nb::class_<Tape>(m, "Tape")
        .def(nb::init<>())
        .def("linear", &Tape::linear, "matrix"_a, "x"_a, "bias"_a.none(), "residual"_a.none(), "y"_a)
        .def("rms_norm", &Tape::rms_norm)
        .def("gated_silu", &Tape::gated_silu)
        .def("rope_and_store", &Tape::rope_and_store)
        .def("attend", &Tape::attend, "layer"_a, "queries"_a, "scale"_a, "window"_a.none(), "y"_a)
        .def("play", &Tape::play, "attention"_a, "buffers"_a.noconvert());
}
