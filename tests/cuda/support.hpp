#pragma once

#include "cuda/hardware.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {

/// Two multiprocessors make even small weights give a warp several spans.
inline constexpr cuda::Card turing{75, 2};
inline constexpr cuda::Card hopper{90, 2};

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

}  // namespace packmul::test
