#pragma once

#include "packmul/attention.hpp"

namespace packmul {

/// Throws an Error unless queries of that width can attend to such a cache with these options.
void check_attention(std::int64_t width, const KvCache& cache, const AttentionOptions& options);

}  // namespace packmul
