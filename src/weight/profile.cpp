#include "weight/profile.hpp"

#include <utility>

namespace packmul {

std::shared_ptr<const Profile> ProfileCache::find(const Key& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = profiles_.find(key);
  return found == profiles_.end() ? nullptr : found->second;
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
