#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <thread>
#include <tuple>
#include <vector>

#include "runtime/system.hpp"

namespace packmul::system {
namespace {

constexpr mode_t permission_bits = 0777;

std::atomic<int> forks{0};

/// Repeats a call that a signal interrupts, and throws if it fails.
auto checked(auto call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

std::array<char, 32> name_in_proc(std::intptr_t handle) noexcept {
  std::array<char, 32> name{};
  std::snprintf(name.data(), name.size(), "/proc/self/fd/%d", static_cast<int>(handle));
  return name;
}

}  // namespace

void* map_pages(std::size_t size) noexcept {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

void unmap_pages(void* pages, std::size_t size) noexcept { munmap(pages, size); }

std::size_t unmapping_unit() noexcept { return sysconf(_SC_PAGESIZE); }

void ask_for_huge_pages([[maybe_unused]] void* pages, [[maybe_unused]] std::size_t size) noexcept {
#ifdef MADV_HUGEPAGE
  madvise(pages, size, MADV_HUGEPAGE);
#endif
}

int usable_processors() noexcept {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

bool request_amx() noexcept {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

#if defined(__linux__) && defined(__aarch64__)
// By number, since older headers lack their names.
bool has_arm_dot_product() noexcept { return (getauxval(AT_HWCAP) >> 20 & 1) != 0; }
bool has_arm_i8mm() noexcept { return (getauxval(AT_HWCAP2) >> 13 & 1) != 0; }
#elif defined(__APPLE__)
static bool has_feature(const char* name) noexcept {
  int value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
bool has_arm_dot_product() noexcept { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_arm_i8mm() noexcept { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#else
bool has_arm_dot_product() noexcept { return false; }
bool has_arm_i8mm() noexcept { return false; }
#endif

int process_id() noexcept { return getpid(); }

int fork_depth() noexcept {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks.load(std::memory_order_relaxed);
}

void keep_until_thread_ends(std::shared_ptr<void> object) {
  thread_local std::vector<std::shared_ptr<void>> kept;
  kept.push_back(std::move(object));
}

File::~File() {
  if (*this) close(handle_);
}

File File::open(const Path& path) {
  return File(checked([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); }));
}

File File::create(const Path& path, std::filesystem::perms permissions) {
  const mode_t mode = static_cast<mode_t>(permissions) & permission_bits;
  return File(
      checked([&] { return ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode); }));
}

File File::create_unnamed([[maybe_unused]] const Path& folder) noexcept {
#ifdef O_TMPFILE
  File file(::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (file && access(name_in_proc(file.handle_).data(), F_OK) == 0) return file;
#endif
  return {};
}

std::optional<Stamp> File::stamp() const {
  struct stat status = {};
  checked([&] { return fstat(handle_, &status); });
  if (!S_ISREG(status.st_mode)) return std::nullopt;
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  return Stamp{static_cast<std::uint64_t>(status.st_size),
               static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec};
}

std::size_t File::read_some(std::uint64_t offset, std::span<std::uint8_t> bytes) const {
  return checked([&] { return pread(handle_, bytes.data(), bytes.size(), offset); });
}

std::size_t File::write_some(std::uint64_t offset, std::span<const std::uint8_t> bytes) const {
  return checked([&] { return pwrite(handle_, bytes.data(), bytes.size(), offset); });
}

void File::resize_and_sync(std::uint64_t size) const {
  checked([&] { return ftruncate(handle_, size); });
  checked([&] { return fsync(handle_); });
}

void File::give_name(const Path& path) const {
  checked([&] {
    return linkat(AT_FDCWD, name_in_proc(handle_).data(), AT_FDCWD, path.c_str(),
                  AT_SYMLINK_FOLLOW);
  });
}

void File::inherit_access(const Path& old) const noexcept {
  struct stat status = {};
  if (stat(old.c_str(), &status) != 0) return;
  // Only root may give a file away, and some file systems have neither owners nor modes.
  std::ignore = fchown(handle_, -1, status.st_gid);
  std::ignore = fchown(handle_, status.st_uid, -1);
  std::ignore = fchmod(handle_, status.st_mode & permission_bits);
}

void require_writable(const Path& path) {
  checked([&] { return faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS); });
}

void replace(const Path& target, const Path& replacement) {
  checked([&] { return rename(replacement.c_str(), target.c_str()); });
  // This only makes the rename outlast a power cut. Either file is whole, so it may fail.
  const int folder = ::open(target.parent_path().c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

}  // namespace packmul::system
