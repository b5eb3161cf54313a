// The Python bindings.
#include <nanobind/stl/pair.h>

#include "checked_cache.h"
#include "checked_drafts.h"
#include "checked_encoder.h"
#include "checked_convolution.h"
#include "checked_matrices.h"
#include "checked_rows.h"
#include "checked_sparse.h"
#include "checked_states.h"
#include "checked_tokens.h"
#include "checked_weights.h"
#include "processor.h"
#include "tape.h"
#include "team.h"

using namespace draftmesh;

NB_MODULE(_cpu, m) {
    using namespace nb::literals;
    nb::set_leak_warnings(false);  // workers exit with their model loaded

    m.def("supported", &supported, nb::rv_policy::reference);
    m.def("page_in", &page_in);
    m.def("set_threads", &set_threads);
    m.def("start_timing_tasks", &start_timing_tasks);
    m.def("stop_timing_tasks", &stop_timing_tasks);

    nb::class_<Ops>(m, "Ops").def_ro("name", &Ops::name).def_ro("inexact", &Ops::inexact);
    nb::class_<PackedMatrix>(m, "PackedMatrix")
        .def_static("floats", &packed_floats)
        .def_static("int8", &packed_int8)
        .def_static("fp8", &packed_fp8)
        .def_static("grouped", &packed_grouped, "ops"_a, "allocate"_a, nb::kw_only(), "inputs"_a, "bits"_a,
                    "zero"_a, "table"_a, "order"_a, "fields"_a, "scales"_a, "offsets"_a = nb::none(),
                    "scale_factors"_a = nb::none(), "offset_factors"_a = nb::none(), "fp8_factors"_a,
                    "codebook"_a.none(), "indices"_a = nb::none());
    nb::class_<PackedStack>(m, "PackedStack").def(nb::init<std::vector<PackedMatrix>>());
    nb::class_<PagedCache>(m, "PagedCache")
        .def(nb::init<const Ops &, PagedCache::Blocks, int, int, int, int, int, int, int, int>())
        .def("move", &PagedCache::move);
    nb::class_<Prepared>(m, "Prepared");
    nb::class_<PagedAttention, Prepared>(m, "PagedAttention")
        .def(nb::init<const PagedCache &, PagedAttention::Spans>(), nb::keep_alive<1, 2>());
    nb::class_<StateCache>(m, "StateCache")
        .def(nb::init<const Ops &, StateCache::Slots, int, int, int, int, int, int, bool>())
        .def("commit", &StateCache::commit);
    nb::class_<Recurrence, Prepared>(m, "Recurrence")
        .def(nb::init<StateCache &, Recurrence::Spans>(), nb::keep_alive<1, 2>());
    def_tape(m);

    def_kernel(m, "linear", &checked_linear);
    def_kernel(m, "embed", &checked_embed);
    def_kernel(m, "chosen", &checked_chosen);
    def_kernel(m, "rope_and_store", &checked_rope_and_store);
    def_kernel(m, "store_latents", &checked_store_latents);
    def_kernel(m, "load_latents", &checked_load_latents);
    def_kernel(m, "attend", &checked_attend);
    def_kernel(m, "attend_piece", &checked_attend_piece);
    def_kernel(m, "choose_keys", &checked_choose_keys);
    def_kernel(m, "attend_chosen", &checked_attend_chosen);
    def_kernel(m, "delta_net", &checked_delta_net);
    def_kernel(m, "mamba", &checked_mamba);
    def_kernel(m, "sigmoid_gate", &checked_sigmoid_gate);
    def_kernel(m, "rms_norm", &checked_rms_norm);
    def_kernel(m, "layer_norm", &checked_layer_norm);
    def_kernel(m, "attend_all", &checked_attend_all);
    def_kernel(m, "gelu_erf", &checked_activate<Ungated::gelu_erf>);
    def_kernel(m, "gelu_tanh", &checked_activate<Ungated::gelu_tanh>);
    def_kernel(m, "relu2", &checked_activate<Ungated::relu2>);
    def_kernel(m, "tanh", &checked_activate<Ungated::tanh>);
    def_kernel(m, "soft_cap", &checked_soft_cap);
    def_kernel(m, "rotate", &checked_rotate);
    def_kernel(m, "route", &checked_route);
    def_kernel(m, "filter", &checked_filter);
    def_kernel(m, "sample", &checked_sample);
    m.def("gumbel_of", &gumbel_of);
    m.def("choices", &choices);
    def_kernel(m, "look_up", &look_up);
    def_kernel(m, "shortlist_logits", &shortlist_logits);
    def_kernel(m, "logprobs", &checked_logprobs);
    def_kernel(m, "exp", &elementwise<elementary::exp>);
    def_kernel(m, "log", &elementwise<elementary::log>);
    def_kernel(m, "sin", &elementwise<elementary::sin>);
    def_kernel(m, "cos", &elementwise<elementary::cos>);
    def_kernel(m, "gated_silu", &checked_gated<Activation::silu>);
    def_kernel(m, "gated_gelu", &checked_gated<Activation::gelu>);
    def_kernel(m, "gated_clamped", &checked_gated_clamped);
    def_kernel(m, "scale_add", &scale_add);
    def_kernel(m, "scale_add_chosen", &scale_add_chosen);
    def_kernel(m, "copy_columns", &copy_columns);
    def_kernel(m, "weighted_sum", &weighted_sum);
    def_kernel(m, "convolve_blocks", &convolve_blocks);
}
