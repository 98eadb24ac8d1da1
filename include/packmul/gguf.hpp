#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "packmul/executor.hpp"
#include "packmul/weight.hpp"

/// GGUF files. Every failure, the system's included, throws an Error that names the file.
namespace packmul::gguf {

// Reader and Writer refuse what lies past these limits, before they allocate for it.
inline constexpr std::uint64_t max_keys = 1 << 20;
inline constexpr std::uint64_t max_tensors = 1 << 20;
inline constexpr std::uint64_t max_name_bytes = 65535;  ///< of a key or a tensor
inline constexpr std::uint64_t max_string_bytes = 1 << 28;
inline constexpr std::uint64_t max_array_length = 1 << 26;
inline constexpr std::uint64_t max_nesting = 16;  ///< arrays within arrays, the outermost included
inline constexpr std::uint64_t max_header_bytes = 1 << 30;
inline constexpr std::uint64_t max_rank = 5;
inline constexpr std::uint64_t max_alignment = 1 << 30;
inline constexpr std::uint64_t max_parts = 65535;

struct Array;

/// One alternative for each type of metadata, at the index that is the type's id in a file.
template <template <class> class Of>
using ForEachValueType =
    std::variant<Of<std::uint8_t>, Of<std::int8_t>, Of<std::uint16_t>, Of<std::int16_t>,
                 Of<std::uint32_t>, Of<std::int32_t>, Of<float>, Of<bool>, Of<std::string>,
                 Of<Array>, Of<std::uint64_t>, Of<std::int64_t>, Of<double>>;

template <class T>
using One = T;
template <class T>
using Many = std::vector<T>;

struct Array {  // NOLINT(misc-no-recursion)
  ForEachValueType<Many> elements;

  bool operator==(const Array& other) const;
};

/// A string holds the file's bytes, whether or not they are valid UTF-8.
using Value = ForEachValueType<One>;

/// An empty alternative of a Value or of an Array's elements, by the id of its type.
template <class Variant, std::size_t Index = 0>
Variant alternative(std::size_t id) {
  if constexpr (Index + 1 < std::variant_size_v<Variant>) {
    if (id != Index) return alternative<Variant, Index + 1>(id);
  }
  return Variant(std::in_place_index<Index>);
}

/// Keys and their values, in the order in which they were first set.
class Metadata {
 public:
  using Entry = std::pair<std::string, Value>;

  void set(std::string key, Value value);
  /// Null if there is no such key.
  [[nodiscard]] const Value* find(std::string_view key) const;

  [[nodiscard]] auto begin() const noexcept { return entries_.begin(); }
  [[nodiscard]] auto end() const noexcept { return entries_.end(); }
  [[nodiscard]] std::size_t size() const noexcept { return entries_.size(); }

  bool operator==(const Metadata&) const = default;

 private:
  std::vector<Entry> entries_;
  std::map<std::string, std::size_t, std::less<>> places_;
};

/// One of ggml's tensor types. A plain number type has blocks of one value.
struct TensorType {
  std::string_view name;  ///< in lower case, and the same as its Format's where it has one
  std::uint32_t id;
  int block_values;
  int block_bytes;
};

std::vector<TensorType> tensor_types();
/// Takes a name in any case. An unknown one throws an Error.
TensorType tensor_type(std::string_view name);

struct Tensor {
  std::string name;
  /// The name of a TensorType, such as "q4_k" or "i32".
  std::string type;
  /// Slowest dimension first, as in PyTorch.
  std::vector<std::int64_t> shape;
  /// The dimensions that the file lists, where `comfy.gguf.orig_shape` gives `shape`; else empty.
  /// A Writer chooses them if blocks span rows.
  std::vector<std::int64_t> stored_shape{};

  /// The size of its bytes. Throws an Error if no file could hold this tensor.
  [[nodiscard]] std::uint64_t size() const;

  bool operator==(const Tensor&) const = default;
};

/// One file: the only one, or one of a split model's.
struct Part {
  std::filesystem::path path;
  std::uint64_t size = 0;
  std::uint32_t version = 0;
  std::endian byte_order = std::endian::little;
  std::uint32_t alignment = 0;
};

/// Checks a whole header on opening, and reads tensors when asked. It maps nothing, and holds its
/// files open until it and its copies are closed or destroyed. Threads may share one to read.
/// Once a file has been overwritten in place, reading from it throws an Error.
class Reader {
 public:
  /// Any part of a split model opens all of them. Parts of two of a Writer's saves are refused.
  explicit Reader(const std::filesystem::path& path);

  [[nodiscard]] std::span<const Part> parts() const noexcept;
  [[nodiscard]] const Metadata& metadata() const noexcept;
  [[nodiscard]] std::span<const Tensor> tensors() const noexcept;
  /// Null if there is no such tensor.
  [[nodiscard]] const Tensor* find(std::string_view name) const;

  /// Fills `bytes` with whole blocks of the tensor, from its byte `offset` on. They arrive
  /// little-endian, whatever the file's order.
  void read(std::string_view name, std::span<std::uint8_t> bytes, std::uint64_t offset = 0,
            const Executor& executor = Threads()) const;

  /// The tensor with its leading dimensions merged. For `X.weight`, a single f32 value in the
  /// tensor `X.scale` becomes the weight's scale. Throws an Error if blocks span rows, or if NVFP4
  /// experts have a scale each: `matrix` reads those.
  [[nodiscard]] Weight weight(std::string_view name, const Executor& executor = Threads()) const;

  /// The tensor's blocks as they are, in rows of `columns` values.
  [[nodiscard]] Weight matrix(std::string_view name, std::int64_t columns,
                              const Executor& executor = Threads()) const;

  /// Lets go of the files. What the header says stays available.
  void close() noexcept { files_.reset(); }

 private:
  struct State;
  struct Files;

  [[nodiscard]] std::size_t index_of(std::string_view name) const;

  std::shared_ptr<const State> state_;
  std::shared_ptr<const Files> files_;
};

struct WriterOptions {
  std::uint32_t version = 3;
  std::endian byte_order = std::endian::little;
  /// If not 0, a new part starts where the tensors of one would exceed this size. With more than
  /// one part, `NAME.gguf` becomes `NAME-00001-of-00003.gguf` and so on.
  std::uint64_t split_bytes = 0;
};

/// Streams tensors into a new file, which replaces `path` only in `commit`. Until then, and if the
/// Writer is destroyed first, the folder stays as it was, so `path` may be open in a Reader.
class Writer {
 public:
  /// `general.alignment` sets the alignment. Keys of `comfy.gguf.orig_shape` and of a split are
  /// added and dropped as the tensors need.
  Writer(const std::filesystem::path& path, const Metadata& metadata, std::vector<Tensor> tensors,
         WriterOptions options = {});
  Writer(Writer&&) noexcept;
  Writer& operator=(Writer&&) noexcept;
  ~Writer();

  /// Appends whole little-endian blocks. Tensors come in order, each in any number of calls.
  void write(std::string_view name, std::span<const std::uint8_t> bytes);
  /// Appends a weight's rows. If its scale is not 1, `X.scale` must be among the tensors.
  void write(std::string_view name, const Weight& weight, const Executor& executor = Threads());

  /// Puts the file in place, and returns the path of each part.
  std::vector<std::filesystem::path> commit();

 private:
  struct State;

  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace packmul::gguf
