#include <windows.h>

#include <algorithm>
#include <system_error>
#include <tuple>
#include <vector>

#include "runtime/system.hpp"

namespace packmul::system {
namespace {

constexpr std::size_t most_at_once = 1 << 30;

void check(bool succeeded) {
  if (succeeded) return;
  const auto code = static_cast<int>(GetLastError());
  // The words of the other systems, where there are any.
  const std::error_condition common = std::system_category().default_error_condition(code);
  throw std::system_error(common.value(), common.category());
}

HANDLE as_handle(std::intptr_t handle) { return reinterpret_cast<HANDLE>(handle); }

/// Others may replace or delete the file meanwhile, as on POSIX.
std::intptr_t open_shared(const Path& path, DWORD access, DWORD disposition) {
  constexpr DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  HANDLE handle = CreateFileW(path.c_str(), access, sharing, nullptr, disposition,
                              FILE_ATTRIBUTE_NORMAL, nullptr);
  check(handle != INVALID_HANDLE_VALUE);
  return reinterpret_cast<std::intptr_t>(handle);
}

OVERLAPPED place_at(std::uint64_t offset) {
  OVERLAPPED place{};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return place;
}

}  // namespace

void* map_pages(std::size_t size) noexcept {
  return VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap_pages(void* pages, std::size_t /*size*/) noexcept { VirtualFree(pages, 0, MEM_RELEASE); }

std::size_t unmapping_unit() noexcept { return 0; }

// Large pages need a privilege that users lack.
void ask_for_huge_pages(void* /*pages*/, std::size_t /*size*/) noexcept {}

int usable_processors() noexcept {
  return std::max(1, static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS)));
}

bool request_amx() noexcept { return false; }
bool has_arm_dot_product() noexcept { return false; }
bool has_arm_i8mm() noexcept { return false; }

int process_id() noexcept { return static_cast<int>(GetCurrentProcessId()); }
int fork_depth() noexcept { return 0; }

void keep_until_thread_ends(std::shared_ptr<void> object) {
  using Kept = std::vector<std::shared_ptr<void>>;
  static const DWORD slot = FlsAlloc([](void* kept) { delete static_cast<Kept*>(kept); });
  if (FlsGetValue(slot) == nullptr) {
    auto kept = std::make_unique<Kept>();
    check(FlsSetValue(slot, kept.get()));
    std::ignore = kept.release();
  }
  static_cast<Kept*>(FlsGetValue(slot))->push_back(std::move(object));
}

File::~File() {
  if (*this) CloseHandle(as_handle(handle_));
}

File File::open(const Path& path) { return File(open_shared(path, GENERIC_READ, OPEN_EXISTING)); }

File File::create(const Path& path, std::filesystem::perms /*permissions*/) {
  return File(open_shared(path, GENERIC_WRITE, CREATE_NEW));
}

File File::create_unnamed(const Path& /*folder*/) noexcept { return {}; }

std::optional<Stamp> File::stamp() const {
  if (GetFileType(as_handle(handle_)) != FILE_TYPE_DISK) return std::nullopt;
  BY_HANDLE_FILE_INFORMATION it{};
  check(GetFileInformationByHandle(as_handle(handle_), &it));
  const auto joined = [](std::uint64_t high, std::uint64_t low) { return high << 32 | low; };
  return Stamp{joined(it.nFileSizeHigh, it.nFileSizeLow),
               joined(it.ftLastWriteTime.dwHighDateTime, it.ftLastWriteTime.dwLowDateTime)};
}

std::size_t File::read_some(std::uint64_t offset, std::span<std::uint8_t> bytes) const {
  OVERLAPPED place = place_at(offset);
  DWORD count = 0;
  check(ReadFile(as_handle(handle_), bytes.data(), std::min(bytes.size(), most_at_once), &count,
                 &place) ||
        GetLastError() == ERROR_HANDLE_EOF);
  return count;
}

std::size_t File::write_some(std::uint64_t offset, std::span<const std::uint8_t> bytes) const {
  OVERLAPPED place = place_at(offset);
  DWORD count = 0;
  check(WriteFile(as_handle(handle_), bytes.data(), std::min(bytes.size(), most_at_once), &count,
                  &place));
  return count;
}

void File::resize_and_sync(std::uint64_t size) const {
  LARGE_INTEGER end{};
  end.QuadPart = static_cast<LONGLONG>(size);
  check(SetFilePointerEx(as_handle(handle_), end, nullptr, FILE_BEGIN));
  check(SetEndOfFile(as_handle(handle_)));
  check(FlushFileBuffers(as_handle(handle_)));
}

void File::give_name(const Path& /*path*/) const {
  throw std::system_error(std::make_error_code(std::errc::not_supported));
}

// `replace` carries the permissions over.
void File::inherit_access(const Path& /*old*/) const noexcept {}

void require_writable(const Path& path) {
  CloseHandle(as_handle(open_shared(path, GENERIC_WRITE, OPEN_EXISTING)));
}

void replace(const Path& target, const Path& replacement) {
  // Only the first replaces a file that is open. With a backup, no failure of it loses the old one.
  const Path backup = Path(replacement).concat(".old");
  if (ReplaceFileW(target.c_str(), replacement.c_str(), backup.c_str(),
                   REPLACEFILE_IGNORE_MERGE_ERRORS, nullptr, nullptr)) {
    DeleteFileW(backup.c_str());
    return;
  }
  MoveFileW(backup.c_str(), target.c_str());
  check(MoveFileExW(replacement.c_str(), target.c_str(),
                    MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH));
}

}  // namespace packmul::system
