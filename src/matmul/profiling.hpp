#pragma once

#include <memory>

#include "matmul/call.hpp"
#include "weight/profile.hpp"

namespace packmul {

/// The profile of the call's view of the weight, which is measured when it is first asked for. It
/// leaves out the weight's scale, and covers the call's steps.
std::shared_ptr<const Profile> profile_of(const Call& call, const Weight& weight);

}  // namespace packmul
