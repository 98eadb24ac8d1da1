#pragma once

// All that packmul asks of the operating system. system/ has it once for POSIX and once for
// Windows.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <utility>

namespace packmul::system {

/// Zeros that take no memory until they are touched, or null.
void* map_pages(std::size_t size) noexcept;
void unmap_pages(void* pages, std::size_t size) noexcept;
/// Parts of a mapping can be unmapped in multiples of this, unless it is 0.
std::size_t unmapping_unit() noexcept;
/// Only a wish. The range is whole huge pages.
void ask_for_huge_pages(void* pages, std::size_t size) noexcept;

int usable_processors() noexcept;
/// Linux lets a process use the AMX registers only after it has asked. False if it may not.
bool request_amx() noexcept;
/// Arm's processors tell their extensions only to the system.
bool has_arm_dot_product() noexcept;
bool has_arm_i8mm() noexcept;

int process_id() noexcept;
/// How many forks lie between the process that first called this and the present one.
int fork_depth() noexcept;

void keep_until_thread_ends(std::shared_ptr<void> object);

// What follows throws std::system_error, unless it is noexcept.

using Path = std::filesystem::path;

/// What a write to a file changes, and a new name, link or owner does not.
struct Stamp {
  std::uint64_t size = 0;
  /// Of the last write, in the system's own unit.
  std::uint64_t time = 0;

  bool operator==(const Stamp&) const = default;
};

/// Owns an open file, or none.
class File {
 public:
  File() = default;
  File(File&& other) noexcept : handle_(std::exchange(other.handle_, none)) {}
  File& operator=(File&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~File();

  /// For reading. It does not wait for the writer of a pipe.
  static File open(const Path& path);
  /// For writing, with at most these permissions. The name must be free.
  static File create(const Path& path, std::filesystem::perms permissions);
  /// A file without a name leaves nothing behind, even if the process is killed. Where the folder
  /// cannot have one, this gives none.
  static File create_unnamed(const Path& folder) noexcept;

  explicit operator bool() const noexcept { return handle_ != none; }

  /// Only a regular file has one.
  [[nodiscard]] std::optional<Stamp> stamp() const;
  /// Any thread may call these two. They return the bytes moved, which is 0 at the end.
  [[nodiscard]] std::size_t read_some(std::uint64_t offset, std::span<std::uint8_t> bytes) const;
  [[nodiscard]] std::size_t write_some(std::uint64_t offset,
                                       std::span<const std::uint8_t> bytes) const;
  void resize_and_sync(std::uint64_t size) const;
  /// Of an unnamed file. The name must be free.
  void give_name(const Path& path) const;
  /// Takes the owner and permissions of a file that it is to replace, as far as it may.
  void inherit_access(const Path& old) const noexcept;

 private:
  static constexpr std::intptr_t none = -1;

  explicit File(std::intptr_t handle) noexcept : handle_(handle) {}

  std::intptr_t handle_ = none;
};

void require_writable(const Path& path);
/// Renames a closed file. Readers of an old `target` keep what they have opened.
void replace(const Path& target, const Path& replacement);

}  // namespace packmul::system
