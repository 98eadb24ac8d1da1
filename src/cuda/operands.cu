// A warp takes a patch of 32 rows and 64 columns, and each lane 8 rows of 8 columns. So a short
// block lies within a patch, and a patch within a long block.

#include "cuda/operands.hpp"

#include <algorithm>

#include "cuda/numbers.hpp"
#include "operands/blocks.hpp"
#include "quantize/code_rounding.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"

namespace packmul::cuda {
namespace {

constexpr int patch_rows = 32;
constexpr int patch_columns = 64;
constexpr int lanes_across = patch_columns / 8;
constexpr int block_warps = 4;

using OneRounding = CodeRounding<float, std::int32_t, std::uint32_t>;
using EightAmaxes = Several<std::int32_t, 8>;

/// Where a lane's values and their scales lie. Divisions are far quicker in 32 bits.
struct Grid {
  int rows;
  int columns;
  int block_rows;
  int block_columns;
  int scale_columns;
  int patches_across;

  struct Corner {
    int row;
    int column;
  };

  [[nodiscard]] PACKMUL_DEVICE Corner corner() const {
    const int lane = thread_index() % warp_lanes;
    const int patch_row =
        block_index() / patches_across * block_warps + thread_index() / warp_lanes;
    return {patch_row * patch_rows + lane / lanes_across * 8,
            block_index() % patches_across * patch_columns + lane % lanes_across * 8};
  }

  [[nodiscard]] PACKMUL_DEVICE bool holds(int row, int column) const {
    return row < rows && column < columns;
  }

  [[nodiscard]] PACKMUL_DEVICE std::int64_t first_scale_of(int row) const {
    return std::int64_t{block_rows == 1 ? row : row / block_rows} * scale_columns;
  }

  /// Otherwise the eight values of a lane's row share a scale.
  [[nodiscard]] PACKMUL_DEVICE bool scales_each_column() const {
    return block_columns == 1 && (columns > 1 || block_rows > 1);
  }
};

/// Where a lane finds its eight codes of a row.
struct Codes {
  std::uint8_t* data;
  int stored_bits;
  std::int64_t row_bytes;

  /// The first in the lowest bits.
  [[nodiscard]] PACKMUL_DEVICE std::uint64_t read(int row, int column) const {
    const std::uint8_t* address = data + row * row_bytes + offset(column);
    if (is_whole(address, column))
      return stored_bits == 8 ? load<std::uint64_t>(address) : load<std::uint32_t>(address);
    std::uint64_t codes = 0;
    PACKMUL_ROLLED
    for (int i = 0; i < count(column); ++i)
      codes |= std::uint64_t{load<std::uint8_t>(address + i)} << (8 * i);
    return codes;
  }

  PACKMUL_DEVICE void write(int row, int column, std::uint64_t codes) const {
    std::uint8_t* address = data + row * row_bytes + offset(column);
    if (is_whole(address, column)) {
      if (stored_bits == 8) return store(address, codes);
      return store(address, static_cast<std::uint32_t>(codes));
    }
    PACKMUL_ROLLED
    for (int i = 0; i < count(column); ++i)
      store(address + i, static_cast<std::uint8_t>(codes >> (8 * i)));
  }

  [[nodiscard]] PACKMUL_DEVICE int offset(int column) const { return column / 8 * stored_bits; }

  [[nodiscard]] PACKMUL_DEVICE int count(int column) const {
    return smaller(stored_bits, static_cast<int>(row_bytes) - offset(column));
  }

  [[nodiscard]] PACKMUL_DEVICE bool is_whole(const void* address, int column) const {
    return count(column) == stored_bits &&
           (reinterpret_cast<std::uintptr_t>(address) & (stored_bits - 1)) == 0;
  }
};

struct Input {
  Grid grid;
  ConstMatrix values;
  /// Amaxes above it do not count.
  std::int32_t limit;

  [[nodiscard]] PACKMUL_DEVICE EightFloats read(int row, int column) const {
    return grid.holds(row, column) ? read_eight(values, row, column) : EightFloats{};
  }

  [[nodiscard]] PACKMUL_DEVICE std::int32_t raised(std::int32_t amax, float value) const {
    const std::int32_t bits = std::bit_cast<std::int32_t>(value) & 0x7FFFFFFF;
    return bits > limit ? amax : larger(amax, bits);
  }

  [[nodiscard]] PACKMUL_DEVICE std::int32_t raised(std::int32_t amax,
                                                   const EightFloats& eight) const {
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) amax = raised(amax, eight[i]);
    return amax;
  }

