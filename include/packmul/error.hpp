#pragma once

#include <stdexcept>

namespace packmul {

/// Bad input. The message names the operation and the cause.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace packmul
