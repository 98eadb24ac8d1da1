#pragma once

// The products and decoders on an NVIDIA GPU. Every address is the device's. They queue work on the
// caller's stream, never allocate or wait, and throw if a launch fails.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>

#include "packmul/format.hpp"
#include "packmul/linear.hpp"
#include "packmul/matrix.hpp"

namespace packmul::cuda {

/// What the CUDA runtime reported.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A call makes `device` the thread's current one.
struct Stream {
  int device = 0;
  void* handle = nullptr;
};

/// As a Weight: a range of rows and columns of tiles, which are aligned to 16 bytes.
struct DeviceWeight {
  const std::uint8_t* tiles;
  std::size_t size;
  Format format;
  std::int64_t stored_rows;
  std::int64_t stored_columns;
  float scale;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;
};

/// The compute capability that the device's kernels were compiled for: 80 for 8.0.
int architecture(int device);

/// Writes the CPU's values, each column divided by its `divisors` unless that is null. With
/// `indices`, it writes those rows, and one out of range fails an assertion on the device.
void decode(const DeviceWeight& weight, const std::int64_t* indices, const float* divisors,
            const Matrix& values, Stream stream);

/// y = (x / divisors) * weight^T + bias
struct Product {
  ConstMatrix x;
  Matrix y;
  std::optional<ConstVector> bias = std::nullopt;
  const float* divisors = nullptr;
  Precision precision = Precision::Fast;
  /// Aligned to 16 bytes.
  void* scratch = nullptr;
};

/// The scratch that `linear` needs, or nothing if it does not take so many rows. Decoding for a
/// dense product is then quicker.
std::optional<std::size_t> scratch_bytes(const DeviceWeight& weight, std::int64_t rows, DType type,
                                         Precision precision, int device);

/// Reads each byte of the tiles once, or once for each 32 rows.
void linear(const DeviceWeight& weight, const Product& product, Stream stream);

}  // namespace packmul::cuda
