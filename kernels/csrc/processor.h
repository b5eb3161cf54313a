#pragma once

#include <vector>

#include "ops.h"

namespace draftmesh {

// The instruction sets that this process may use, best first.
std::vector<const Ops *> supported();

}  // namespace draftmesh
