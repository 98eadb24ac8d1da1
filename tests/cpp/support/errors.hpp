#pragma once

#include <packmul/error.hpp>
#include <string>

namespace packmul::test {

/// The message of the Error that `call` throws.
template <class Call>
std::string message_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

}  // namespace packmul::test

#define ERROR_OF(...) packmul::test::message_of([&] { static_cast<void>(__VA_ARGS__); })