  /// Over `height` rows.
  [[nodiscard]] PACKMUL_DEVICE EightAmaxes column_amaxes(Grid::Corner corner, int height) const {
    EightAmaxes amaxes{};
    PACKMUL_ROLLED
    for (int row = corner.row; row < corner.row + 8; ++row) {
      const EightFloats eight = read(row, corner.column);
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i) amaxes[i] = raised(amaxes[i], eight[i]);
    }
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) amaxes[i] = shared_amax(amaxes[i], lanes_across, height);
    return amaxes;
  }

  /// The largest among the lanes from `apart` to `end` apart, in powers of two.
  PACKMUL_DEVICE static std::int32_t shared_amax(std::int32_t amax, int apart, int end) {
    PACKMUL_ROLLED
    for (; apart < end; apart *= 2) amax = larger(amax, shuffle_xor(amax, apart));
    return amax;
  }
};

struct PatchKernel {
  static constexpr int most_threads = block_warps * warp_lanes;
  static constexpr int least_blocks = 8;

  struct Shared {};
};

struct Measure : PatchKernel {
  struct Arguments : Input {
    std::int32_t* amaxes;

    PACKMUL_DEVICE void raise(int row, int column, std::int32_t amax) const {
      if (grid.holds(row, column))
        raise_atomically(amaxes + grid.first_scale_of(row) + column / grid.block_columns, amax);
    }
  };

  PACKMUL_DEVICE static void run(const Arguments& job, Shared& /*unused*/) {
    const auto [top, column] = job.grid.corner();
    const int lane = thread_index() % warp_lanes;
    wait_for_previous();
    if (job.grid.scales_each_column()) {
      const EightAmaxes amaxes = job.column_amaxes({top, column}, patch_rows);
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i)
        if (lane < lanes_across) job.raise(top, column + i, amaxes[i]);
      return;
    }
    std::int32_t amax = 0;
    PACKMUL_ROLLED
    for (int row = top; row < top + 8; ++row) {
      amax = job.raised(amax, job.read(row, column));
      if (job.grid.block_rows > 1) continue;
      amax = Input::shared_amax(amax, 1, lanes_across);
      if (lane % lanes_across == 0) job.raise(row, column, amax);
      amax = 0;
    }
    if (job.grid.block_rows == 1) return;
    amax = Input::shared_amax(amax, 1, warp_lanes);
    if (lane == 0) job.raise(top, column, amax);
  }
};

struct Stored {
  Codes codes;
  void* scales;
  CodeFacts facts;
  BlockScale scale_type;
  float own_scale;
  const float* scale_on_device;

  [[nodiscard]] PACKMUL_DEVICE float tensor_scale() const {
    return scale_on_device == nullptr ? own_scale : load<float>(scale_on_device);
  }
};

struct Quantize : PatchKernel {
  struct Arguments : Input, Stored {
    const std::int32_t* least_peaks;
    bool is_short;
    ScaleRule rule;
    bool is_stochastic;
    std::uint64_t seed;
    const std::uint64_t* seed_on_device;
    std::uint64_t first_row;

    /// The factor of the block that holds a place. The block's first place stores its scale.
    [[nodiscard]] PACKMUL_DEVICE float factor(std::int32_t amax, int row, int column,
                                              int block_column) const {
      if (!grid.holds(row, column)) return 1;
      const std::int64_t index = grid.first_scale_of(row) + block_column;
      if (least_peaks != nullptr) amax = raised(amax, load<float>(least_peaks + index));
      const auto chosen = OneRounding(facts, scale_type).choose(amax, rule, tensor_scale());
      if (column == block_column * grid.block_columns && row % grid.block_rows == 0) {
        if (scale_type == BlockScale::Float32) {
          store(static_cast<std::uint32_t*>(scales) + index, chosen.scales);
        } else {
          store(static_cast<std::uint8_t*>(scales) + index,
                static_cast<std::uint8_t>(chosen.scales));
        }
      }
      return chosen.factors;
    }
  };

