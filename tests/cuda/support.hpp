#pragma once

#include <cmath>

#include "cuda/hardware.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {

/// Two multiprocessors make even small weights give a warp several spans.
inline constexpr cuda::Card turing{75, 2};
inline constexpr cuda::Card ampere{80, 2};
inline constexpr cuda::Card hopper{90, 2, true};

/// A weight whose tiles lie in exactly their size, so that AddressSanitizer sees any overrun.
class OnDevice {
 public:
  explicit OnDevice(const Weight& weight)
      : tiles_(weight.tiles().begin(), weight.tiles().end()),
        view_{tiles_.data(),           tiles_.size(),   weight.format(),    weight.stored_rows(),
              weight.stored_columns(), weight.scale(),  weight.first_row(), weight.rows(),
              weight.first_column(),   weight.columns()} {}

  [[nodiscard]] const cuda::DeviceWeight& operator*() const { return view_; }

 private:
  Bytes tiles_;
  cuda::DeviceWeight view_;
};

/// Bit for bit, but any NaN is as good as another.
inline testing::AssertionResult are_same(const Array& found, const Array& expected) {
  if (!found.gaps_untouched()) return testing::AssertionFailure() << "wrote between the values";
  const std::vector<float> ours = found.values();
  const std::vector<float> theirs = expected.values();
  for (std::size_t i = 0; i < ours.size(); ++i) {
    if (std::isnan(ours[i]) && std::isnan(theirs[i])) continue;
    if (std::bit_cast<std::uint32_t>(ours[i]) != std::bit_cast<std::uint32_t>(theirs[i])) {
      return testing::AssertionFailure()
             << "value " << i << " is " << ours[i] << ", not " << theirs[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace packmul::test
