// Says what is wrong with a file, in the words that help its owner most.

#include <algorithm>

#include "gguf/header.hpp"
#include "gguf/types.hpp"

namespace packmul::gguf {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t sniffed_bytes = 256;

constexpr std::string_view web_page =
    "a web page, not a GGUF file. Download the file itself: on Hugging Face, "
    "its link has /resolve/ in place of /blob/, and a gated model needs a token.";
constexpr std::string_view before_gguf = "a GGML file from before GGUF. Get a newer file.";

constexpr std::pair<std::string_view, std::string_view> signatures[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`."},
    {"/annex/objects/", "a git-annex pointer, not the file itself. Run `git annex get`."},
    {"<", web_page},
    {"{", "JSON, such as a configuration or a server's reply, not a GGUF file."},
    {"PK\x03\x04", "a zip archive or a PyTorch checkpoint, not a GGUF file."},
    {"\x80\x02", "a pickle or a PyTorch checkpoint, not a GGUF file."},
    {"\x1f\x8b", "a gzip archive, not a GGUF file. Unpack it first."},
    {"lmgg", before_gguf},
    {"fmgg", before_gguf},
    {"tjgg", before_gguf},
    {"\0\0\0\0\0\0\0\0"sv,
     "not a GGUF file: it starts with zeros, as an unfinished download does."},
};

/// A length below 2^32, then JSON.
bool is_safetensors(std::string_view start) {
  return start.size() > 8 && start.substr(4, 5) == "\0\0\0\0{"sv;
}

std::string_view without_blanks(std::string_view text) {
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  return text.substr(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
}

struct Extent {
  std::uint64_t begin;
  std::uint64_t end;
  const Tensor* tensor;
};

[[noreturn]] void fail_out_of_range(const Header& header, const Tensor& tensor,
                                    std::uint64_t offset) {
  fail("tensor ", quote(tensor.name), " is out of range: it has ", tensor.size(),
       " bytes at offset ", offset, " of the data, but the file has ", header.part.size,
       " bytes, with data from byte ", header.data_start, " on.");
}

/// Of the tensors that have bytes, in the order of their offsets.
std::vector<Extent> extents_of(const Header& header) {
  std::vector<Extent> extents;
  for (std::size_t i = 0; i < header.tensors.size(); ++i) {
    const Tensor& tensor = header.tensors[i];
    const std::uint64_t offset = header.offsets[i];
    const std::uint64_t size = tensor.size();
    if (offset > max_file_bytes) fail_out_of_range(header, tensor, offset);
    if (size > 0) extents.push_back({offset, offset + size, &tensor});
  }
  std::ranges::sort(extents, {}, [](const Extent& it) { return std::pair(it.begin, it.tensor); });
  return extents;
}

}  // namespace

void check_magic(const InputFile& file) {
  std::string start(std::min<std::uint64_t>(sniffed_bytes, file.size()), '\0');
  if (start.empty() ||
      !file.read(0, {reinterpret_cast<std::uint8_t*>(start.data()), start.size()})) {
    fail("the file is empty.");
  }
  if (start.starts_with(magic) || magic.starts_with(start)) return;
  if (is_safetensors(start))
    fail("it is a safetensors file, not a GGUF file. `packmul convert` makes one of it.");
  for (const auto& [signature, kind] : signatures) {
    if (without_blanks(start).starts_with(signature)) fail("it is ", kind);
  }
  fail("it is not a GGUF file: it starts with ", quote(start, 48), ".");
}

void check_extents(const Header& header) {
  const std::vector<Extent> extents = extents_of(header);
  const std::uint64_t alignment = header.part.alignment;
  const Extent* previous = nullptr;
  for (const Extent& extent : extents) {
    const std::uint64_t free_from = previous == nullptr ? 0 : previous->end;
    if (extent.begin < free_from) {
      fail("tensor ", quote(extent.tensor->name), " at offset ", extent.begin, " overlaps tensor ",
           quote(previous->tensor->name), ", which lies from ", previous->begin, " to ",
           previous->end, ".");
    }
    if (header.data_start + extent.end > header.part.size) {
      // After a gap, a wrong offset is the likelier cause.
      if (extent.begin > padded(free_from, alignment)) {
        fail_out_of_range(header, *extent.tensor, extent.begin);
      }
      fail("the file is cut off at tensor ", quote(extent.tensor->name), ": expected ",
           header.data_start + extents.back().end, " bytes, found ", header.part.size,
           ". Download it again.");
    }
    previous = &extent;
  }
  for (const Extent& extent : extents) {
    if (extent.begin % alignment == 0) continue;
    fail("tensor ", quote(extent.tensor->name), " has the offset ", extent.begin,
         ", which is no multiple of the file's alignment, ", alignment, ".");
  }
}

}  // namespace packmul::gguf
