#include "packmul/format.hpp"

#include <algorithm>
#include <cmath>

#include "formats/elements.hpp"
#include "formats/names.hpp"
#include "formats/table.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

int bytes_beside_codes(const Grouping& groups) {
  return scale_bytes(groups.scale_type) + (groups.has_zero_points ? 1 : 0);
}

}  // namespace

Format::Format(std::string_view name) {
  const NamedFormat found = parse_format(name);
  index_ = found.index;
  groups_ = found.groups;
}

std::string Format::name() const { return format_name({index_, groups_}); }
std::string_view Format::base_name() const noexcept { return format_specs[index_].name; }

int Format::block_values() const noexcept {
  return has_row_scales() || is_grouped() ? 1 : format_specs[index_].layout.block;
}
int Format::block_bytes() const noexcept { return format_specs[index_].block_bytes; }
int Format::code_bits() const noexcept { return format_specs[index_].layout.code_bits; }

double Format::bits() const noexcept {
  if (!is_grouped()) return 8.0 * block_bytes() / block_values();
  if (groups_.values == whole_row) return code_bits();
  return code_bits() + 8.0 * bytes_beside_codes(groups_) / groups_.values;
}

int Format::group_values() const noexcept {
  if (is_grouped()) return groups_.values;
  const Layout& layout = format_specs[index_].layout;
  const bool has_grids = layout.family == Family::Codes || layout.family == Family::BaseThree;
  return has_grids && !has_row_scales() ? layout.group : 0;
}

std::vector<float> Format::levels() const {
  const Layout& layout = format_specs[index_].layout;
  std::vector<float> all(group_values() > 0 || has_row_scales() ? level_count(layout) : 0);
  for (int code = 0; code < std::ssize(all); ++code) {
    all[code] =
        is_grouped() ? code_values(*this)[code] : static_cast<float>(level_at(layout, code));
  }
  std::erase_if(all, [](float level) { return !std::isfinite(level); });
  if (is_grouped() && groups_.scale_type == ScaleType::E8M0 && !holds_small_floats(layout))
    std::erase(all, -128 * mxint8_unit);
  std::ranges::sort(all);
  all.erase(std::ranges::unique(all).begin(), all.end());
  return all;
}

bool Format::has_row_scales() const noexcept {
  return format_specs[index_].layout.scale == Scale::Row;
}
bool Format::is_sparse() const noexcept { return format_specs[index_].is_sparse; }

std::int64_t Format::row_bytes(std::int64_t columns) const noexcept {
  if (is_grouped()) {
    return divide_up(columns, groups_.values) * bytes_beside_codes(groups_) +
           divide_up(columns * code_bits(), 8);
  }
  return columns / block_values() * block_bytes() + (has_row_scales() ? sizeof(float) : 0);
}

std::vector<Format> formats() {
  std::vector<Format> all;
  all.reserve(listed_specs.size());
  for (const FormatSpec& spec : listed_specs) all.emplace_back(spec.name);
  return all;
}

}  // namespace packmul
