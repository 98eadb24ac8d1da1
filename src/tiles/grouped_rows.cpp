#include "tiles/grouped_rows.hpp"

#include <algorithm>

#include "formats/elements.hpp"
#include "formats/table.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/parallel.hpp"
#include "tiles/row_codec.hpp"
#include "tiles/row_place.hpp"
#include "tiles/row_words.hpp"

namespace packmul {
namespace {

using rows::Index;

/// Moves whole steps of one row. `first` is the first step's first line.
template <int Bits, bool ByColumns>
struct Steps {
  static constexpr int step_bytes = Bits * line_bytes;

  static void put(const std::uint8_t* codes, Index count, std::uint8_t* first, int lane) {
    for (; count > 0; --count, codes += step_columns, first += step_bytes) {
      if constexpr (ByColumns) {
        std::uint8_t lines[step_bytes];
        rows::put_quads<Bits, step_quads>(codes, lines);
#pragma GCC unroll 32
        for (int i = 0; i < 4 * Bits; ++i)
          first[i * tile_rows + lane] = lines[i / 4 * line_bytes + i % 4];
      } else {
        rows::put_quads<Bits, step_quads>(codes, first + 4 * lane);
      }
    }
  }

  static void get(const std::uint8_t* first, int lane, Index count, std::uint8_t* codes) {
    for (; count > 0; --count, codes += step_columns, first += step_bytes) {
      if constexpr (ByColumns) {
        std::uint8_t lines[step_bytes];
#pragma GCC unroll 32
        for (int i = 0; i < 4 * Bits; ++i)
          lines[i / 4 * line_bytes + i % 4] = first[i * tile_rows + lane];
        rows::get_quads<Bits, step_quads>(lines, codes);
      } else {
        rows::get_quads<Bits, step_quads>(first + 4 * lane, codes);
      }
    }
  }
};

struct StepCodec {
  void (*put)(const std::uint8_t* codes, Index count, std::uint8_t* first, int lane) = nullptr;
  void (*get)(const std::uint8_t* first, int lane, Index count, std::uint8_t* codes) = nullptr;
  /// Tiles count two's complement codes from -128, as the kernels for all plain codes expect.
  bool is_signed = false;
};

constexpr auto step_codecs = for_each_format([]<std::size_t Format>() {
  constexpr const FormatSpec& spec = format_specs[Format];
  if constexpr (spec.layout.scale == Scale::Grouped) {
    using Codec = Steps<spec.layout.code_bits, holds_small_floats(spec.layout)>;
    return StepCodec{Codec::put, Codec::get,
                     spec.layout.element == Element::Integers && !spec.groups.has_zero_points};
  } else {
    return StepCodec{};
  }
});

void flip_signs(std::span<std::uint8_t> codes) {
  for (std::uint8_t& code : codes) code ^= 0x80;
}

void put_row(Format format, const GroupedHead& head, GroupedRow& row, std::uint8_t* tile,
             int lane) {
  const int size = scale_bytes(head.scale_type);
  std::uint8_t* entry = tile;
  for (std::size_t group = 0; group < row.scales.size(); ++group, entry += head.entry_bytes) {
    for (int i = 0; i < size; ++i)
      entry[lane * size + i] = static_cast<std::uint8_t>(row.scales[group] >> (8 * i));
    if (head.zero_points_at > 0) entry[head.zero_points_at + lane] = row.zero_points[group];
  }
  const StepCodec& codec = step_codecs[format.index()];
  if (codec.is_signed) flip_signs(row.codes);
  codec.put(row.codes.data(), std::ssize(row.codes) / step_columns, tile + head.bytes, lane);
  if (codec.is_signed) flip_signs(row.codes);
}

}  // namespace

GroupedHead grouped_head(Format format, std::int64_t columns) {
  if (!format.is_grouped()) return {};
  const Grouping& groups = format.groups();
  const int scales = tile_rows * scale_bytes(groups.scale_type);
  const int entry = scales + (groups.has_zero_points ? tile_rows : 0);
  // Kernels read the groups of whole steps.
  const std::int64_t count = divide_up(round_up(columns, step_columns), groups.values);
  return {.bytes = static_cast<std::size_t>(round_up(count * entry, line_bytes)),
          .group = static_cast<unsigned>(groups.values),
          .entry_bytes = entry,
          .zero_points_at = groups.has_zero_points ? scales : 0,
          .scale_type = groups.scale_type};
}

GroupedRow::GroupedRow(Format format, std::int64_t columns)
    : codes(round_up(columns, step_columns)),
      scales(divide_up(columns, format.group_values())),
      zero_points(scales.size()) {}

Weight pack_grouped(Format format, std::int64_t rows, std::int64_t columns, std::int64_t cost,
                    const std::function<void(std::int64_t, GroupedRow&)>& source,
                    const Executor& executor) {
  const GroupedHead head = grouped_head(format, columns);
  const std::size_t stride = tile_bytes(format, columns);
  const std::int64_t count = columns == 0 ? 0 : divide_up(rows, tile_rows);
  const std::shared_ptr<std::uint8_t> tiles = allocate_tiles(count * stride);
  parallel_for(executor, count, cost * tile_rows * columns, [&](std::int64_t tile) {
    GroupedRow row(format, columns);
    for (int lane = 0; lane < std::min<std::int64_t>(tile_rows, rows - tile * tile_rows); ++lane) {
      source(tile * tile_rows + lane, row);
      put_row(format, head, row, tiles.get() + tile * stride, lane);
    }
  });
  return Weight::from_tiles(tiles, count * stride, format, rows, columns);
}

GroupedRow read_grouped_row(const Weight& weight, std::int64_t row) {
  const Format format = weight.format();
  const GroupedHead head = grouped_head(format, weight.stored_columns());
  const auto [tile, lane] = locate(weight, row);
  const Index first = weight.first_column();
  GroupedRow numbers(format, first % head.group + weight.columns());

  const int size = scale_bytes(head.scale_type);
  const std::uint8_t* entry = tile + first / head.group * head.entry_bytes;
  for (std::size_t group = 0; group < numbers.scales.size(); ++group, entry += head.entry_bytes) {
    for (int i = 0; i < size; ++i)
      numbers.scales[group] |= std::uint32_t{entry[lane * size + i]} << (8 * i);
    if (head.zero_points_at > 0) numbers.zero_points[group] = entry[head.zero_points_at + lane];
  }

  std::vector<std::uint8_t>& codes = numbers.codes;
  const StepCodec& codec = step_codecs[format.index()];
  const Index steps = divide_up(first % step_columns + weight.columns(), step_columns);
  codes.resize(steps * step_columns);
  codec.get(tile + head.bytes + first / step_columns * row_codec(format).record_bytes, lane, steps,
            codes.data());
  if (codec.is_signed) flip_signs(codes);
  codes.erase(codes.begin(), codes.begin() + first % step_columns);
  codes.resize(weight.columns());
  codes.resize(round_up(weight.columns(), step_columns));
  return numbers;
}

}  // namespace packmul
