#pragma once

// What the driver of products and the kernels agree on. It holds no code, because the two are
// compiled for different instruction sets.

#include <array>
#include <cstddef>
#include <cstdint>

#include "formats/table.hpp"
#include "packmul/matrix.hpp"
#include "tiles/geometry.hpp"

namespace packmul {

/// A span is the columns that share an activation scale. Only a row's last span may be shorter.
inline constexpr int span_columns = 256;
inline constexpr int span_steps = span_columns / step_columns;

inline constexpr int task_tiles = 4;
inline constexpr int task_outputs = task_tiles * tile_rows;
inline constexpr int task_steps = task_outputs / step_columns;

/// Up to this many rows, each gets the bits that it would get alone: all kernels for so few do the
/// same operations on it, in the same order.
inline constexpr int batch_invariant_rows = 16;
/// From this many rows on, a row's sums do not depend on how many share its block.
inline constexpr int many_rows = 48;

/// One span of one row of activations, rounded to 8 bits.
struct alignas(line_bytes) Int8Span {
  std::int8_t codes[span_columns];
  /// Sums of the codes, with which kernels account for weight offsets. See `CodeSums`.
  std::uint32_t sums[span_steps];
  /// The sum of all codes, times minus the vector layer's `byte_bias`.
  std::uint32_t total;
  float scale;
  /// What an error of 1, in the mean square, in each weight adds to the square of an output.
  float exposure;
};

enum class CodeSums : std::uint8_t {
  ZeroPoint,  // int32: -zero times the sum of each group, of one or more steps
  Floats,     // float32: the sum of each step
  Groups,     // int16: the sum of each group
};

/// How a product wants its activations rounded.
struct Rounding {
  CodeSums sums = CodeSums::ZeroPoint;
  int zero = 0;
  int group = 0;
  /// Also keep the sum of each pair of neighbours within 8 bits, so that int16 sums cannot
  /// saturate.
  bool limit_pairs = false;
  /// So many neighbouring spans get one scale.
  int shared_spans = 1;
  /// Weights that share a scale and a code are rounded again alike, so their errors add up where
  /// the activations have a mean. So many share a scale, and this is the chance of the same code.
  int scale_group = span_columns;
  float same_code_chance = 0;
  /// The relative error of levels that are rounded to bytes for any number of rows.
  float level_error = 0;
  /// Whether a panel gives each output and span a step of its own, so that equal weights in
  /// different places get independent errors.
  bool jitters_steps = false;
};

/// An activation that is left out of the rounding and multiplied in float.
struct Outlier {
  std::int32_t row;
  std::int32_t column;
  float value;
};

/// Up to `task_tiles` tiles times a block of prepared rows. A kernel adds the products to `sums`,
/// in an order that depends on the task alone. It never allocates or throws.
struct Task {
  const std::uint8_t* tiles;  // at the start of a record
  std::size_t tile_stride;
  int tile_count;
  std::int64_t steps;
  /// Columns at either end that lie outside the view. Their activations are zero.
  int columns_before;
  int columns_after;
  const void* activations;  // [span][row]: Int8Span, or `span_columns` float32 or bfloat16
  int rows;
  float* sums;  // [row][task_outputs]
  bool use_amx;
  bool use_i8mm = false;
  bool use_vbmi = false;
  /// The column that `tiles` starts at, as outliers and a panel's jitter count.
  std::int32_t first_column = 0;
  /// Of a grouped format, with the stored column that `tiles` starts at.
  GroupedHead head{};
  unsigned stored_column = 0;
  /// For each span that a kernel rounds again, it stores the mean square of a weight's error there,
  /// summed over the outputs. It may be null.
  float* panel_noise = nullptr;
  /// Null, or the first row of float32 that the epilogue will store. A panel prefetches them, since
  /// memory is idle meanwhile.
  const float* outputs = nullptr;
  std::int64_t output_stride = 0;
};

/// A kernel may read this many spans past the end of a task's activations, and ignores them.
inline constexpr int slack_spans = 15;

using Product = void (*)(const Task&);

/// Decodes one step of `count` tiles, in the order that the transposed kernels read.
using StepDecoder = void (*)(const std::uint8_t* tiles, std::size_t tile_stride, int count,
                             const GroupedHead& head, std::int64_t step, float* values);

/// A block of prepared rows times some steps of the weight's columns, which are the outputs. A
/// kernel adds the products to `sums`, in an order that depends on the weight's rows alone.
struct TransposedTask {
  StepDecoder decode;
  const std::uint8_t* tiles;  // at their first column
  std::size_t tile_stride;
  /// The view's rows in those tiles. The activations of the others are zero.
  int first_row;
  std::int64_t end_row;
  std::int64_t first_step;
  int steps;
  const void* activations;  // as a Task's
  int rows;
  float* sums;  // [step / task_steps][row][task_outputs]
  bool use_amx;
  GroupedHead head;
};

using TransposedProduct = void (*)(const TransposedTask&);

/// `tile_rows` rows of weights in float32, of at most `span_columns` columns.
struct DenseTile {
  const float* values;
  std::int64_t row_stride;
  int columns;
};

/// Many rows times one span of dense weights. Columns fill whole lines of activations.
struct DenseTask {
  const void* panels;  // hold an even number of tiles
  int tile_count;
  int columns;
  const void* activations;  // a span for each row
  int rows;
  float* sums;  // [row][task_outputs]
  bool use_amx;
  const float* row_scales = nullptr;  // of int16 activations
};

struct DenseKernels {
  /// `panels` is aligned to a line, and has room for a whole span and a line for each tile.
  void (*pack)(const DenseTile&, int tile, void* panels) = nullptr;
  void (*multiply)(const DenseTask&) = nullptr;
};

/// What serves all formats, in one of float32, bfloat16 and int16.
struct PanelKernels {
  TransposedProduct multiply_transposed = nullptr;
  DenseKernels down;
  DenseKernels up;  // its spans have `task_outputs` columns
};

/// A back end leaves null what it lacks.
struct FormatKernels {
  StepDecoder decode_step = nullptr;
  Product multiply_floats = nullptr;
  Product multiply_bfloats = nullptr;
  Product multiply_int8 = nullptr;
  /// Quickest when the outliers of a column are together.
  void (*add_outliers)(const Task&, const Outlier* outliers, std::int64_t count) = nullptr;
  Rounding rounding;
  /// Fewer rows are quicker in floats.
  int least_int8_rows = 0;
};

/// For each input, the norm of its weights as a pair of bfloat16: in the low half the part along
/// one direction in the space of outputs, and in the high half the rest. weight/profile.hpp says
/// why.
using InputNorms = const std::uint32_t*;

/// A dither is added to a row before it is rounded to 8 bits, and its product is taken off the
/// result. The errors are then as large as without it, but independent, whatever the row holds.
struct Dither {
  /// As `InputNorms`, but the high half is the dither, in steps of the row's coarsest span. That
  /// half is the same for all weights.
  const std::uint32_t* words;
  /// No dither is larger.
  float amax;
  /// For each span, the sums of the squares and of the fourth powers of the norms' rests.
  const float* span_norms;
};

/// What rounding a row to 8 bits does to its result, as sums of squares.
struct RowNoise {
  /// The unit of the dither.
  float step;
  /// The mean of the squared error beside the dominant direction, in that unit, and the variance
  /// that it has where few inputs carry it.
  float rest;
  float rest_variance;
  /// The error along the dominant direction.
  float dominant;
  /// The error from `Rounding::level_error`. Beside it, the sums of the rounded values, of the
  /// spans' `exposure` and of their energies.
  float of_levels;
  float sum;
  float exposure;
  float rounded_energy;
  /// The row itself.
  float input;
};

/// What rounding a row to bfloat16 does to its result, as sums of squares.
struct BfloatNoise {
  /// The error beside the dominant direction, and along it.
  float rest;
  float dominant;
  /// The row times its inputs' norms, and the row itself.
  float weighed;
  float input;
  bool is_zero;
};

/// A row in float32, padded with zeros to whole steps, and the place for its prepared spans.
struct RowToPrepare {
  float* values;  // followed by a line of workspace for each span; int8 overwrites both
  std::int64_t steps;
  void* first_span;
  std::int64_t span_stride;  // in spans
  /// The caller's next row, which int8 prefetches, and the bytes of a span of that.
  const void* upcoming = nullptr;
  int upcoming_bytes = 0;
};

/// Consecutive outputs of one row.
struct Outputs {
  void* data;
  int count;
  DType type;
  std::int64_t stride;
};

/// The sums of the squares of some outputs, and of the same without their bias.
struct OutputEnergy {
  float whole;
  float product;
};

/// A task's sums for some rows, and where they go.
struct BlockToFinish {
  /// Neighbouring outputs, from `first` on in a row of the sums and in the bias.
  struct Run {
    int first;
    int count;
    std::int64_t column;
  };

