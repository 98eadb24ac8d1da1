#include <algorithm>
#include <system_error>

#include "gguf/header.hpp"
#include "gguf/keys.hpp"
#include "gguf/types.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/parallel.hpp"

namespace packmul::gguf {
namespace {

namespace fs = std::filesystem;

/// What a thread reads at a time.
constexpr std::int64_t piece_bytes = 2 << 20;

/// What a file says of its place among the parts.
struct Split {
  std::uint64_t number = 0;
  std::uint64_t count = 1;

  bool operator==(const Split&) const = default;
};

Split split_of(const Metadata& metadata) {
  const std::uint64_t count = count_parts(metadata);
  if (count == 1) return {};
  return {integer_at(metadata, split_number_key, 0, count - 1).value_or(0), count};
}

/// The path of part `number`, given that of the part `known`.
fs::path sibling(const fs::path& path, Split known, std::uint64_t number) {
  const std::string suffix = part_suffix(known.number, known.count);
  const auto& name = path.native();
  if (!name.ends_with(fs::path(suffix).native())) {
    fail("it is part ", known.number + 1, " of ", known.count, ", so its name must end in ",
         quote(suffix), " for the other parts to be found.");
  }
  fs::path other = name.substr(0, name.size() - suffix.size());
  other += part_suffix(number, known.count);
  if (std::error_code error; !fs::exists(other, error) && !error) {
    fail("part ", number + 1, " of ", known.count, ", ", quote_path(other), ", is missing.");
  }
  return other;
}

void apply_orig_shape(const Metadata& metadata, Tensor& tensor) {
  const Value* value = metadata.find(std::string(orig_shape_prefix) + tensor.name);
  if (value == nullptr) return;
  std::optional<std::vector<std::int64_t>> shape = as_shape(*value);
  if (!shape)
    fail("tensor ", quote(tensor.name), " has an orig_shape that is no list of integers.");
  tensor.stored_shape = std::exchange(tensor.shape, std::move(*shape));
  if (tensor.stored_shape.empty()) tensor.stored_shape = {1};
  static_cast<void>(tensor.size());
}

}  // namespace

struct Reader::Files {
  std::vector<InputFile> parts;
};

struct Reader::State {
  struct Place {
    std::size_t part;
    std::uint64_t start;
  };

  std::vector<InputFile> files;  // only while opening
  std::vector<Part> parts;
  Metadata metadata;
  std::vector<Tensor> tensors;
  std::vector<Place> places;
  std::map<std::string, std::size_t, std::less<>> indices;

  explicit State(const fs::path& path) {
    InputFile given(path);
    Header header = read_header(given);
    const Split split = split_of(header.metadata);
    const auto add_siblings = [&](std::uint64_t begin, std::uint64_t end) {
      for (std::uint64_t number = begin; number < end; ++number) {
        add_sibling(sibling(path, split, number), {number, split.count});
      }
    };
    add_siblings(0, split.number);
    add(std::move(given), std::move(header));
    add_siblings(split.number + 1, split.count);

    if (split.count > 1) {
      const auto total = integer_at(metadata, split_tensors_key, 0, max_tensors);
      if (total && *total != tensors.size()) {
        fail("its ", split.count, " parts hold ", tensors.size(), " tensors, not ", *total,
             ". They may come from different downloads.");
      }
    }
    for (Tensor& tensor : tensors) apply_orig_shape(metadata, tensor);
  }

  void add_sibling(const fs::path& path, Split expected) {
    reading(path, [&] {
      InputFile file(path);
      Header header = read_header(file);
      if (const Split found = split_of(header.metadata); found != expected) {
        fail("it should be part ", expected.number + 1, " of ", expected.count,
             ", but its header says ", found.number + 1, " of ", found.count, ".");
      }
      add(std::move(file), std::move(header));
    });
  }

  void check_same_save(const Header& later) const {
    const Value* expected = metadata.find(save_id_key);
    const Value* found = later.metadata.find(save_id_key);
    if (found == nullptr ? has_shared_save_id(metadata)
                         : expected == nullptr || *found != *expected) {
      fail_to_read(later.part.path, "it comes from another save than ", quote_path(parts[0].path),
                   ". Copy or download all the parts again.");
    }
  }

  void add(InputFile file, Header header) {
    if (parts.empty()) {
      metadata = std::move(header.metadata);
    } else {
      check_same_save(header);
      for (const auto& [key, value] : header.metadata) {
        if (key != alignment_key && metadata.find(key) == nullptr) metadata.set(key, value);
      }
    }
    check_limit("the model", metadata.size(), "keys", max_keys);
    check_limit("the model", tensors.size() + header.tensors.size(), "tensors", max_tensors);
    for (std::size_t i = 0; i < header.tensors.size(); ++i) {
      Tensor& tensor = header.tensors[i];
      if (!indices.emplace(tensor.name, tensors.size()).second) {
        fail("tensor ", quote(tensor.name), " appears twice.");
      }
      tensors.push_back(std::move(tensor));
      places.push_back({parts.size(), header.data_start + header.offsets[i]});
    }
    parts.push_back(std::move(header.part));
    files.push_back(std::move(file));
  }
};

Reader::Reader(const fs::path& path) {
  const auto state = reading(path, [&] { return std::make_shared<State>(path); });
  files_ = std::make_shared<const Files>(Files{std::move(state->files)});
  state_ = state;
}

std::span<const Part> Reader::parts() const noexcept { return state_->parts; }
const Metadata& Reader::metadata() const noexcept { return state_->metadata; }
std::span<const Tensor> Reader::tensors() const noexcept { return state_->tensors; }

const Tensor* Reader::find(std::string_view name) const {
  const auto found = state_->indices.find(name);
  return found == state_->indices.end() ? nullptr : &state_->tensors[found->second];
}

std::size_t Reader::index_of(std::string_view name) const {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) fail_to_read(parts()[0].path, "it has no tensor ", quote(name), ".");
  return tensor - tensors().data();
}

void Reader::read(std::string_view name, std::span<std::uint8_t> bytes, std::uint64_t offset,
                  const Executor& executor) const {
  const std::size_t index = index_of(name);
  const State::Place place = state_->places[index];
  const Part& part = parts()[place.part];
  const TensorType type = tensor_type(tensors()[index].type);
  const std::uint64_t size = tensors()[index].size();
  if (!files_) fail_to_read(part.path, "it was closed before tensor ", quote(name), " was read.");
  if (offset > size || bytes.size() > size - offset || offset % type.block_bytes != 0 ||
      bytes.size() % type.block_bytes != 0) {
    fail_to_read(part.path, "tensor ", quote(name), " has ", size, " bytes in blocks of ",
                 type.block_bytes, ", so it cannot give ", bytes.size(), " from byte ", offset,
                 ".");
  }

  prefer_huge_pages(bytes.data(), bytes.size());
  const std::int64_t step = round_up(piece_bytes, type.block_bytes);
  parallel_for(executor, divide_up(std::ssize(bytes), step), step, [&](std::int64_t i) {
    const std::int64_t begin = i * step;
    const auto piece = bytes.subspan(begin, std::min(step, std::ssize(bytes) - begin));
    if (!files_->parts[place.part].read(place.start + offset + begin, piece)) {
      fail_to_read(part.path, "the file was cut off at tensor ", quote(name),
                   " after it was opened with ", part.size, " bytes.");
    }
    if (part.byte_order == std::endian::big) swap_blocks(type, piece);
  });
}

}  // namespace packmul::gguf
