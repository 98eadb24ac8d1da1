#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

namespace packmul {

/// The correlations between the errors of inputs, for some length of a run of neighbours.
struct Correlations {
  /// What all inputs of a run share, through which their mean adds up.
  float shared = 0;
  /// The sum of the squares of an input's correlations with the others, beyond that.
  float rest = 0;
};

/// Equal weights get equal errors when they are rounded again, and a row can add those up in full.
struct Coherence {
  /// A codebook's entry has so many weights, which may share an offset.
  static constexpr int short_run = 8;

  /// Two accounts of the same errors. The first has runs of the inputs under one scale.
  Correlations by_scales;
  Correlations by_short_runs;
};

/// How errors in a product's inputs reach its outputs.
///
/// Errors that are independent add up in their squares, each times the squared norm of its input's
/// weights. But most weights have one direction among their outputs that many inputs feed alike,
/// such as the mean of an embedding table, and along it errors can add up in full. So each norm is
/// split into its signed part along that direction, where the error is then known, and the rest.
struct Profile {
  /// Both parts for each input, in multiples of `unit`, as the kernels' `InputNorms`.
  std::vector<std::uint32_t> norms;
  /// The largest norm, or 0 if the norms' squares are out of float32's range.
  float unit = 0;
  /// The rest of an error is spread over about so many independent directions. The fewer there are,
  /// the more its size depends on chance.
  float effective_rank = 1;
  /// The share of the rest that its strongest direction has.
  float second_share = 0;
  /// The number of directions for errors in the weights, each of which goes to its own output.
  float effective_outputs = 1;
  /// Of weights that are rounded to bfloat16, to a panel's bytes, and to levels in bytes.
  Coherence of_bfloats;
  Coherence of_panels;
  Coherence of_levels;
  /// Where levels are rounded to bytes, the squared error that this adds: for random inputs whose
  /// squares sum to 1, and for equal ones that sum to 1. Heavy tails crowd the weights into a few
  /// levels, and so make both large.
  double level_noise = 0;
  double level_bias = 0;

  /// The kernels' `Dither`. These are empty where the product has no integers.
  std::shared_ptr<std::uint32_t> dither;  // aligned to a line
  float dither_amax = 0;
  std::vector<float> span_norms;
  /// What takes the dither off a kernel's sums, for each lane of the view's tiles.
  std::vector<float> dither_offsets;
};

/// Keeps the profiles of the views of some tiles. Any thread may use it.
class ProfileCache {
 public:
  struct Key {
    std::int64_t first_row, rows, first_column, columns;
    /// The zeros that a product puts around the inputs.
    int inputs_before, inputs_after;
    bool transposed;
    /// Each back end's sums have their own last bits.
    const void* backend;
    /// Of a few of the view's bytes, since borrowed tiles may be written again.
    std::uint64_t fingerprint;
    std::uint64_t writes;

    auto operator<=>(const Key&) const = default;
  };

  /// Whoever writes to the tiles, in any process, raises this count afterwards. Call it before any
  /// product.
  void watch(std::shared_ptr<const volatile std::uint64_t> writes) { writes_ = std::move(writes); }
  [[nodiscard]] std::uint64_t writes() const { return writes_ ? *writes_ : 0; }

  /// Null if it has none.
  [[nodiscard]] std::shared_ptr<const Profile> find(const Key& key) const;
  /// What `find` and a product of few rows read, if it has only a few profiles. It may be freed at
  /// any time, so it serves only for prefetching.
  [[nodiscard]] std::vector<std::span<const std::byte>> memory() const;
  /// Forgets all others if they take more than `most_bytes`.
  void add(const Key& key, std::shared_ptr<const Profile> profile, std::size_t most_bytes);

 private:
  mutable std::mutex mutex_;
  std::map<Key, std::shared_ptr<const Profile>> profiles_;
  std::size_t bytes_ = 0;
  std::shared_ptr<const volatile std::uint64_t> writes_;
};

}  // namespace packmul
