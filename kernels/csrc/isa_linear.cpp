// The linear layers of one instruction set. They take most of the build's time, so they are
// compiled apart from isa.cpp, whose rules hold here too.
#include "linear.h"

namespace draftmesh::compiled::ISA {

void linear(const Groups &groups, const Product &product) { draftmesh::linear(groups, product); }

}  // namespace draftmesh::compiled::ISA
