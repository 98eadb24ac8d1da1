#include <algorithm>
#include <array>
#include <type_traits>

#include "gguf/header.hpp"
#include "gguf/types.hpp"

namespace packmul::gguf {
namespace {

// NOLINTBEGIN(misc-no-recursion): max_nesting bounds it.

/// Keeps to the reader's limits, so that whatever it writes can be read.
class Encoder {
 public:
  explicit Encoder(const Header& header) : swaps_(header.part.byte_order == std::endian::big) {
    check_limit(subject_, header.metadata.size(), "keys", max_keys);
    append(magic);
    number(header.part.version);
    number<std::uint64_t>(header.tensors.size());
    number<std::uint64_t>(header.metadata.size());
    for (const auto& [key, value] : header.metadata) {
      name("key", key);
      number<std::uint32_t>(value.index());
      std::visit([&](const auto& it) { encode(it, 0); }, value);
    }
    for (std::size_t i = 0; i < header.tensors.size(); ++i) {
      const Tensor& tensor = header.tensors[i];
      const std::vector<std::int64_t>& shape = listed_shape(tensor);
      name("tensor", tensor.name);
      number<std::uint32_t>(shape.size());
      for (auto size = shape.rbegin(); size != shape.rend(); ++size) number(*size);
      number(tensor_type(tensor.type).id);
      number(header.offsets[i]);
    }
  }

  std::vector<std::uint8_t> take() { return std::move(bytes_); }

 private:
  void name(const std::string& kind, std::string_view given) {
    if (given.empty()) fail("a ", kind, " has no name.");
    subject_ = kind + " " + quote(given);
    text(given, "bytes in its name", max_name_bytes);
  }

  template <class T>
  void encode(const T& value, std::uint64_t depth) {
    if constexpr (std::is_same_v<T, Array>) {
      check_limit(subject_, depth + 1, "levels of nested arrays", max_nesting);
      number<std::uint32_t>(value.elements.index());
      std::visit([&](const auto& elements) { encode_elements(elements, depth + 1); },
                 value.elements);
    } else if constexpr (std::is_same_v<T, std::string>) {
      text(value, "bytes in a string", max_string_bytes);
    } else {
      number(value);
    }
  }

  template <class T>
  void encode_elements(const std::vector<T>& elements, std::uint64_t depth) {
    check_limit(subject_, elements.size(), "elements in an array", max_array_length);
    number<std::uint64_t>(elements.size());
    for (const T& element : elements) encode(element, depth);
  }

  void text(std::string_view value, std::string_view unit, std::uint64_t limit) {
    check_limit(subject_, value.size(), unit, limit);
    number<std::uint64_t>(value.size());
    append(value);
  }

  template <class T>
  void number(T value) {
    auto bytes = std::bit_cast<std::array<std::uint8_t, sizeof(T)>>(value);
    if (swaps_) std::ranges::reverse(bytes);
    append(bytes);
  }

  void append(const auto& bytes) {
    check_header_size(subject_, bytes_.size() + bytes.size());
    bytes_.resize(bytes_.size() + bytes.size());
    std::copy_backward(bytes.begin(), bytes.end(), bytes_.end());
  }

  bool swaps_;
  std::vector<std::uint8_t> bytes_;
  std::string subject_ = "the header";
};

// NOLINTEND(misc-no-recursion)

}  // namespace

std::vector<std::uint8_t> encode_header(const Header& header) { return Encoder(header).take(); }

}  // namespace packmul::gguf
