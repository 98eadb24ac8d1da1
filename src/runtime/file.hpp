#pragma once

// Files to read and to write. A failure throws an Error that names the file.

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <system_error>

#include "runtime/message.hpp"
#include "runtime/quote.hpp"
#include "runtime/system.hpp"

namespace packmul {

std::string quote_path(const std::filesystem::path& path);

/// An Error that names its file already.
class FileError : public Error {
 public:
  FileError(std::string_view verb, const std::filesystem::path& path, std::string_view cause);
};

/// Calls `step`, and adds "cannot VERB 'PATH': " to an Error that lacks a file, or to the system's.
template <class Step>
auto naming_file(std::string_view verb, const std::filesystem::path& path, Step step) {
  try {
    return step();
  } catch (const FileError&) {
    throw;
  } catch (const Error& error) {
    throw FileError(verb, path, error.what());
  } catch (const std::system_error& error) {
    throw FileError(verb, path, error.code().message() + ".");
  }
}

auto reading(const std::filesystem::path& path, auto step) {
  return naming_file("read", path, step);
}
auto writing(const std::filesystem::path& path, auto step) {
  return naming_file("write", path, step);
}

[[noreturn]] void fail_to_read(const std::filesystem::path& path, const auto&... cause) {
  reading(path, [&] { fail(cause...); });
  __builtin_unreachable();
}

[[noreturn]] void fail_to_write(const std::filesystem::path& path, const auto&... cause) {
  writing(path, [&] { fail(cause...); });
  __builtin_unreachable();
}

/// A regular file that any thread may read. It is not mapped, since a mapped file that shrinks
/// ends the process.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }
  /// As it was on opening.
  [[nodiscard]] std::uint64_t size() const noexcept { return stamp_.size; }

  /// False if the file ends first. Bytes of a file that was written to since it was opened are
  /// refused. One that was renamed, deleted or replaced by another still gives its own.
  [[nodiscard]] bool read(std::uint64_t offset, std::span<std::uint8_t> bytes) const;
  void require_unchanged() const;

 private:
  std::filesystem::path path_;
  system::File file_;
  system::Stamp stamp_;
};

/// A file that takes the place of `path` only when it is complete. As a plain write would, it
/// follows symbolic links, keeps an old file's permissions, and respects a read-only one.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }

  /// What no call writes reads as zeros.
  void write(std::uint64_t offset, std::span<const std::uint8_t> bytes);
  /// Sets the size and waits for the disk.
  void finish(std::uint64_t size);
  /// The step of `put_in_place` that needs room. Files that belong together all take it first.
  void take_temporary_name();
  void put_in_place();

 private:
  std::filesystem::path path_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;  // empty while the new file has no name
  system::File file_;
};

}  // namespace packmul