  const float* sums;  // [row][task_outputs]
  int rows;
  const float* gains;  // of each row
  float scale;
  const float* bias;
  int bias_stride;  // 0 if all rows have the same
  const Run* runs;
  int run_count;
  const Matrix* y;
  /// The block has y's rows from this one on, or else those of the list from this place on.
  std::int64_t first_row;
  const std::int64_t* row_list;
  OutputEnergy* energies;  // for each row, or null
};

inline constexpr int most_read_streams = 4;
inline constexpr int read_unit = most_read_streams * 4 * line_bytes;

struct ReadPattern {
  bool interleaved;
  int prefetch_distance;  // 0 leaves it to the hardware
};

/// Spins on one kind of multiplication and returns the operations that it did.
using PeakProbe = double (*)(std::int64_t rounds);

struct Int8Kernels;
struct OperandKernels;
struct OperatorKernels;

struct BackendKernels {
  std::array<FormatKernels, format_count> formats;

  const Int8Kernels* int8 = nullptr;
  const OperandKernels* operands = nullptr;
  const OperatorKernels* operators = nullptr;

  void (*widen)(const ConstVector& from, float* to) = nullptr;
  /// `count` is whole steps.
  void (*multiply_each)(float* values, const float* factors, std::int64_t count) = nullptr;
  /// These two return the gain that undoes their scaling of a very large or very small row.
  float (*prepare_floats)(const RowToPrepare&) = nullptr;
  float (*prepare_bfloats)(const RowToPrepare&) = nullptr;
  /// Returns the number of outliers, whose `row` is 0. For a row that has more than
  /// `room`, or must run in float for another reason, it prepares zeros and returns -1.
  int (*prepare_int8)(const RowToPrepare&, const Rounding&, const Dither&, InputNorms,
                      Outlier* outliers, int room, RowNoise&) = nullptr;
  /// Turns the noise of a row that `prepare_int8` has just rounded into that for another weight.
  void (*predict_int8)(const RowToPrepare&, const Rounding&, const Dither&, InputNorms,
                       RowNoise&) = nullptr;
  /// Sets each row of a task's sums to its factor times the same `task_outputs` values.
  void (*start_sums)(const float* values, const float* factors, int rows, float* sums) = nullptr;
  /// These two round whole steps in place to values of bfloat16, up or down at random, so that the
  /// errors are independent. `first` tells the values from all others of their row.
  BfloatNoise (*round_row_at_random)(float* values, InputNorms, std::int64_t steps) = nullptr;
  void (*round_at_random)(float* values, std::int64_t count, std::int64_t first) = nullptr;
  /// Adds the squares of a task's weights to a sum for each row of its tiles, and to one for each
  /// column of its steps. It takes no activations.
  void (*add_squares)(const TransposedTask&, float* of_rows, float* of_columns) = nullptr;
  /// Stores `sums * gain + bias`. It may read a line past the end of either.
  void (*finish)(const float* sums, float gain, const float* bias, const Outputs&) = nullptr;
  void (*finish_block)(const BlockToFinish&) = nullptr;

