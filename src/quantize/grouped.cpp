#include "quantize/grouped.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "formats/table.hpp"
#include "quantize/nearest_levels.hpp"
#include "quantize/numbers.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

using namespace quantizer;
using Index = std::int64_t;

/// Kernels need room to sum a span's products before they apply the activations' scale.
constexpr float too_large = 0x1p100F;

/// A group's values and what their errors count for, padded with zeros to a multiple of 16.
struct Group {
  const float* values;
  const float* weights;
  int count;
};

struct Grid {
  std::uint32_t scale_bits = 0;
  int zero_point = 0;
};

Four four_at(const float* values) {
  Four some;
  std::memcpy(&some, values, sizeof some);
  return some;
}

float total(Four values) { return (values[0] + values[2]) + (values[1] + values[3]); }

std::vector<float> padded_row(const ConstMatrix& values, Index row, Format format) {
  std::vector<float> floats(round_up(values.columns, least_group));
  read_values(part_of_row(values, row, 0, values.columns), floats.data());
  if (!(amax_of(floats.data(), static_cast<int>(floats.size())) < too_large))
    fail_to_quantize(floats, format, row, 0);
  return floats;
}

class GroupQuantizer {
 public:
  explicit GroupQuantizer(Format format)
      : spec_(format_specs[format.index()]),
        groups_(format.groups()),
        largest_(format.levels().back()),
        table_(code_values(format)),
        small_floats_(code_type_of(spec_.layout)) {}

  /// The format's own rule. Nothing if the scale's type cannot hold its scale.
  [[nodiscard]] std::optional<Grid> by_rule(Interval range) const {
    const float low = lesser(range.low, 0);
    const float high = greater(range.high, 0);
    if (groups_.scale_type == ScaleType::E8M0)
      return Grid{small_floats_.shared_exponent(greater(-low, high))};
    Grid grid{stored((groups_.has_zero_points ? high - low : greater(-low, high)) / largest_)};
    if (std::isinf(scale_of(grid))) return {};
    grid.zero_point = zero_point_near(-low * inverse_or_zero(scale_of(grid)));
    return grid;
  }

  /// Tries scales around the rule's, each also refitted to the codes that it gives.
  [[nodiscard]] Grid searched(const Group& group, Interval range, Grid start) const {
    const float scale = scale_of(start);
    if (scale < 0x1p-100F) return start;
    Grid best = start;
    float least = measure(group, start, scale).error;
    const auto consider = [&](Grid grid) {
      if (!(scale_of(grid) > 0x1p-120F) || std::isinf(scale_of(grid))) return scale;
      const Fit fit = measure(group, grid, scale);
      if (fit.error < least) best = grid;
      least = lesser(least, fit.error);
      return fit.better_scale;
    };
    if (groups_.scale_type == ScaleType::E8M0) {
      for (const int step : {1, -1}) consider({start.scale_bits + step});
      return best;
    }
    const float middle = (lesser(range.low, 0) + greater(range.high, 0)) / 2;
    // The fewer the levels, the more it pays to clip.
    const float narrowest = spec_.layout.code_bits == 8 ? 0.9F : 0.17F * spec_.layout.code_bits;
    constexpr int trials = 8;
    for (int trial = 0; trial < trials; ++trial) {
      const float tried = scale * (1.02F - (1.02F - narrowest) * trial / (trials - 1));
      const float centred = largest_ / 2 - middle / tried;
      for (int side = 0; side < (groups_.has_zero_points ? 2 : 1); ++side)
        consider({stored(tried), zero_point_near(centred - 0.5F + static_cast<float>(side))});
    }
    for (int round = 0; round < 2; ++round)
      consider({stored(measure(group, best, scale).better_scale), best.zero_point});
    return best;
  }

