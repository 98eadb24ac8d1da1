#include "weight/profile.hpp"

#include <algorithm>
#include <utility>

#include "runtime/memory.hpp"

namespace packmul {

std::shared_ptr<const Profile> ProfileCache::find(const Key& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = profiles_.find(key);
  return found == profiles_.end() ? nullptr : found->second;
}

std::vector<std::span<const std::byte>> ProfileCache::memory() const {
  const std::scoped_lock lock(mutex_);
  std::vector parts{bytes_of(*this)};
  if (writes_) parts.push_back(bytes_of(const_cast<const std::uint64_t&>(*writes_)));
  if (profiles_.size() > 2) return parts;
  for (const auto& entry : profiles_) {
    const Profile& it = *entry.second;
    if (!it.dither) continue;
    const std::size_t first_offsets = std::min<std::size_t>(it.dither_offsets.size(), 128);
    parts.insert(parts.end(), {bytes_of(entry), bytes_of(it), as_bytes(std::span(it.span_norms)),
                               as_bytes(std::span(it.dither.get(), it.norms.size())),
                               as_bytes(std::span(it.dither_offsets).first(first_offsets))});
  }
  return parts;
}

void ProfileCache::add(const Key& key, std::shared_ptr<const Profile> profile,
                       std::size_t most_bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes_ > most_bytes) {
    profiles_.clear();
    bytes_ = 0;
  }
  const std::size_t words = (profile->dither ? 2 : 1) * profile->norms.size() +
                            profile->span_norms.size() + profile->dither_offsets.size();
  bytes_ += sizeof key + sizeof(Profile) + sizeof(std::uint32_t) * words;
  profiles_[key] = std::move(profile);
}

}  // namespace packmul
