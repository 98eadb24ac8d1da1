#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <utility>

#include "formats/floats.hpp"
#include "formats/ggml_blocks.hpp"
#include "formats/ggml_codebooks.hpp"
#include "formats/ggml_fp4.hpp"
#include "formats/ggml_iq4.hpp"
#include "formats/ggml_k.hpp"
#include "formats/ggml_low_bits.hpp"
#include "formats/grouped.hpp"
#include "formats/int8.hpp"

namespace packmul {

/// Every format. Tiles, kernels, quantizers, tests and the command line all enumerate this.
inline constexpr std::array format_specs{
    spec::q4_0,       spec::q4_1,        spec::q5_0,           spec::q5_1,
    spec::q8_0,       spec::q2_k,        spec::q3_k,           spec::q4_k,
    spec::q5_k,       spec::q6_k,        spec::iq4_nl,         spec::iq4_xs,
    spec::iq1_s,      spec::iq1_m,       spec::iq2_xxs,        spec::iq2_xs,
    spec::iq2_s,      spec::iq3_xxs,     spec::iq3_s,          spec::tq1_0,
    spec::tq2_0,      spec::q1_0,        spec::q2_0,           spec::mxfp4,
    spec::nvfp4,      spec::f16,         spec::bf16,           spec::f32,
    spec::int8,       spec::sparse_int8, spec::int2,           spec::int3,
    spec::int4,       spec::nf4,         spec::bnb_fp4,        spec::fp8,
    spec::fp8_e5m2,   spec::mxfp8,       spec::mxfp8_e5m2,     spec::mxfp6,
    spec::mxfp6_e3m2, spec::mxint8,      spec::int8_in_groups,
};

inline constexpr std::size_t format_count = format_specs.size();

/// The last has no name of its own.
inline constexpr std::span listed_specs(format_specs.data(), format_count - 1);

/// An array of `make.operator()<index>()` for each format.
template <class Make>
consteval auto for_each_format(Make make) {
  return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array{make.template operator()<Index>()...};
  }
  (std::make_index_sequence<format_count>{});
}

}  // namespace packmul
