// What tiles, kernels and quantizers take for granted. A spec that breaks a rule does not compile.

#include <algorithm>

#include "formats/table.hpp"

namespace packmul {
namespace {

template <class Rule>
consteval bool all_specs_follow(Rule rule) {
  return std::ranges::all_of(format_specs, rule);
}

constexpr bool fits_block(const FormatSpec& spec, const Field& field) {
  if (field.count == 0) return true;
  const int stripes = (field.count / field.stripe - 1) / (8 / field.width) + 1;
  const int numbers = field.part == Part::Codes ? spec.layout.block : 2 * max_groups;
  return field.byte + stripes * field.stripe <= spec.block_bytes &&
         field.first + field.count <= numbers;
}

constexpr bool fits_block(const FormatSpec& spec, const BitField& field) {
  if (field.count == 0) return true;
  const int last = field.count - 1;
  const int bits = last / field.run * field.run_stride() + (last % field.run + 1) * field.width;
  return 8 * field.byte + field.bit + bits <= 8 * spec.block_bytes;
}

constexpr bool numbers_lie_in_block(const FormatSpec& spec) {
  const auto fits = [&](const auto& field) { return fits_block(spec, field); };
  const bool has_half = spec.layout.scale == Scale::Half;
  return std::ranges::all_of(spec.fields, fits) && std::ranges::all_of(spec.bit_fields, fits) &&
         (!has_half || std::max(spec.scale_byte, spec.offset_byte) + 2 <= spec.block_bytes);
}

constexpr bool long_groups_are_plain(const FormatSpec& spec) {
  const Layout& layout = spec.layout;
  return layout.scale != Scale::Half || layout.group <= 32 ||
         (layout.offset == Offset::None && level_count(layout) <= 4);
}

constexpr bool has_numbers_of(const Layout& layout, const Layout& other) {
  return layout.block == other.block && layout.group == other.group &&
         layout.scale == other.scale && layout.scale_divisor == other.scale_divisor &&
         layout.table == other.table;
}

constexpr bool byte_scales_are_for_fp4(const FormatSpec& spec) {
  if (spec.fit == Fit::Exponent || spec.layout.scale == Scale::PowerOfTwo)
    return has_numbers_of(spec.layout, spec::mxfp4.layout);
  if (spec.fit == Fit::Float8Scales || spec.layout.scale == Scale::Float8)
    return has_numbers_of(spec.layout, spec::nvfp4.layout);
  return true;
}

static_assert(format_specs.back().layout.scale == Scale::Grouped &&
                  format_specs.back().name == spec::int8_in_groups.name,
              "int8_in_groups stays last in format_specs");
static_assert(all_specs_follow(numbers_lie_in_block), "a field lies outside its block");
static_assert(all_specs_follow(long_groups_are_plain),
              "groups of more than 32 values take no offset, and at most four levels");
static_assert(all_specs_follow(byte_scales_are_for_fp4),
              "scales of one byte need the blocks and levels of mxfp4 or nvfp4");

}  // namespace
}  // namespace packmul
