// The rows of the error contract, to the letter.

#include <algorithm>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

LINEAR_SUITE(LinearContract);

constexpr std::int64_t inputs = 512;
constexpr std::int64_t most_outputs = 384;

/// Enough outputs for a stable error, and no more.
Weight enough_for(std::int64_t rows, const Weight& weight) {
  return weight.slice_rows(0, std::clamp<std::int64_t>(1024 / rows, 32, weight.rows()));
}

void add_each_path(std::vector<Problem>& problems, Random& random, const Weight& weight,
                   Distribution activations, DType type, double bound) {
  const auto value = [&](auto, auto) { return (random.*activations)(); };
  for (const std::int64_t rows : path_rows) {
    problems.emplace_back(make_array(rows, weight.columns(), value, type), enough_for(rows, weight),
                          Tolerance{Scope::Call, bound});
  }
}

TEST_P(LinearContract, Gaussian) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, most_outputs, inputs);
    for (const DType type : all_types) {
      add_each_path(problems, random, weight, &Random::gaussian, type, gaussian_bound);
    }
  });
}

// Scales of one byte get coarse in small weights, and a panel has to cover their largest code.
TEST_P(LinearContract, GaussianWeightsOfUsualSizes) {
  expect_all_accurate([&](Problems& problems) {
    for (const float size : {0.01F, 0.02F, 0.03F}) {
      const auto value = [&](auto, auto) { return size * random.gaussian(); };
      problems.emplace_back(gaussian_array(random, 48, 256),
                            Weight::quantize(make_array(64, 256, value).input(), format),
                            Tolerance{Scope::Call, gaussian_bound});
    }
  });
}

// One large pair widens the scale where pairs are limited, and a short row cannot average that out.
TEST_P(LinearContract, OneShortGaussianRowWithALargePair) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 1024, 256);
    for (const float size : {2.6F, 2.9F, 3.2F}) {
      Array x = gaussian_array(random, 1, weight.columns());
      x.set(0, 40, size);
      x.set(0, 41, size);
      problems.emplace_back(x, weight, Tolerance{Scope::Call, gaussian_bound});
    }
  });
}

TEST_P(LinearContract, HeavyTailedActivations) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, most_outputs, inputs);
    for (const Distribution activations : {&Random::gated, &Random::relu, &Random::student}) {
      add_each_path(problems, random, weight, activations, DType::Float32, general_bound);
    }
  });
}

// A bias in any rounding grows with the row, where activations have a mean.
TEST_P(LinearContract, LongRowsAfterARelu) {
  expect_all_accurate([&](Problems& problems) {
    const auto value = [&](auto, auto) { return random.relu(); };
    problems.emplace_back(make_array(48, 4096, value), gaussian_weight(random, format, 32, 4096),
                          Tolerance{Scope::Call, general_bound});
  });
}

TEST_P(LinearContract, HeavyTailedWeights) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = heavy_tailed_weight(random, format, most_outputs, inputs);
    for (const DType type : {DType::Float32, DType::BFloat16}) {
      add_each_path(problems, random, weight, &Random::gaussian, type, general_bound);
    }
  });
}

/// Eight channels are `gain` times the rest, and their weights `weight_gain` times.
void add_outlier_channels(std::vector<Problem>& problems, Random& random, Format format,
                          std::int64_t columns, float gain, float weight_gain, DType type) {
  constexpr int channels = 8;
  const std::int64_t stretch = columns / channels;
  std::vector<bool> is_outlier(columns);
  for (int i = 0; i < channels; ++i) is_outlier[i * stretch + random.below(stretch)] = true;
  const auto gaussian = [&](float size, float outlier_gain) {
    return [&, size, outlier_gain](auto, auto column) {
      return size * random.gaussian() * (is_outlier[column] ? outlier_gain : 1.0F);
    };
  };
  const Array values = make_array(128, columns, gaussian(weight_size, weight_gain));
  const Weight weight = Weight::quantize(values.input(), format);
  for (const std::int64_t rows : path_rows) {
    problems.emplace_back(make_array(rows, columns, gaussian(1, gain), type),
                          enough_for(rows, weight), Tolerance{Scope::Call, general_bound});
  }
}

TEST_P(LinearContract, OutlierChannelsWithZeroWeights) {
  expect_all_accurate([&](Problems& problems) {
    add_outlier_channels(problems, random, format, 1024, 20, 0, DType::Float32);
    add_outlier_channels(problems, random, format, 512, 1000, 0, DType::Float32);
  });
}

TEST_P(LinearContract, OutlierChannelsWithSmallWeights) {
  expect_all_accurate([&](Problems& problems) {
    add_outlier_channels(problems, random, format, 512, 20, 1.0F / 20, DType::Float16);
    add_outlier_channels(problems, random, format, 256, 100, 1.0F / 100, DType::Float32);
    add_outlier_channels(problems, random, format, 1024, 1000, 1.0F / 1000, DType::BFloat16);
  });
}

}  // namespace
}  // namespace packmul::test