  PanelKernels float_panels{};
  PanelKernels bfloat_panels{};
  PanelKernels short_panels{};  // for low-rank terms only
  /// Rounds whole steps, up to a span, for `short_panels`. Returns their scale.
  float (*round_to_shorts)(const float* values, int columns, void* to) = nullptr;
  /// These two are for few rows of float32.
  TransposedProduct multiply_few_transposed = nullptr;
  /// Adds to `sums[row][task_outputs]`. The tile's columns are a multiple of `tile_rows`.
  void (*add_dots)(const DenseTile&, const float* x, int row_stride, int rows,
                   float* sums) = nullptr;

  bool use_amx = false;
  bool use_i8mm = false;
  /// Few rows read so many tiles side by side.
  int stream_tiles = task_tiles;

  /// Returns the XOR of the 32-bit words. `size` is a multiple of `read_unit`.
  std::uint32_t (*read_memory)(const std::uint8_t* bytes, std::size_t size, ReadPattern) = nullptr;
  PeakProbe spin_int8 = nullptr;
  PeakProbe spin_bfloats = nullptr;
  PeakProbe spin_floats = nullptr;
};

namespace portable {
extern const BackendKernels kernels;
}
namespace avx2 {
extern const BackendKernels kernels;
}
namespace avxvnni {
extern const BackendKernels kernels;
}
namespace avx512 {
extern const BackendKernels kernels;
extern const BackendKernels kernels_with_amx;
extern const BackendKernels kernels_without_bf16;
}  // namespace avx512
namespace neon {
extern const BackendKernels kernels;
}
namespace neon_dot {
extern const BackendKernels kernels;
extern const BackendKernels kernels_with_i8mm;
}  // namespace neon_dot

}  // namespace packmul
