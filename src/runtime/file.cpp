#include "runtime/file.hpp"

#include <atomic>
#include <string>
#include <system_error>

namespace packmul {
namespace {

namespace fs = std::filesystem;

constexpr auto new_file_permissions = static_cast<fs::perms>(0666);
constexpr int most_links = 40;
constexpr const char* not_regular = "it is a pipe or a device, not a file.";

/// Nothing, if there is no such file yet.
fs::file_status regular_status(const fs::path& path) {
  if (path.empty()) fail("the path is empty.");
  if (path.native().find('\0') != std::string::npos) fail("the path holds a null byte.");
  const fs::file_status status = fs::status(path);
  if (fs::is_directory(status)) fail("it is a folder.");
  if (fs::exists(status) && !fs::is_regular_file(status)) fail(not_regular);
  return status;
}

/// Absolute, since the working folder may change before the rename. The last link may dangle.
fs::path follow_links(const fs::path& path) {
  fs::path target = fs::absolute(path);
  for (int links = 0; links < most_links; ++links) {
    std::error_code error;
    const fs::path next = fs::read_symlink(target, error);
    if (error) return target;
    target = target.parent_path() / next;
  }
  throw std::system_error(std::make_error_code(std::errc::too_many_symbolic_link_levels));
}

/// Calls `create` with new names beside `target` until one is free, and returns that.
fs::path claim_name_beside(const fs::path& target, auto create) {
  static std::atomic<unsigned> serial{0};
  for (;;) {
    // Not made from the target's name, which may be as long as a name can be. Not hidden, so
    // that its owner finds what a killed process has left.
    fs::path name =
        target.parent_path() / ("packmul-unfinished-" + std::to_string(system::process_id()) + "-" +
                                std::to_string(serial++) + ".tmp");
    try {
      create(name);
      return name;
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::file_exists) throw;
    }
  }
}

}  // namespace

std::string quote_path(const fs::path& path) {
  const std::u8string text = path.u8string();
  return quote({reinterpret_cast<const char*>(text.data()), text.size()}, longest_path);
}

FileError::FileError(std::string_view verb, const fs::path& path, std::string_view cause)
    : Error("cannot " + std::string(verb) + " " + quote_path(path) + ": " + std::string(cause)) {}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  reading(path_, [&] {
    regular_status(path_);
    file_ = system::File::open(path_);
    const std::optional<system::Stamp> stamp = file_.stamp();
    if (!stamp) fail(not_regular);
    stamp_ = *stamp;
  });
}

bool InputFile::read(std::uint64_t offset, std::span<std::uint8_t> bytes) const {
  return reading(path_, [&] {
    while (!bytes.empty()) {
      const std::size_t count = file_.read_some(offset, bytes);
      if (count == 0) return false;
      offset += count;
      bytes = bytes.subspan(count);
    }
    // Afterwards, since a write sets the file's time before it changes any byte.
    require_unchanged();
    return true;
  });
}

void InputFile::require_unchanged() const {
  reading(path_, [&] {
    if (file_.stamp() != stamp_) fail("it was overwritten after it was opened. Open it again.");
  });
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  writing(path_, [&] {
    const fs::file_status old = regular_status(path_);
    if (fs::exists(old)) system::require_writable(path_);
    target_ = follow_links(path_);
    const fs::path folder = target_.parent_path();
    if (std::error_code ignored; !fs::is_directory(folder, ignored))
      fail("there is no folder ", quote_path(folder), ".");

    file_ = system::File::create_unnamed(folder);
    if (!file_) {
      temporary_ = claim_name_beside(target_, [&](const fs::path& name) {
        file_ =
            system::File::create(name, fs::exists(old) ? old.permissions() : new_file_permissions);
      });
    }
    if (fs::exists(old)) file_.inherit_access(path_);
  });
}

OutputFile::~OutputFile() {
  file_ = {};
  if (std::error_code ignored; !temporary_.empty()) fs::remove(temporary_, ignored);
}

void OutputFile::write(std::uint64_t offset, std::span<const std::uint8_t> bytes) {
  writing(path_, [&] {
    while (!bytes.empty()) {
      const std::size_t count = file_.write_some(offset, bytes);
      if (count == 0) fail("the disk takes no more.");
      offset += count;
      bytes = bytes.subspan(count);
    }
  });
}

void OutputFile::finish(std::uint64_t size) {
  writing(path_, [&] { file_.resize_and_sync(size); });
}

void OutputFile::take_temporary_name() {
  if (!temporary_.empty()) return;
  temporary_ = writing(path_, [&] {
    return claim_name_beside(target_, [&](const fs::path& name) { file_.give_name(name); });
  });
}

void OutputFile::put_in_place() {
  take_temporary_name();
  writing(path_, [&] {
    file_ = {};
    system::replace(target_, temporary_);
    temporary_.clear();
  });
}

}  // namespace packmul
