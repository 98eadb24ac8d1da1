#include "gguf/writer.hpp"

#include <algorithm>

#include "gguf/keys.hpp"
#include "gguf/plan.hpp"
#include "gguf/types.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul::gguf {
namespace {

constexpr std::int64_t swap_bytes = 1 << 20;

void write_swapped(OutputFile& file, std::uint64_t offset, std::span<const std::uint8_t> bytes,
                   const TensorType& type) {
  const std::size_t step = round_up(swap_bytes, type.block_bytes);
  std::vector<std::uint8_t> swapped;
  for (std::size_t begin = 0; begin < bytes.size(); begin += step) {
    const auto piece = bytes.subspan(begin, std::min(step, bytes.size() - begin));
    swapped.assign(piece.begin(), piece.end());
    swap_blocks(type, swapped);
    file.write(offset + begin, swapped);
  }
}

}  // namespace

Writer::Writer(const std::filesystem::path& path, const Metadata& metadata,
               std::vector<Tensor> tensors, WriterOptions options)
    : state_(std::make_unique<State>()) {
  State& it = *state_;
  it.path = path;
  it.byte_order = options.byte_order;
  writing(path, [&] {
    std::vector<Header> headers = plan_parts(path, metadata, std::move(tensors), options);
    for (const Header& header : headers) {
      const std::vector<std::uint8_t> bytes = encode_header(header);
      OutputFile& file = it.files.emplace_back(header.part.path);
      file.write(0, bytes);
      it.digest.add(bytes);
      const std::uint64_t data_start = padded(bytes.size(), header.part.alignment);
      std::uint64_t end = data_start;
      for (std::size_t i = 0; i < header.tensors.size(); ++i) {
        const std::uint64_t start = data_start + header.offsets[i];
        const std::uint64_t size = header.tensors[i].size();
        it.indices.emplace(header.tensors[i].name, it.slots.size());
        it.slots.push_back({header.tensors[i], &file, start, size});
        end = start + padded(size, header.part.alignment);
      }
      it.file_sizes.push_back(end);
    }
    if (headers.size() > 1) it.part_headers = std::move(headers);
  });
  it.skip_complete();
}

Writer::Writer(Writer&&) noexcept = default;
Writer& Writer::operator=(Writer&&) noexcept = default;
Writer::~Writer() = default;

Writer::State& Writer::state() const {
  if (!state_) fail("this GGUF writer has already committed its file.");
  return *state_;
}

Writer::State::Slot& Writer::State::due(std::string_view name) {
  const auto found = indices.find(name);
  if (found == indices.end()) fail_to_write(path, "tensor ", quote(name), " is not in the plan.");
  if (found->second > next) {
    fail_to_write(path, "tensor ", quote(name), " comes too early: tensor ",
                  quote(slots[next].tensor.name), " has ", slots[next].written, " of its ",
                  slots[next].size, " bytes.");
  }
  return slots[found->second];
}

void Writer::State::skip_complete() {
  while (next < slots.size() && slots[next].written == slots[next].size) ++next;
}

void Writer::write(std::string_view name, std::span<const std::uint8_t> bytes) {
  State& it = state();
  State::Slot& slot = it.due(name);
  const TensorType type = tensor_type(slot.tensor.type);
  if (bytes.size() > slot.size - slot.written || bytes.size() % type.block_bytes != 0) {
    fail_to_write(it.path, "tensor ", quote(name), " has room for ", slot.size - slot.written,
                  " more bytes in blocks of ", type.block_bytes, ", not for ", bytes.size(), ".");
  }
  if (it.byte_order == std::endian::big) {
    write_swapped(*slot.file, slot.start + slot.written, bytes, type);
  } else {
    slot.file->write(slot.start + slot.written, bytes);
  }
  if (!it.part_headers.empty()) it.digest.add(bytes);
  slot.written += bytes.size();
  it.skip_complete();
}

std::vector<std::filesystem::path> Writer::commit() {
  if (const State& it = state(); it.next < it.slots.size()) {
    const State::Slot& slot = it.slots[it.next];
    fail_to_write(it.path, "tensor ", quote(slot.tensor.name), " has only ", slot.written,
                  " of its ", slot.size, " bytes.");
  }
  // After a failed fsync, a second one may succeed without the data, so there is no second try.
  const std::unique_ptr<State> it = std::move(state_);
  for (std::size_t i = 0; i < it->part_headers.size(); ++i) {
    it->part_headers[i].metadata.set(std::string(save_id_key), it->digest.text());
    it->files[i].write(0, encode_header(it->part_headers[i]));
  }
  for (std::size_t i = 0; i < it->files.size(); ++i) it->files[i].finish(it->file_sizes[i]);
  std::vector<std::filesystem::path> paths;
  for (OutputFile& file : it->files) {
    file.take_temporary_name();
    paths.push_back(file.path());
  }
  for (OutputFile& file : it->files) file.put_in_place();
  return paths;
}

}  // namespace packmul::gguf
