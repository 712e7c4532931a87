#pragma once

#include <vector>

#include "loops.h"

namespace moejax {

// Takes each of the rows through its slot's state, in order. Those of one slot are neighbours.
void apply_delta_rule(const DeltaLayer&, const std::vector<Row>&);

}  // namespace moejax
