#include "gguf/plan.hpp"

#include <algorithm>

#include "gguf/keys.hpp"
#include "gguf/types.hpp"
#include "runtime/digest.hpp"

namespace packmul::gguf {
namespace {

/// The row length that image models store a reshaped tensor with.
constexpr std::int64_t comfy_columns = 256;

using TensorsByName = std::map<std::string_view, const Tensor*>;

std::string orig_shape_key(const Tensor& tensor) {
  return std::string(orig_shape_prefix) + tensor.name;
}

bool has_orig_shape(const Metadata& metadata, const Tensor& tensor) {
  const Value* value = metadata.find(orig_shape_key(tensor));
  return value != nullptr && as_shape(*value) == tensor.shape;
}

/// A tensor is reshaped if its blocks span rows, or if it was before and still has that shape.
void choose_stored_shape(const Metadata& metadata, Tensor& tensor) {
  static_cast<void>(tensor.size());
  const TensorType type = tensor_type(tensor.type);
  tensor.type = type.name;
  const bool fits = row_length(listed_shape(tensor)) % type.block_values == 0;
  if (fits && (!tensor.stored_shape.empty() || !has_orig_shape(metadata, tensor))) return;
  const std::int64_t values = count_values(tensor.shape);
  const std::int64_t columns = values % comfy_columns == 0 ? comfy_columns
                               : fits                      ? row_length(tensor.shape)
                                                           : type.block_values;
  tensor.stored_shape = {values / columns, columns};
}

Value orig_shape_of(const Tensor& tensor) {
  const auto is_narrow = [](std::int64_t size) { return std::in_range<std::int32_t>(size); };
  if (!std::ranges::all_of(tensor.shape, is_narrow)) return Array{tensor.shape};
  return Array{std::vector<std::int32_t>(tensor.shape.begin(), tensor.shape.end())};
}

bool is_split_key(std::string_view key) {
  return key == split_number_key || key == split_count_key || key == split_tensors_key;
}

/// The caller's keys in their order, with those about the layout made true of the new file.
Metadata revise(const Metadata& given, const std::vector<Tensor>& tensors) {
  TensorsByName by_name;
  for (const Tensor& tensor : tensors) {
    if (!by_name.emplace(tensor.name, &tensor).second) {
      fail("tensor ", quote(tensor.name), " appears twice.");
    }
  }
  const auto is_stale = [&, was_split = count_parts(given) > 1](std::string_view key) {
    if (key == save_id_key) return true;
    if (!key.starts_with(orig_shape_prefix)) return was_split && is_split_key(key);
    const auto found = by_name.find(key.substr(orig_shape_prefix.size()));
    return found == by_name.end() || !has_orig_shape(given, *found->second);
  };

  Metadata metadata;
  for (const auto& [key, value] : given) {
    // Other readers take the alignment only as a u32.
    if (!is_stale(key))
      metadata.set(key, key == alignment_key ? Value(alignment_of(given)) : value);
  }
  for (const Tensor& tensor : tensors) {
    if (listed_shape(tensor) != tensor.shape && !has_orig_shape(metadata, tensor)) {
      metadata.set(orig_shape_key(tensor), orig_shape_of(tensor));
    }
  }
  return metadata;
}

/// Without ".gguf", and without the numbers if it is the path of a part.
std::u8string without_suffix(std::filesystem::path path) {
  constexpr std::u8string_view numbers = u8"-00000-of-00000";
  std::u8string stem = (path.extension() == ".gguf" ? path.replace_extension() : path).u8string();
  std::u8string pattern = stem;
  std::ranges::replace_if(
      pattern, [](char8_t it) { return it >= '0' && it <= '9'; }, u8'0');
  if (pattern.ends_with(numbers)) stem.resize(stem.size() - numbers.size());
  return stem;
}

void mark_as_parts(std::vector<Header>& headers, std::size_t tensors) {
  check_limit("the model", headers.size(), "parts", max_parts);
  const std::u8string stem = without_suffix(headers[0].part.path);
  const bool is_aligned = headers[0].metadata.find(alignment_key) != nullptr;
  for (std::size_t number = 0; number < headers.size(); ++number) {
    Part& part = headers[number].part;
    Metadata& metadata = headers[number].metadata;
    part.path = stem;
    part.path += part_suffix(number, headers.size());
    if (is_aligned) metadata.set(std::string(alignment_key), part.alignment);
    metadata.set(std::string(split_number_key), static_cast<std::uint16_t>(number));
    metadata.set(std::string(split_count_key), static_cast<std::uint16_t>(headers.size()));
    metadata.set(std::string(split_tensors_key), static_cast<std::int32_t>(tensors));
    metadata.set(std::string(save_id_key), Digest().text());  // keeps its room until the commit
  }
}

}  // namespace

std::vector<Header> plan_parts(const std::filesystem::path& path, const Metadata& metadata,
                               std::vector<Tensor> tensors, const WriterOptions& options) {
  if (options.version != 2 && options.version != 3) {
    fail("packmul writes GGUF versions 2 and 3, not ", options.version, ".");
  }
  check_limit("the model", tensors.size(), "tensors", max_tensors);
  for (Tensor& tensor : tensors) choose_stored_shape(metadata, tensor);

  const Part part{path, 0, options.version, options.byte_order, alignment_of(metadata)};
  std::vector<Header> headers(1);
  headers[0].part = part;
  headers[0].metadata = revise(metadata, tensors);
  std::uint64_t offset = 0;
  for (Tensor& tensor : tensors) {
    const std::uint64_t size = tensor.size();
    if (options.split_bytes > 0 && offset > 0 && offset + size > options.split_bytes) {
      headers.emplace_back().part = part;
      offset = 0;
    }
    if (offset + size > max_file_bytes) {
      fail("the size of the file overflows at tensor ", quote(tensor.name), ".");
    }
    headers.back().tensors.push_back(std::move(tensor));
    headers.back().offsets.push_back(offset);
    offset += padded(size, part.alignment);
  }
  if (headers.size() > 1) mark_as_parts(headers, tensors.size());
  return headers;
}

}  // namespace packmul::gguf