  PACKMUL_DEVICE static void run(const Arguments& job, Shared& /*unused*/) {
    const Grid& grid = job.grid;
    const auto [top, column] = grid.corner();
    const int block_column = column / grid.block_columns;
    wait_for_previous();
    const NoiseKeys keys(job.seed_on_device == nullptr ? job.seed
                                                       : load<std::uint64_t>(job.seed_on_device));
    EightFloats factors{};
    if (grid.scales_each_column()) {
      EightAmaxes amaxes{};
      if (job.is_short) amaxes = job.column_amaxes({top, column}, grid.block_rows);
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i) factors[i] = job.factor(amaxes[i], top, column + i, column + i);
    }
    PACKMUL_ROLLED
    for (int row = top; row < top + 8; ++row) {
      const EightFloats values = job.read(row, column);
      if (!grid.scales_each_column()) {
        const std::int32_t amax =
            job.is_short ? Input::shared_amax(job.raised(0, values), 1, grid.block_columns / 8) : 0;
        const float factor = job.factor(amax, row, column, block_column);
        PACKMUL_UNROLLED
        for (int i = 0; i < 8; ++i) factors[i] = factor;
      }
      if (grid.holds(row, column))
        job.codes.write(row, column, encode(job, keys, row, column, values, factors));
    }
  }

  PACKMUL_DEVICE static std::uint64_t encode(const Arguments& job, const NoiseKeys& keys, int row,
                                             int column, EightFloats values,
                                             const EightFloats& factors) {
    const auto for_each = [](auto body) {
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i) body(i);
    };
    if (job.scale_type == BlockScale::Float32) {
      for_each([&](int i) { values[i] /= factors[i]; });
    } else {
      for_each([&](int i) { values[i] *= factors[i]; });
    }
    const OneRounding rounding(job.facts, job.scale_type);
    std::uint32_t codes[8];
    if (job.is_stochastic) {
      const std::uint32_t row_key = keys.of_row(job.first_row + row);
      for_each([&](int i) {
        codes[i] = rounding.stochastic(values[i], row_key + keys.of_column(column + i));
      });
    } else {
      for_each([&](int i) { codes[i] = rounding.nearest(values[i]); });
    }
    std::uint64_t joined = 0;
    if (job.codes.stored_bits == 4) {
      for_each([&](int i) { joined |= codes[i] << (4 * i); });
    } else {
      for_each([&](int i) { joined |= std::uint64_t{codes[i] & 0xFF} << (8 * i); });
    }
    return joined;
  }
};

struct Dequantize : PatchKernel {
  struct Arguments : Stored {
    Grid grid;
    CodeType code_type;
    Matrix values;

    [[nodiscard]] PACKMUL_DEVICE float scale(std::int64_t index) const {
      if (scale_type == BlockScale::Float32)
        return load<float>(static_cast<const float*>(scales) + index);
      return OneRounding::scale_values(
          scale_type, load<std::uint8_t>(static_cast<const std::uint8_t*>(scales) + index));
    }

    /// Bits above the code's own do not matter.
    [[nodiscard]] PACKMUL_DEVICE float level(std::uint32_t code) const {
      if (code_type == CodeType::Int8) return static_cast<std::int8_t>(code) * (1.0F / 64);
      if (code_type == CodeType::E5M2) return widen_half(code << 8);
      const std::uint32_t size = code & ((1U << (facts.bits - 1)) - 1);
      const std::uint32_t sign = code >> (facts.bits - 1) << 31;
      // In a float's place its exponent has another bias, and subnormal numbers stay so.
      const auto small =
          std::bit_cast<float>(size == 0x7F ? ~0U : size << (23 - facts.mantissa_bits) | sign);
      return small * std::bit_cast<float>((253 + facts.least_exponent) << 23);
    }
  };

  PACKMUL_DEVICE static void run(const Arguments& job, Shared& /*unused*/) {
    const Grid& grid = job.grid;
    const auto [top, column] = grid.corner();
    const int block_column = column / grid.block_columns;
    wait_for_previous();
    const float tensor_scale = job.tensor_scale();
    PACKMUL_ROLLED
    for (int row = top; row < top + 8 && grid.holds(row, column); ++row) {
      std::uint64_t codes = job.codes.read(row, column);
      std::int64_t index = grid.first_scale_of(row) + block_column;
      int left = (block_column + 1) * grid.block_columns - column;
      float scale = job.scale(index);
      EightFloats values;
      PACKMUL_UNROLLED
      for (int i = 0; i < 8; ++i, --left, codes >>= job.codes.stored_bits) {
        if (left == 0 && column + i < grid.columns) {
          scale = job.scale(++index);
          left = grid.block_columns;
        }
        values[i] = job.level(static_cast<std::uint32_t>(codes)) * scale * tensor_scale;
      }
      write_eight(job.values, row, column, values);
    }
  }
};

