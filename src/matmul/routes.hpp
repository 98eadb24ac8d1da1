#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "runtime/message.hpp"

namespace packmul {

/// The rows of a grouped product, sorted by their expert.
class Routes {
 public:
  using Rows = std::span<const std::int64_t>;

  struct Group {
    std::int64_t expert;
    Rows rows;
  };

  Routes(Rows experts, std::int64_t count) : rows_(experts.size()) {
    // A counting sort. Each expert's entry moves from the start of its rows to their end.
    std::vector<std::int64_t> places(count + 2);
    for (const std::int64_t expert : experts) {
      if (expert < -1 || expert >= count)
        fail("grouped_linear: expert ", expert, " is out of range for ", count, " experts.");
      ++places[expert + 2];
    }
    std::partial_sum(places.begin(), places.end(), places.begin());
    for (std::int64_t row = 0; row < std::ssize(experts); ++row)
      rows_[places[experts[row] + 1]++] = row;
    for (std::int64_t expert = -1, begin = 0; expert < count; begin = places[++expert]) {
      if (const std::int64_t end = places[expert + 1]; end > begin)
        groups_.push_back({expert, Rows(rows_).subspan(begin, end - begin)});
    }
  }

  [[nodiscard]] const std::vector<Group>& groups() const { return groups_; }

 private:
  std::vector<std::int64_t> rows_;
  std::vector<Group> groups_;
};

}  // namespace packmul
