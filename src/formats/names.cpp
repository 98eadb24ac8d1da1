#include "formats/names.hpp"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <optional>

#include "formats/levels.hpp"
#include "formats/table.hpp"
#include "runtime/message.hpp"

namespace packmul {
namespace {

using Names = std::pair<std::string_view, std::string_view>;
constexpr std::array aliases{Names{"fp8_e4m3", "fp8"}, Names{"mxfp8_e4m3", "mxfp8"},
                             Names{"mxfp6_e2m3", "mxfp6"}};

// In the order of their enumerations. A group has its size instead.
constexpr std::array<std::string_view, 4> scaling_names{"", "row", "tensor", "block"};
constexpr std::array<std::string_view, 3> scale_type_names{"f16", "bf16", "f32"};

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == b[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

[[noreturn]] void fail_unknown(std::string_view name) {
  const std::string wanted = lower_case(name.substr(0, 32));
  std::size_t nearest =
      std::min<std::size_t>(3, (wanted.size() + 2) / 2);  // anything further is no near name
  for (const FormatSpec& spec : listed_specs) {
    nearest = std::min(nearest, edit_distance(wanted, spec.name));
  }
  std::string near;
  std::string all;
  for (const FormatSpec& spec : listed_specs) {
    if (edit_distance(wanted, spec.name) == nearest) add_to_list(near, spec.name);
    add_to_list(all, spec.name);
  }
  const bool is_mixture = wanted.find("_k_") != std::string::npos;
  fail("unknown format ", quoted_name(name), ".", near.empty() ? "" : " Did you mean " + near + "?",
       is_mixture ? " Only `packmul convert` makes mixtures of formats." : "", " The formats are ",
       all, ".");
}

/// Takes the last part off a name if it is one of these, and returns its place.
int take_option(std::string_view& name, std::span<const std::string_view> options) {
  const std::size_t cut = name.rfind('_');
  if (cut == std::string_view::npos || cut + 1 == name.size()) return -1;
  const auto found = std::ranges::find(options, name.substr(cut + 1));
  if (found == options.end()) return -1;
  name = name.substr(0, cut);
  return static_cast<int>(found - options.begin());
}

std::optional<std::int64_t> take_group_size(std::string_view& name) {
  const std::size_t cut = name.rfind("_g");
  if (cut == std::string_view::npos) return {};
  std::int64_t size = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + cut + 2, end, size);
  if (error != std::errc{} || stop != end) return {};
  name = name.substr(0, cut);
  return size;
}

void set_scaling(const FormatSpec& spec, Scaling scaling, Grouping& groups) {
  if (scaling != Scaling::Row && !holds_small_floats(spec.layout)) {
    fail(spec.name, " is scaled by group or by row. Only fp8 takes a scale for a ",
         scaling_names[static_cast<int>(scaling)], ".");
  }
  groups.scaling = scaling;
  groups.values = scaling == Scaling::Block ? square_block : whole_row;
}

void set_group_size(const FormatSpec& spec, std::int64_t size, Grouping& groups) {
  if (size <= 0 || size >= whole_row || size % least_group != 0)
    fail(spec.name, ": the group size must be a multiple of ", least_group, ", not ", size, ".");
  groups.scaling = Scaling::Group;
  groups.values = static_cast<int>(size);
}

}  // namespace

NamedFormat parse_format(std::string_view name) {
  const std::string lowered = lower_case(name);
  std::string_view base = lowered;
  const int scale_type = take_option(base, scale_type_names);
  const int scaling = take_option(base, scaling_names);
  const auto group_size = scaling < 0 ? take_group_size(base) : std::nullopt;
  const bool has_options = base.size() < lowered.size();
  for (const auto& [alias, meant] : aliases) base = base == alias ? meant : base;

  const auto* spec = std::ranges::find(format_specs, base, &FormatSpec::name);
  if (spec == format_specs.end()) fail_unknown(name);
  if (has_options && base == format_specs.back().name) spec = &format_specs.back();
  Grouping groups = spec->groups;
  if (has_options && (groups.values == 0 || groups.scale_type == ScaleType::E8M0))
    fail(spec->name, " has fixed groups and scales, so there is no ", quoted_name(name), ".");
  if (scale_type >= 0) groups.scale_type = static_cast<ScaleType>(scale_type);
  if (scaling >= 0) set_scaling(*spec, static_cast<Scaling>(scaling), groups);
  if (group_size) set_group_size(*spec, *group_size, groups);
  return {static_cast<std::size_t>(spec - format_specs.begin()), groups};
}

std::string format_name(const NamedFormat& format) {
  const auto& [index, groups] = format;
  const Grouping& usual = format_specs[index].groups;
  std::string name(format_specs[index].name);
  if (groups.values != usual.values || groups.scaling != usual.scaling ||
      index >= listed_specs.size()) {
    name += groups.scaling == Scaling::Group ? "_g" + std::to_string(groups.values) : "_";
    name += scaling_names[static_cast<int>(groups.scaling)];
  }
  if (groups.scale_type != usual.scale_type)
    name.append("_").append(scale_type_names[static_cast<int>(groups.scale_type)]);
  return name;
}

}  // namespace packmul
