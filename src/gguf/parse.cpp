#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "gguf/header.hpp"
#include "gguf/keys.hpp"
#include "gguf/types.hpp"

namespace packmul::gguf {
namespace {

constexpr std::size_t buffer_bytes = 1 << 16;

/// The fewest bytes that a value takes in a file.
template <class T>
constexpr std::uint64_t least_bytes = sizeof(T);
template <>
constexpr std::uint64_t least_bytes<std::string> = 8;
template <>
constexpr std::uint64_t least_bytes<Array> = 12;

// NOLINTBEGIN(misc-no-recursion): max_nesting bounds it.

/// Reads a header from front to back. Nothing is allocated for bytes that the file does not have.
class Parser {
 public:
  explicit Parser(const InputFile& file) : file_(file) {}

  Header parse() {
    Header header;
    header.part = {file_.path(), file_.size()};
    parse_version(header.part);
    const auto tensors = number<std::uint64_t>();
    const auto keys = number<std::uint64_t>();
    check_limit(subject_, tensors, "tensors", max_tensors);
    check_limit(subject_, keys, "keys", max_keys);
    for (std::uint64_t i = 0; i < keys; ++i) parse_key(header.metadata, name("key", i, keys));
    for (std::uint64_t i = 0; i < tensors; ++i) {
      header.tensors.push_back(parse_tensor(name("tensor", i, tensors)));
      header.offsets.push_back(number<std::uint64_t>());
    }
    header.part.alignment = alignment_of(header.metadata);
    header.data_start = padded(position_, header.part.alignment);
    return header;
  }

 private:
  void parse_version(Part& part) {
    number<std::uint32_t>();  // the magic
    part.version = number<std::uint32_t>();
    // Nothing else marks a big-endian file.
    swaps_ = (part.version & 0xffffU) == 0;
    if (swaps_) {
      part.byte_order = std::endian::big;
      part.version = __builtin_bswap32(part.version);
    }
    if (part.version == 2 || part.version == 3) return;
    fail("it has the unsupported GGUF version ", part.version, "; packmul reads versions 2 and 3.",
         part.version == 1 ? " Get a newer file, or convert the model again." : "");
  }

  /// Reads the name of a key or a tensor, which messages then use.
  std::string name(const std::string& kind, std::uint64_t index, std::uint64_t count) {
    subject_ = kind + " " + std::to_string(index + 1) + " of " + std::to_string(count);
    std::string result = text("bytes in its name", max_name_bytes);
    if (result.empty()) fail("the file is damaged: ", subject_, " has no name.");
    subject_ = kind + " " + quote(result);
    return result;
  }

  void parse_key(Metadata& metadata, std::string key) {
    auto value = of_next_type<Value>();
    std::visit([&](auto& it) { parse_into(it, 0); }, value);
    // Some writers repeat general.architecture.
    if (const Value* earlier = metadata.find(key); earlier != nullptr && *earlier != value) {
      fail(subject_, " appears twice, with different values.");
    }
    metadata.set(std::move(key), std::move(value));
  }

  Tensor parse_tensor(std::string tensor_name) {
    const auto rank = number<std::uint32_t>();
    check_limit(subject_, rank, "dimensions", max_rank);
    std::vector<std::int64_t> shape(rank);
    for (auto size = shape.rbegin(); size != shape.rend(); ++size) {
      *size = number<std::int64_t>();
      if (*size < 0) {
        fail(subject_, " has a dimension of ", static_cast<std::uint64_t>(*size),
             ", whose size overflows.");
      }
    }
    const TensorType type = type_with_id(number<std::uint32_t>(), tensor_name);
    if (row_length(shape) % type.block_values != 0) {
      fail(subject_, " has the shape ", shape_text(shape), ", but ", type.name,
           " stores rows in blocks of ", type.block_values, " values.");
    }
    return {std::move(tensor_name), std::string(type.name), std::move(shape)};
  }

  /// Reads a type's id, and makes the alternative at that index.
  template <class Variant>
  Variant of_next_type() {
    const auto id = number<std::uint32_t>();
    if (id >= std::variant_size_v<Variant>) fail(subject_, " has the unknown value type ", id, ".");
    return alternative<Variant>(id);
  }

  template <class T>
  void parse_into(T& value, std::uint64_t depth) {
    if constexpr (std::is_same_v<T, Array>) {
      check_limit(subject_, depth + 1, "levels of nested arrays", max_nesting);
      value.elements = of_next_type<decltype(Array::elements)>();
      std::visit([&](auto& elements) { parse_elements(elements, depth + 1); }, value.elements);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = text("bytes in a string", max_string_bytes);
    } else if constexpr (std::is_same_v<T, bool>) {
      value = number<std::uint8_t>() != 0;
    } else {
      value = number<T>();
    }
  }

  template <class T>
  void parse_elements(std::vector<T>& elements, std::uint64_t depth) {
    const auto count = number<std::uint64_t>();
    check_limit(subject_, count, "elements in an array", max_array_length);
    require(count * least_bytes<T>);
    // A string or an array takes more memory than file, so its count alone earns it little.
    elements.reserve(std::is_arithmetic_v<T> ? count : std::min<std::uint64_t>(count, 1 << 18));
    for (std::uint64_t i = 0; i < count; ++i) {
      T element{};
      parse_into(element, depth);
      elements.push_back(std::move(element));
    }
  }

  std::string text(std::string_view unit, std::uint64_t limit) {
    const auto size = number<std::uint64_t>();
    check_limit(subject_, size, unit, limit);
    require(size);
    std::string result(size, '\0');
    take({reinterpret_cast<std::uint8_t*>(result.data()), size});
    return result;
  }

  template <class T>
  T number() {
    std::array<std::uint8_t, sizeof(T)> bytes{};
    require(sizeof(T));
    take(bytes);
    if (swaps_) std::ranges::reverse(bytes);
    return std::bit_cast<T>(bytes);
  }

  void require(std::uint64_t size) const {
    const std::uint64_t end = position_ + size;
    if (end > file_.size()) {
      fail("the file is cut off or damaged at ", subject_, ": expected at least ", end,
           " bytes, found ", file_.size(), ". Download it again.");
    }
    check_header_size(subject_, end);
  }

  void take(std::span<std::uint8_t> bytes) {
    while (!bytes.empty()) {
      if (unread_.empty()) refill();
      const std::size_t count = std::min(bytes.size(), unread_.size());
      std::memcpy(bytes.data(), unread_.data(), count);
      bytes = bytes.subspan(count);
      unread_ = unread_.subspan(count);
      position_ += count;
    }
  }

  void refill() {
    buffer_.resize(std::min<std::uint64_t>(buffer_bytes, file_.size() - position_));
    if (!file_.read(position_, buffer_)) fail("the file was cut off while it was being opened.");
    unread_ = buffer_;
  }

  const InputFile& file_;
  std::vector<std::uint8_t> buffer_;
  std::span<const std::uint8_t> unread_;
  std::uint64_t position_ = 0;
  bool swaps_ = false;
  std::string subject_ = "the header";
};

// NOLINTEND(misc-no-recursion)

}  // namespace

Header read_header(const InputFile& file) {
  check_magic(file);
  Header header = Parser(file).parse();
  check_extents(header);
  return header;
}

}  // namespace packmul::gguf
