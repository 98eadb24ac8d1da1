#pragma once

// Files, as the operating system offers them. A failure throws an Error that names the file.

#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

#include "runtime/message.hpp"
#include "runtime/quote.hpp"

namespace packmul {

/// An Error that names its file already.
class FileError : public Error {
 public:
  FileError(std::string_view verb, const std::filesystem::path& path, std::string_view cause);
};

/// Calls `step`, and adds "cannot VERB 'PATH': " to an Error that lacks a file.
template <class Step>
auto naming_file(std::string_view verb, const std::filesystem::path& path, Step step) {
  try {
    return step();
  } catch (const FileError&) {
    throw;
  } catch (const Error& error) {
    throw FileError(verb, path, error.what());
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

/// Owns a file descriptor, or none if the number is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) noexcept : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const noexcept { return number_; }
  explicit operator bool() const noexcept { return number_ >= 0; }

 private:
  int number_;
};

/// A regular file that any thread may read. It is not mapped, since a mapped file that shrinks
/// ends the process.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }
  /// As it was on opening.
  [[nodiscard]] std::uint64_t size() const noexcept { return size_; }

  /// False if the file ends first.
  [[nodiscard]] bool read(std::uint64_t offset, std::span<std::uint8_t> bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  std::uint64_t size_ = 0;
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
  void put_in_place();

 private:
  template <class Create>
  void name_temporary(Create create);
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path target_;
  std::filesystem::path temporary_;  // empty while the new file has no name
  Descriptor descriptor_;
};

}  // namespace packmul
