#include "support/fixtures.hpp"

namespace packmul::test {

std::vector<Format> tested_formats() {
  std::vector<Format> all = formats();
  for (const char* name : {"int4_g48_f32", "int4_g96_bf16", "int8_row", "fp8_block"})
    all.emplace_back(name);
  return all;
}

std::vector<Format> formats_that(bool (*holds)(Format)) {
  std::vector<Format> all = tested_formats();
  std::erase_if(all, std::not_fn(holds));
  return all;
}

const LinearTest::Problems& LinearTest::shared(const std::function<void(Problems&)>& make) {
  // A format's back ends run one after another, so the last set is the only one worth keeping.
  static std::string made_for;
  static Problems problems;
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::string key = std::string(test.test_suite_name()) + test.name();
  key.resize(key.size() - backend.name().size());
  if (key != made_for) {
    made_for.clear();
    problems.clear();
    make(problems);
    made_for = key;
  }
  EXPECT_FALSE(problems.empty());
  return problems;
}

void LinearTest::expect_accurate(const Problem& problem, DType output, Order order) const {
  for (const Precision precision : precisions) {
    EXPECT_TRUE(problem.accepts(problem.run(backend, precision, output, order), precision));
  }
}

void LinearTest::expect_all_accurate(const std::function<void(Problems&)>& make) {
  for (const Problem& problem : shared(make)) expect_accurate(problem, problem.input_type());
}

std::string format_and_backend_name(const testing::TestParamInfo<LinearTest::ParamType>& info) {
  const auto& [format, backend] = info.param;
  return std::string(format.name()).append("_").append(backend.name());
}

}  // namespace packmul::test
