#include "tiles/grouped_blocks.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "formats/elements.hpp"
#include "formats/levels.hpp"
#include "formats/table.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

using Index = std::int64_t;

/// Codes side by side, lowest bits first. Eight fill whole bytes.
template <int Bits>
struct BitStream {
  static void read(const std::uint8_t* __restrict bytes, Index count,
                   std::uint8_t* __restrict codes) {
    const Index whole = 8 % Bits == 0 ? count * Bits / 8 : 0;
    constexpr int each = 8 / Bits;
    for (Index byte = 0; byte < whole; ++byte) {
      for (int i = 0; i < each; ++i)
        codes[byte * each + i] = bytes[byte] >> (i * Bits) & ((1 << Bits) - 1);
    }
    for (Index i = whole * each; i < count; ++i) {
      const unsigned pair = bytes[i * Bits / 8] | bytes[(i * Bits + Bits - 1) / 8] << 8;
      codes[i] = pair >> (i * Bits % 8) & ((1 << Bits) - 1);
    }
  }

  /// The codes are padded with zeros to a multiple of eight.
  static void write(const std::uint8_t* codes, Index count, std::uint8_t* bytes) {
    for (; count > 0; count -= 8, codes += 8, bytes += Bits) {
      std::uint64_t eight = 0;
      for (int i = 0; i < 8; ++i) eight |= std::uint64_t{codes[i]} << (i * Bits);
      if (count < 8) return void(std::memcpy(bytes, &eight, divide_up(count * Bits, 8)));
      std::memcpy(bytes, &eight, Bits);
    }
  }
};

template <class Visit>
void with_bit_stream(Format format, Visit visit) {
  switch (format.code_bits()) {
    case 2:
      return visit(BitStream<2>{});
    case 3:
      return visit(BitStream<3>{});
    case 4:
      return visit(BitStream<4>{});
    case 6:
      return visit(BitStream<6>{});
    default:
      return visit(BitStream<8>{});
  }
}

/// Kernels would take an E4M3's NaN for a number, so only a scale may make a value not finite.
void check_codes(const char* operation, Format format, const GroupedRow& numbers, Index row) {
  const Layout& layout = format_specs[format.index()].layout;
  const bool has_specials = holds_small_floats(layout) && layout.code_bits == 8;
  const std::uint8_t mask = has_specials ? 0x7F : 0xFF;
  const int most = has_specials ? small_float_of(layout).largest_code : layout.top_code();
  std::uint8_t highest = 0;
  for (const std::uint8_t code : numbers.codes)
    highest = std::max<std::uint8_t>(highest, code & mask);
  for (Index column = 0; std::cmp_greater(highest, most) && column < std::ssize(numbers.codes);
       ++column) {
    if ((numbers.codes[column] & mask) <= most) continue;
    if (!has_specials) {
      fail(operation, ": the code ", int{numbers.codes[column]}, " at row ", row, ", column ",
           column, " does not fit the ", layout.code_bits, " bits of ", format.name(), ".");
    }
    const std::uint32_t scale = numbers.scales[column / format.group_values()];
    if (std::isfinite(scale_from_bits(format.groups().scale_type, scale))) {
      fail(operation, ": the ", format.name(), " weight holds NaN or Inf at row ", row, ", column ",
           column, ".");
    }
  }
}

void check_parts(const char* operation, Format format, Index rows, Index columns, std::size_t codes,
                 std::pair<Index, Index> scales, std::size_t zero_points) {
  if (!format.is_grouped()) fail(operation, ": ", format.name(), " is no grouped format.");
  const Index groups = divide_up(columns, format.group_values());
  const Index needed_zero_points = format.groups().has_zero_points ? rows * groups : 0;
  if (std::cmp_equal(codes, rows * columns) && scales == std::pair(rows, groups) &&
      std::cmp_equal(zero_points, needed_zero_points)) {
    return;
  }
  fail(operation, ": a ", rows, " x ", columns, " weight in ", format.name(), " has ",
       rows * columns, " codes, ", rows, " x ", groups, " scales and ", needed_zero_points,
       " zero points, not ", codes, ", ", scales.first, " x ", scales.second, " and ", zero_points,
       ".");
}

/// Throws an Error unless the view's groups are the stored ones, or parts of them at the end.
void check_starts_a_group(const char* operation, const Weight& weight) {
  const int group = weight.format().group_values();
  const Index skipped = weight.first_column() % group;
  if (skipped == 0 || skipped + weight.columns() <= group) return;
  fail(operation, ": columns ", weight.first_column(), " to ",
       weight.first_column() + weight.columns(), " cut through ", weight.format().name(),
       "'s groups of ", group, " values.");
}

}  // namespace