  void store_codes(const Group& group, Grid grid, std::uint8_t* __restrict codes) const {
    const float scale = scale_of(grid) != 0 ? scale_of(grid) : INFINITY;
    with_levels(grid, [&](const auto& levels) {
      for (int first = 0; first < group.count; first += least_group) {
        std::int32_t wide[least_group];
        for (int i = 0; i < least_group; i += 4) {
          const FourInts some = levels.code(four_at(group.values + first + i) / scale);
          std::memcpy(wide + i, &some, sizeof some);
        }
        for (int i = 0; i < least_group; ++i) codes[first + i] = static_cast<std::uint8_t>(wide[i]);
      }
    });
  }

 private:
  struct Fit {
    float error;
    float better_scale;
  };

  [[nodiscard]] float scale_of(Grid grid) const {
    return scale_from_bits(groups_.scale_type, grid.scale_bits);
  }

  /// Among subnormals the nearest can fall far short, or be zero. The next one then serves.
  [[nodiscard]] std::uint32_t stored(float scale) const {
    const std::uint32_t bits = scale_to_bits(groups_.scale_type, scale);
    return scale_of({bits}) < 0.99F * scale && scale > 0x1p-40F ? bits + 1 : bits;
  }

  [[nodiscard]] int zero_point_near(float place) const {
    return groups_.has_zero_points ? static_cast<int>(round_to_even(clamp(place, 0, largest_))) : 0;
  }

  template <class Visit>
  void with_levels(Grid grid, Visit visit) const {
    const Layout& layout = spec_.layout;
    const int zero = grid.zero_point;
    if (holds_small_floats(layout)) return visit(small_floats_);
    if (layout.element != Element::Integers) return visit(table_);
    visit(groups_.has_zero_points ? IntegerLevels(-zero, layout.top_code() - zero, 1, zero)
                                  : IntegerLevels(-127, 127, mxint8_unit, 0));
  }

  /// The error is in units of `unit`, so that its squares stay in range.
  [[nodiscard]] Fit measure(const Group& group, Grid grid, float unit) const {
    const float scale = scale_of(grid);
    Four error{};
    Four leaning{};
    Four squares{};
    with_levels(grid, [&, inverse = 1 / scale](const auto& levels) {
      for (int i = 0; i < group.count; i += 4) {
        const Four steps = four_at(group.values + i) * inverse;
        const Four level = levels.level(steps);
        const Four weights = four_at(group.weights + i);
        const Four weighted_miss = (steps - level) * weights;
        error += weighted_miss * (steps - level);
        leaning += weighted_miss * level;
        squares += weights * level * level;
      }
    });
    return {total(error) * (scale / unit) * (scale / unit),
            scale * (1 + total(leaning) * inverse_or_zero(total(squares)))};
  }

  const FormatSpec& spec_;
  Grouping groups_;
  float largest_;
  TableLevels table_;
  SmallFloatLevels small_floats_;
};

/// The largest magnitude that shares each group's scale, where several rows do.
class SharedAmax {
 public:
  SharedAmax(const ConstMatrix& values, Format format, const Executor& executor)
      : band_rows_(format.groups().scaling == Scaling::Block ? square_block : max_dimension),
        groups_(divide_up(values.columns, format.group_values())),
        amax_(values.rows * groups_) {
    const Index size = format.group_values();
    parallel_for(executor, groups_ == 0 ? 0 : values.rows, values.columns, [&](Index row) {
      const std::vector<float> floats = padded_row(values, row, format);
      for (Index group = 0; group < groups_; ++group) {
        const auto count = static_cast<int>(std::min(size, values.columns - group * size));
        amax_[row * groups_ + group] = amax_of(&floats[group * size], count);
      }
    });
    for (Index i = 0; i < std::ssize(amax_); ++i) {
      float& shared = amax_[place(i / groups_, i % groups_)];
      shared = greater(shared, amax_[i]);
    }
  }

  [[nodiscard]] Interval range(Index row, Index group) const {
    return {0, amax_[place(row, group)]};
  }

 private:
  [[nodiscard]] Index place(Index row, Index group) const {
    return (row - row % band_rows_) * groups_ + group;
  }

  Index band_rows_;
  Index groups_;
  std::vector<float> amax_;
};

