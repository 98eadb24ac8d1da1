#pragma once

// The codes and scales of grouped formats as numbers, in plain C++.

#include <array>
#include <cstdint>

#include "formats/levels.hpp"
#include "packmul/format.hpp"

namespace packmul {

using CodeValues = std::array<float, 256>;

/// What each code stands for, before its zero point and scale.
const CodeValues& code_values(Format format);

int scale_bytes(ScaleType type);
float scale_from_bits(ScaleType type, std::uint32_t bits);
/// The nearest, or for E8M0 the power of two below.
std::uint32_t scale_to_bits(ScaleType type, float scale);

}  // namespace packmul
