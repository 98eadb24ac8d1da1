#include "packmul/format.hpp"

#include <algorithm>
#include <numeric>
#include <string>

#include "formats/table.hpp"
#include "runtime/message.hpp"

namespace packmul {
namespace {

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
  for (const FormatSpec& spec : format_specs) {
    nearest = std::min(nearest, edit_distance(wanted, spec.name));
  }
  std::string near;
  std::string all;
  for (const FormatSpec& spec : format_specs) {
    if (edit_distance(wanted, spec.name) == nearest) add_to_list(near, spec.name);
    add_to_list(all, spec.name);
  }
  fail("unknown format ", quoted_name(name), ".", near.empty() ? "" : " Did you mean " + near + "?",
       " The formats are ", all, ".");
}

}  // namespace

Format::Format(std::string_view name) {
  const std::string wanted = lower_case(name);
  while (format_specs[index_].name != wanted) {
    if (++index_ == format_count) fail_unknown(name);
  }
}

std::string_view Format::name() const noexcept { return format_specs[index_].name; }
int Format::block_values() const noexcept {
  return has_row_scales() ? 1 : format_specs[index_].layout.block;
}
int Format::block_bytes() const noexcept { return format_specs[index_].block_bytes; }
int Format::group_values() const noexcept {
  const Layout& layout = format_specs[index_].layout;
  const bool has_grids = layout.family == Family::Codes || layout.family == Family::BaseThree;
  return has_grids && !has_row_scales() ? layout.group : 0;
}

std::vector<int> Format::levels() const {
  const Layout& layout = format_specs[index_].layout;
  std::vector<int> all(group_values() > 0 || has_row_scales() ? level_count(layout) : 0);
  for (int code = 0; code < std::ssize(all); ++code) all[code] = level_at(layout, code);
  std::ranges::sort(all);
  all.erase(std::ranges::unique(all).begin(), all.end());
  return all;
}

bool Format::has_row_scales() const noexcept {
  return format_specs[index_].layout.scale == Scale::Row;
}
bool Format::is_sparse() const noexcept { return format_specs[index_].is_sparse; }

std::int64_t Format::row_bytes(std::int64_t columns) const noexcept {
  return columns / block_values() * block_bytes() + (has_row_scales() ? sizeof(float) : 0);
}

std::vector<Format> formats() {
  std::vector<Format> all;
  all.reserve(format_count);
  for (const FormatSpec& spec : format_specs) all.emplace_back(spec.name);
  return all;
}

}  // namespace packmul
