// Compiled once for each instruction set, with ISA defined as its name. Keep the standard
// library's templates out of here and of the headers below: see ops.h.
#include "attention.h"
#include "latent.h"
#include "pairs.h"
#include "rowwise.h"
#include "sparse.h"

#define QUOTED(name) #name
#define NAME_OF(macro) QUOTED(macro)

namespace draftmesh {

namespace compiled::ISA {
void linear(const Groups &, const Product &);  // in isa_linear.cpp
extern const DeltaNetOps delta_net;            // in isa_delta_net.cpp
extern const EncoderOps encoder;               // in isa_encoder.cpp
}

const Ops ISA = {NAME_OF(ISA), PANEL_WIDTH, READS_12_BITS,
                 compiled::ISA::linear, attention, latent_attention, choose_keys, attend_chosen,
                 attend_piece, rms_norm, gated,
                 gated_clamped, soft_cap, scale_add, &compiled::ISA::delta_net, &compiled::ISA::encoder};

}  // namespace draftmesh