/// Packs each group on the grid that `choose(row, index, group)` gives.
template <class Choose>
Weight pack_on_grids(const ConstMatrix& values, Format format, const GroupQuantizer& quantizer,
                     const Importance* importance, const Executor& executor, Choose choose) {
  const Index size = format.group_values();
  const auto fill_row = [&](Index row, GroupedRow& numbers) {
    const std::vector<float> floats = padded_row(values, row, format);
    std::vector<float> weights;
    if (const float* given = importance == nullptr ? nullptr : importance->of_row(row)) {
      weights.resize(floats.size());
      std::copy_n(given, values.columns, weights.begin());
    }
    for (Index index = 0, first = 0; first < values.columns; ++index, first += size) {
      const Group group{&floats[first], weights.empty() ? nullptr : &weights[first],
                        static_cast<int>(std::min(size, std::ssize(floats) - first))};
      const std::optional<Grid> grid = choose(row, index, group);
      if (!grid) fail_to_quantize(floats, format, row, 0);
      numbers.scales[index] = grid->scale_bits;
      numbers.zero_points[index] = static_cast<std::uint8_t>(grid->zero_point);
      quantizer.store_codes(group, *grid, &numbers.codes[first]);
    }
    std::fill(numbers.codes.begin() + values.columns, numbers.codes.end(), 0);
  };
  return pack_grouped(format, values.rows, values.columns, 4, fill_row, executor);
}

/// The grids of a whole weight, row by row.
std::vector<Grid> grids_of(const Weight& weight, const Executor& executor) {
  const Index groups = divide_up(weight.columns(), weight.format().group_values());
  std::vector<Grid> grids(weight.rows() * groups);
  parallel_for(executor, groups == 0 ? 0 : weight.rows(), weight.columns(), [&](Index row) {
    const GroupedRow numbers = read_grouped_row(weight, row);
    for (Index group = 0; group < groups; ++group)
      grids[row * groups + group] = {numbers.scales[group], numbers.zero_points[group]};
  });
  return grids;
}

}  // namespace

Weight quantize_grouped(const ConstMatrix& values, Format format, const Importance& importance,
                        const Executor& executor) {
  const GroupQuantizer quantizer(format);
  std::optional<SharedAmax> shared;
  if (format.groups().scaling >= Scaling::Tensor) shared.emplace(values, format, executor);
  const auto choose = [&](Index row, Index index, const Group& group) {
    if (shared) return quantizer.by_rule(shared->range(row, index));
    const Interval range = value_range(group.values, group.count);
    std::optional<Grid> grid = quantizer.by_rule(range);
    if (grid && group.weights != nullptr) grid = quantizer.searched(group, range, *grid);
    return grid;
  };
  return pack_on_grids(values, format, quantizer, &importance, executor, choose);
}

void grouped_grids(const Weight& weight, const Matrix& steps, const Matrix& origins,
                   const Executor& executor) {
  const std::vector<Grid> grids = grids_of(weight, executor);
  const ScaleType scale_type = weight.format().groups().scale_type;
  parallel_for(executor, steps.rows, steps.columns, [&](Index row) {
    for (Index group = 0; group < steps.columns; ++group) {
      const Grid& grid = grids[row * steps.columns + group];
      const float step = scale_from_bits(scale_type, grid.scale_bits);
      const float origin = static_cast<float>(-grid.zero_point) * step;
      write_values({&step, 1}, steps, row, group);
      write_values({&origin, 1}, origins, row, group);
    }
  });
}

Weight round_to_groups(const Weight& weight, const ConstMatrix& values, const Executor& executor) {
  const Format format = weight.format();
  const std::vector<Grid> grids = grids_of(weight, executor);
  const Index groups = divide_up(weight.columns(), format.group_values());
  const auto choose = [&](Index row, Index index, const Group& /*unused*/) {
    return grids[row * groups + index];
  };
  return pack_on_grids(values, format, GroupQuantizer(format), nullptr, executor, choose);
}

}  // namespace packmul