bool is_short(std::int64_t block_rows, std::int64_t block_columns) {
  const std::int64_t length = std::max(block_rows, block_columns);
  return std::min(block_rows, block_columns) == 1 && (length == 16 || length == 32);
}

Grid grid_of(const char* operation, const Operand& operand) {
  constexpr std::int64_t most = 1 << 30;
  if (std::max(operand.rows, operand.columns) >= most)
    fail(operation, ": on a GPU an operand has fewer than ", most, " rows and columns.");
  return {static_cast<int>(operand.rows),
          static_cast<int>(operand.columns),
          static_cast<int>(std::min(operand.block_rows, most)),
          static_cast<int>(std::min(operand.block_columns, most)),
          static_cast<int>(scale_columns(operand)),
          static_cast<int>(divide_up(operand.columns, patch_columns))};
}

void check_long(const char* operation, const Operand& operand) {
  const auto fits = [](std::int64_t side, std::int64_t size) {
    return side == 1 || side >= size || (side > 0 && side % patch_columns == 0);
  };
  const bool is_one_value = operand.block_rows == 1 && operand.block_columns == 1;
  if (!fits(operand.block_rows, operand.rows) || !fits(operand.block_columns, operand.columns) ||
      (is_one_value && operand.rows > 1 && operand.columns > 1)) {
    fail(operation, ": no GPU kernel takes blocks of ", operand.block_rows, " x ",
         operand.block_columns, ".");
  }
}

Stored stored_of(const char* operation, const Operand& operand, const float* tensor_scale,
                 std::int64_t rows, std::int64_t columns) {
  checked(operation, operand);
  if (operand.rows != rows || operand.columns != columns) {
    fail(operation, ": the operand is ", operand.rows, " x ", operand.columns, ", and the values ",
         rows, " x ", columns, ".");
  }
  const int bits = facts_of(operand).bits == 4 ? 4 : 8;
  return {{operand.codes, bits, divide_up(columns, 8 / bits)},
          operand.scales,
          facts_of(operand),
          operand.scale_type,
          operand.tensor_scale,
          tensor_scale};
}

template <class Kernel>
void launch_over(const Grid& grid, Stream stream, const typename Kernel::Arguments& arguments) {
  const std::int64_t blocks = divide_up(grid.rows, block_warps * patch_rows) * grid.patches_across;
  if (blocks > 0) launch<Kernel>({blocks, Kernel::most_threads, stream}, arguments);
}

}  // namespace

void raise_amaxes(const ConstMatrix& values, std::int64_t block_rows, std::int64_t block_columns,
                  bool only_finite, float* amaxes, Stream stream) {
  if (values.rows == 0 || values.columns == 0) return;
  const Operand blocks{nullptr, nullptr, values.rows, values.columns, block_rows, block_columns};
  check_long("raise_amaxes", blocks);
  const Grid grid = grid_of("raise_amaxes", blocks);
  const Input input{grid, values, only_finite ? infinity_bits - 1 : INT32_MAX};
  launch_over<Measure>(grid, stream, {input, reinterpret_cast<std::int32_t*>(amaxes)});
}

void quantize_operand(const ConstMatrix& values, const OperandCopy& copy,
                      const QuantizeOptions& options, Stream stream) {
  constexpr const char* name = "quantize_operand";
  const auto& [operand, least_peaks] = copy;
  const Stored stored = stored_of(name, operand, options.tensor_scale, values.rows, values.columns);
  if (values.rows == 0 || values.columns == 0) return;
  const bool measures = is_short(operand.block_rows, operand.block_columns);
  if (!measures) check_long(name, operand);
  if (!measures && least_peaks == nullptr) fail(name, ": long blocks need their amaxes.");
  const Grid grid = grid_of(name, operand);
  launch_over<Quantize>(grid, stream,
                        {{grid, values, INT32_MAX},
                         stored,
                         reinterpret_cast<const std::int32_t*>(least_peaks),
                         measures,
                         options.scale_rule,
                         options.seed || options.seed_on_device != nullptr,
                         options.seed.value_or(0),
                         options.seed_on_device,
                         static_cast<std::uint64_t>(options.first_row)});
}

void dequantize(const Operand& operand, const float* tensor_scale, const Matrix& values,
                Stream stream) {
  const Stored stored = stored_of("dequantize", operand, tensor_scale, values.rows, values.columns);
  const Grid grid = grid_of("dequantize", operand);
  launch_over<Dequantize>(grid, stream, {stored, grid, operand.code_type, values});
}

}  // namespace packmul::cuda
