#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <atomic>
#include <latch>
#include <thread>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

/// A host's executor that grants every thread asked for, even on one processor.
class FreshThreads final : public Executor {
 public:
  [[nodiscard]] int threads() const noexcept override { return 5; }

  void run(int count, Task task, void* context) const override {
    EXPECT_LE(count, threads());
    std::vector<std::thread> all;
    all.reserve(count);
    for (int i = 0; i < count; ++i) all.emplace_back(task, context);
    for (std::thread& thread : all) thread.join();
  }
};

/// A host's executor that offers many threads and grants one.
class BusyThreads final : public Executor {
 public:
  [[nodiscard]] int threads() const noexcept override { return 64; }
  void run(int /*count*/, Task task, void* context) const override { task(context); }
};

template <class Compute>
void expect_same_on_any_executor(Compute compute) {
  const auto expected = compute(Threads(1));
  for (const int count : {2, 3})
    EXPECT_TRUE(compute(Threads(count)) == expected) << count << " threads";
  EXPECT_TRUE(compute(FreshThreads()) == expected);
  EXPECT_TRUE(compute(BusyThreads()) == expected);
}

FORMAT_SUITE(ThreadedWeights);

TEST_P(ThreadedWeights, AreTheSameOnAnyExecutor) {
  const Array values = gaussian_array(random, 70, 256);
  expect_same_on_any_executor([&](const Executor& executor) {
    const Weight made = Weight::quantize(values.input(), format, executor);
    Bytes blocks(made.blocks_size());
    made.to_blocks(blocks, executor);
    const Weight weight = Weight::from_blocks(blocks, format, 70, 256, executor);
    Array decoded(70, 256);
    weight.dequantize(decoded.output(), executor);
    return std::tuple(blocks, Bytes(weight.tiles().begin(), weight.tiles().end()), decoded);
  });
}

/// Heavy tails give the outlier guard some work.
Problem threaded_problem(Random& random, const Weight& weight, std::int64_t rows, DType type) {
  const auto value = [&](auto, auto) { return random.student(); };
  return {make_array(rows, weight.columns(), value, type),
          weight,
          {},
          gaussian_array(random, 1, weight.rows())};
}

LINEAR_SUITE(ThreadedLinear);

TEST_P(ThreadedLinear, IsTheSameOnAnyExecutor) {
  const Problems& all = shared([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 530, 512);
    problems.push_back(threaded_problem(random, weight, 1, DType::Float32));
    problems.push_back(threaded_problem(random, weight.slice_rows(3, 200), 7, DType::Float16));
    problems.push_back(threaded_problem(random, weight.slice_rows(0, 135), 35, DType::BFloat16));
    problems.push_back(threaded_problem(random, weight.slice_rows(0, 17), 100, DType::Float32));
    // Two blocks for one thread, and three for more.
    problems.push_back(threaded_problem(random, weight.slice_rows(0, 260).slice_columns(0, 256),
                                        193, DType::BFloat16));
  });
  for (const Problem& problem : all) {
    for (const Precision precision : precisions) {
      expect_same_on_any_executor([&](const Executor& executor) {
        return problem.run(backend, precision, DType::Float32, Order::Contiguous, executor);
      });
    }
  }
}

ONE_FORMAT_SUITE(ThreadedVariants, "q4_0");

TEST_P(ThreadedVariants, AreTheSameOnAnyExecutor) {
  const Problems& all = shared([&](Problems& problems) {
    const auto add = [&](const Weight& weight, int rows, bool transposed, int rank) {
      const auto value = [&](auto, auto) { return random.student(); };
      problems.emplace_back(make_array(rows, transposed ? weight.rows() : weight.columns(), value),
                            weight, Tolerance{}, std::nullopt,
                            Variant{transposed, gaussian_adapters(random, weight, rank)});
    };
    // The threads set the width of the first two's tasks, and the height of the third's blocks.
    const Weight wide = arbitrary_weight(random, format, 140, 1280);
    add(wide, 2, true, 0);
    add(wide, 11, true, 0);
    add(wide.slice_columns(5, 70), 300, true, 0);
    for (const int rows : {1, 7, 19, 51}) add(wide, rows, false, 70);
    // Even blocks for many threads would leave the last with 3 rows.
    add(wide.slice_rows(0, 20).slice_columns(0, 256), 64 * 63 + 1, false, 8);
  });
  for (const Problem& problem : all) {
    for (const Precision precision : precisions) {
      expect_same_on_any_executor([&](const Executor& executor) {
        return problem.run(backend, precision, DType::Float32, Order::Contiguous, executor);
      });
    }
  }
}

class Pool : public testing::Test {
 protected:
  [[nodiscard]] Array compute(int threads) const {
    return problem.run(Backend(), Precision::Fast, DType::Float32, Order::Contiguous,
                       Threads(threads));
  }

  Random random;
  const Problem problem = threaded_problem(
      random, arbitrary_weight(random, Format("q4_k"), 256, 512), 9, DType::Float32);
  const Array expected = compute(1);
};

/// Returns only if `count` calls run at the same time.
int threads_that_meet(int count) {
  struct Meeting {
    std::latch everyone;
    std::atomic<int> arrived{0};
  } meeting{std::latch(count)};
  const auto attend = [](void* context) {
    auto& it = *static_cast<Meeting*>(context);
    ++it.arrived;
    it.everyone.arrive_and_wait();
  };
  Threads(count).run(count, attend, &meeting);
  return meeting.arrived;
}

TEST_F(Pool, RunsAsManyThreadsAsAskedAndNoMore) {
  for (const int count : {1, 4, 2}) EXPECT_EQ(threads_that_meet(count), count);
}

TEST_F(Pool, ServesSeveralCallersAtOnce) {
  std::atomic<int> wrong{0};
  std::array<std::thread, 4> callers;
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int call = 0; call < 10; ++call) wrong += compute(3) == expected ? 0 : 1;
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(wrong, 0);
}

#ifndef _WIN32
TEST_F(Pool, StartsAnewInAForkedChild) {
  ASSERT_EQ(threads_that_meet(3), 3);
  const pid_t child = fork();
  ASSERT_NE(child, -1);
  if (child == 0) {
    alarm(300);  // a deadlocked child must not outlive the tests
    _exit(threads_that_meet(3) == 3 && compute(3) == expected ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(compute(3) == expected);
}
#endif

}  // namespace
}  // namespace packmul::test