std::size_t grouped_blocks_size(const Weight& weight) {
  check_starts_a_group("to_blocks", weight);
  return weight.rows() * weight.format().row_bytes(weight.columns());
}

Weight grouped_from_blocks(std::span<const std::uint8_t> blocks, Format format, Index rows,
                           Index columns, const Executor& executor) {
  const Grouping groups = format.groups();
  const int size = scale_bytes(groups.scale_type);
  const auto read_row = [&](Index row, GroupedRow& numbers) {
    const std::uint8_t* bytes = blocks.data() + row * format.row_bytes(columns);
    with_bit_stream(format, [&]<int Bits>(BitStream<Bits> stream) {
      for (Index group = 0, first = 0; first < columns; ++group, first += groups.values) {
        const Index count = std::min<Index>(groups.values, columns - first);
        numbers.scales[group] = 0;
        for (int i = 0; i < size; ++i) numbers.scales[group] |= std::uint32_t{*bytes++} << (8 * i);
        if (groups.has_zero_points) numbers.zero_points[group] = *bytes++;
        stream.read(bytes, count, &numbers.codes[first]);
        bytes += divide_up(count * Bits, 8);
      }
    });
    check_codes("from_blocks", format, numbers, row);
  };
  return pack_grouped(format, rows, columns, 1, read_row, executor);
}

void grouped_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks,
                       const Executor& executor) {
  const Format format = weight.format();
  const Grouping groups = format.groups();
  const Index columns = weight.columns();
  const int size = scale_bytes(groups.scale_type);
  parallel_for(executor, weight.rows(), columns, [&](Index row) {
    const GroupedRow numbers = read_grouped_row(weight, row);
    std::uint8_t* bytes = blocks.data() + row * format.row_bytes(columns);
    with_bit_stream(format, [&]<int Bits>(BitStream<Bits> stream) {
      for (Index group = 0, first = 0; first < columns; ++group, first += groups.values) {
        const Index count = std::min<Index>(groups.values, columns - first);
        for (int i = 0; i < size; ++i)
          *bytes++ = static_cast<std::uint8_t>(numbers.scales[group] >> (8 * i));
        if (groups.has_zero_points) *bytes++ = numbers.zero_points[group];
        stream.write(&numbers.codes[first], count, bytes);
        bytes += divide_up(count * Bits, 8);
      }
    });
  });
}

Weight grouped_from_codes(std::span<const std::uint8_t> codes, const ConstMatrix& scales,
                          std::span<const std::uint8_t> zero_points, Format format, Index columns,
                          const Executor& executor) {
  check_parts("from_codes", format, scales.rows, columns, codes.size(),
              {scales.rows, scales.columns}, zero_points.size());
  const ScaleType type = format.groups().scale_type;
  const Index groups = scales.columns;
  const auto read_row = [&](Index row, GroupedRow& numbers) {
    std::vector<float> given(groups);
    read_values(part_of_row(scales, row, 0, groups), given.data());
    for (Index group = 0; group < groups; ++group) {
      numbers.scales[group] = scale_to_bits(type, given[group]);
      const float kept = scale_from_bits(type, numbers.scales[group]);
      if (kept == given[group] || std::isnan(given[group])) continue;
      fail("from_codes: ", format.name(), " cannot hold the scale ", given[group], " of row ", row,
           ", group ", group, " exactly.");
    }
    std::copy_n(&codes[row * columns], columns, numbers.codes.begin());
    if (!zero_points.empty())
      std::copy_n(&zero_points[row * groups], groups, numbers.zero_points.begin());
    check_codes("from_codes", format, numbers, row);
  };
  return pack_grouped(format, scales.rows, columns, 1, read_row, executor);
}

void grouped_to_codes(const Weight& weight, std::span<std::uint8_t> codes, const Matrix& scales,
                      std::span<std::uint8_t> zero_points, const Executor& executor) {
  const Index columns = weight.columns();
  check_parts("to_codes", weight.format(), weight.rows(), columns, codes.size(),
              {scales.rows, scales.columns}, zero_points.size());
  check_starts_a_group("to_codes", weight);
  const ScaleType type = weight.format().groups().scale_type;
  parallel_for(executor, columns == 0 ? 0 : weight.rows(), columns, [&](Index row) {
    const GroupedRow numbers = read_grouped_row(weight, row);
    std::vector<float> values(scales.columns);
    std::ranges::transform(numbers.scales, values.begin(),
                           [&](std::uint32_t bits) { return scale_from_bits(type, bits); });
    write_values(values, scales, row, 0);
    std::copy_n(numbers.codes.begin(), columns, &codes[row * columns]);
    if (!zero_points.empty())
      std::ranges::copy(numbers.zero_points, &zero_points[row * scales.columns]);
  });
}

}  // namespace packmul
