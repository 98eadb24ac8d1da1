// Sizes on both sides of every edge where the kernels change their path.

#include <cmath>
#include <set>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

LINEAR_SUITE(LinearShapes);

/// With a bias, since it is added at the edges too.
Problem problem_on(Random& random, const Weight& weight, std::int64_t rows, DType type) {
  return {gaussian_array(random, rows, weight.columns(), type),
          weight,
          {},
          gaussian_array(random, 1, weight.rows(), type)};
}

// Short enough for an emulator.
TEST_P(LinearShapes, EachPath) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 83, fitting(format, 250));
    for (const std::int64_t rows : path_rows)
      problems.push_back(problem_on(random, weight, rows, all_types[rows % all_types.size()]));
  });
}

TEST_P(LinearShapes, RowCounts) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 83, fitting(format, 250));
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 31, 32, 33, 49, 70}) {
      for (const DType type : all_types) problems.push_back(problem_on(random, weight, rows, type));
    }
  });
}

TEST_P(LinearShapes, HundredsOfRows) {
  expect_all_accurate([&](Problems& problems) {
    const Weight wide = arbitrary_weight(random, format, 70, fitting(format, 90));
    problems.push_back(problem_on(random, wide, 530, DType::BFloat16));
    const Weight deep = arbitrary_weight(random, format, 18, fitting(format, 600));
    problems.push_back(problem_on(random, deep, 530, DType::Float32));
  });
}

TEST_P(LinearShapes, OutputCounts) {
  const Problems& all = shared([&](Problems& problems) {
    for (const int outputs :
         {1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 127, 129, 273}) {
      const Weight weight = arbitrary_weight(random, format, outputs, fitting(format, 64));
      for (const int rows : {1, 5, 35}) {
        problems.push_back(problem_on(random, weight, rows, all_types.at(problems.size() / 2 % 3)));
      }
    }
  });
  for (const Problem& problem : all) expect_accurate(problem, problem.input_type(), Order::Padded);
}

TEST_P(LinearShapes, InputCounts) {
  expect_all_accurate([&](Problems& problems) {
    std::set<std::int64_t> lengths;
    for (const int wanted :
         {1, 2, 31, 32, 33, 96, 224, 255, 256, 257, 513, 768, 992, 1023, 1024, 1025}) {
      lengths.insert(fitting(format, wanted));
    }
    for (const std::int64_t inputs : lengths) {
      const Weight weight = arbitrary_weight(random, format, 19, inputs);
      for (const int rows : {1, 5, 35}) {
        problems.push_back(problem_on(random, weight, rows, all_types.at(problems.size() / 2 % 3)));
      }
    }
  });
}

TEST_P(LinearShapes, LongRows) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 20, fitting(format, 4099));
    for (const std::int64_t rows : path_rows) {
      problems.push_back(problem_on(random, weight, rows, DType::Float32));
    }
    problems.push_back(problem_on(random, weight, 35, DType::BFloat16));
  });
}

TEST_P(LinearShapes, NoRowsOrNoOutputs) {
  const Weight weight = arbitrary_weight(random, format, 20, 256);
  const Weight no_outputs = arbitrary_weight(random, format, 0, 256);
  for (const Problem& problem : {problem_on(random, weight, 0, DType::Float32),
                                 problem_on(random, no_outputs, 3, DType::Float32),
                                 problem_on(random, no_outputs, 70, DType::BFloat16),
                                 problem_on(random, weight.slice_rows(7, 7), 3, DType::Float32)}) {
    for (const Precision precision : precisions) {
      EXPECT_NO_THROW(std::ignore = problem.run(backend, precision, DType::Float32));
    }
  }
}

TEST_P(LinearShapes, NoInputsGiveTheBiasOrZero) {
  const Array bias = gaussian_array(random, 1, 20);
  const Weight whole = arbitrary_weight(random, format, 20, 256);
  for (const Weight& weight :
       {arbitrary_weight(random, format, 20, 0), whole.slice_columns(5, 5)}) {
    for (const std::int64_t rows : path_rows) {
      const Array biases = make_array(rows, 20, [&](auto, auto out) { return bias.get(0, out); });
      const Problem with_bias(Array(rows, 0), weight, {}, bias);
      const Problem without(Array(rows, 0), weight);
      for (const Precision precision : precisions) {
        EXPECT_EQ(with_bias.run(backend, precision, DType::Float32).values(), biases.values());
        EXPECT_EQ(without.run(backend, precision, DType::Float32).values(),
                  std::vector<float>(rows * 20));
      }
    }
  }
}

/// Rows are prepared in batches of bounded size, in the same way for every format.
ONE_FORMAT_SUITE(LinearBatches, "q8_0");

TEST_P(LinearBatches, MoreRowsThanOneBatchHolds) {
  expect_all_accurate([&](Problems& problems) {
    Array x = gaussian_array(random, 60000, 32);
    for (std::int64_t row = 0; row < x.rows(); row += 997) {
      x.set(row, random.below(x.columns()), row % 2 == 0 ? 100.0F : NAN);
    }
    problems.emplace_back(x, gaussian_weight(random, format, 3, x.columns()));
  });
}

}  // namespace
}  // namespace packmul::test
