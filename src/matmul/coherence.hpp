#pragma once

#include "matmul/call.hpp"
#include "weight/profile.hpp"

namespace packmul {

/// Fills in a profile's `Coherence`s from a sample of outputs. It needs its `effective_outputs`.
void measure_coherence(const Call& call, const Weight& weight, Profile& profile);

}  // namespace packmul
