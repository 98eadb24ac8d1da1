#include "runtime/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <string>
#include <system_error>
#include <tuple>

namespace packmul {
namespace {

namespace fs = std::filesystem;

constexpr mode_t permission_bits = 0777;
constexpr mode_t new_file_mode = 0666;
constexpr int most_links = 40;

std::string describe(int error) { return std::generic_category().message(error) + "."; }

/// Why the system cannot take this path, or null.
const char* fault_of(const fs::path& path) {
  if (path.empty()) return "the path is empty.";
  return path.native().find('\0') == std::string::npos ? nullptr : "the path holds a null byte.";
}

const char* kind_of(const struct stat& status) {
  return S_ISDIR(status.st_mode) ? "it is a folder." : "it is a pipe or a device, not a file.";
}

/// Absolute, since the working folder may change before the rename. The last link may dangle.
fs::path follow_links(const fs::path& path) {
  std::error_code error;
  fs::path target = fs::absolute(path, error);
  if (error) fail_to_write(path, describe(error.value()));
  for (int links = 0; links < most_links; ++links) {
    const fs::path next = fs::read_symlink(target, error);
    if (error) return target;
    target = target.parent_path() / next;
  }
  fail_to_write(path, describe(ELOOP));
}

std::string proc_name(const Descriptor& descriptor) {
  return "/proc/self/fd/" + std::to_string(descriptor.get());
}

/// A file without a name leaves nothing behind, even if the process is killed. Not every file
/// system has them.
Descriptor open_unnamed([[maybe_unused]] const fs::path& folder) {
#ifdef O_TMPFILE
  Descriptor file(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, new_file_mode));
  if (file && access(proc_name(file).c_str(), F_OK) == 0) return file;
#endif
  return Descriptor();
}

}  // namespace

FileError::FileError(std::string_view verb, const fs::path& path, std::string_view cause)
    : Error("cannot " + std::string(verb) + " " + quote(path.native(), longest_path) + ": " +
            std::string(cause)) {}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  if (const char* fault = fault_of(path_)) fail_to_read(path_, fault);
  // Without O_NONBLOCK, opening a pipe waits for a writer.
  descriptor_ = Descriptor(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (!descriptor_ || fstat(descriptor_.get(), &status) != 0) fail_to_read(path_, describe(errno));
  if (!S_ISREG(status.st_mode)) fail_to_read(path_, kind_of(status));
  size_ = status.st_size;
}

bool InputFile::read(std::uint64_t offset, std::span<std::uint8_t> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        pread(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count == 0) return false;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read(path_, describe(errno));
    offset += count;
    bytes = bytes.subspan(count);
  }
  return true;
}

template <class Create>
void OutputFile::name_temporary(Create create) {
  static std::atomic<unsigned> serial{0};
  while (temporary_.empty()) {
    // Not made from the target's name, which may be as long as a name can be.
    fs::path name = target_.parent_path() / (".packmul-" + std::to_string(getpid()) + "-" +
                                             std::to_string(serial++) + ".tmp");
    if (create(name.c_str())) {
      temporary_ = std::move(name);
    } else {
      check(errno == EEXIST);
    }
  }
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  if (const char* fault = fault_of(path_)) fail_to_write(path_, fault);
  struct stat old = {};
  const bool replaces = stat(path_.c_str(), &old) == 0;
  check(replaces || errno == ENOENT);
  if (replaces && !S_ISREG(old.st_mode)) fail_to_write(path_, kind_of(old));
  if (replaces) check(faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS) == 0);
  target_ = follow_links(path_);
  if (std::error_code ignored; !fs::is_directory(target_.parent_path(), ignored)) {
    fail_to_write(path_, "there is no folder ", quote(target_.parent_path().native(), longest_path),
                  ".");
  }

  descriptor_ = open_unnamed(target_.parent_path());
  if (!descriptor_) {
    name_temporary([&](const char* name) {
      const mode_t mode = replaces ? old.st_mode & permission_bits : new_file_mode;
      descriptor_ = Descriptor(open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
      return static_cast<bool>(descriptor_);
    });
  }
  if (replaces) {
    // Only root may give a file away, and some file systems have neither owners nor modes.
    std::ignore = fchown(descriptor_.get(), -1, old.st_gid);
    std::ignore = fchown(descriptor_.get(), old.st_uid, -1);
    std::ignore = fchmod(descriptor_.get(), old.st_mode & permission_bits);
  }
}

OutputFile::~OutputFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void OutputFile::write(std::uint64_t offset, std::span<const std::uint8_t> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    check(count > 0);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void OutputFile::finish(std::uint64_t size) {
  check(ftruncate(descriptor_.get(), static_cast<off_t>(size)) == 0);
  check(fsync(descriptor_.get()) == 0);
}

void OutputFile::put_in_place() {
  name_temporary([&](const char* name) {
    return linkat(AT_FDCWD, proc_name(descriptor_).c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0;
  });
  check(rename(temporary_.c_str(), target_.c_str()) == 0);
  temporary_.clear();
  // This only makes the rename outlast a power cut. Either file is whole, so it may fail.
  const Descriptor folder(open(target_.parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (folder) fsync(folder.get());
}

void OutputFile::check(bool succeeded) const {
  if (!succeeded) fail_to_write(path_, describe(errno));
}

}  // namespace packmul
