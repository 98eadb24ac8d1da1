#include <gmock/gmock.h>

#include <cstdlib>
#include <iostream>
#include <packmul/packmul.hpp>
#include <string>

#include "support/errors.hpp"

namespace packmul::test {
namespace {

std::string usable_names() {
  std::string names;
  for (const Backend backend : backends())
    names.append(names.empty() ? "" : ", ").append(backend.name());
  return names;
}

TEST(Backends, PortableIsAlwaysThereAndLast) {
  EXPECT_EQ(backends().back().name(), "portable");
  EXPECT_EQ(Backend("Portable").name(), "portable");
}

TEST(Backends, AnUnknownNameListsTheUsableOnes) {
  EXPECT_EQ(ERROR_OF(Backend("mmx")),
            "unknown back end 'mmx'. This processor runs " + usable_names() + ".");
}

TEST(Backends, EachIsListedOrRefused) {
  std::string usable;
  for (const BackendStatus& status : backend_statuses()) {
    const std::string name(status.name);
    EXPECT_FALSE(status.needs.empty());
    if (status.is_usable) {
      usable.append(usable.empty() ? "" : ", ").append(Backend(name).name());
    } else {
      EXPECT_EQ(ERROR_OF(Backend(name)), "this processor lacks the instructions of the back end '" +
                                             name + "'. It runs " + usable_names() + ".");
    }
  }
  EXPECT_EQ(usable, usable_names());
}

[[noreturn]] void print_default_and_exit(const char* variable) {
#ifdef _WIN32
  _putenv_s("PACKMUL_BACKEND", variable);
#else
  setenv("PACKMUL_BACKEND", variable, 1);  // NOLINT(concurrency-mt-unsafe)
#endif
  try {
    const Backend backend;
    std::cerr << "chose " << backend.name() << '.';
  } catch (const Error& error) {
    std::cerr << error.what();
  }
  std::_Exit(0);
}

TEST(Backends, TheVariableChoosesTheDefault) {
  // This style starts a new process, in which the variable has not yet been read.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const testing::ExitedWithCode success(0);
  const auto fastest = testing::HasSubstr("chose " + std::string(backends().front().name()) + ".");
  EXPECT_EXIT(print_default_and_exit(""), success, fastest);
  EXPECT_EXIT(print_default_and_exit("torch"), success, fastest);
  EXPECT_EXIT(print_default_and_exit("portable"), success, "chose portable");
  EXPECT_EXIT(print_default_and_exit("mmx"), success, "PACKMUL_BACKEND: unknown back end 'mmx'");
}

}  // namespace
}  // namespace packmul::test
