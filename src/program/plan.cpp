#include "program/plan.hpp"

#include <map>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "tiles/geometry.hpp"

namespace packmul {
namespace {

/// Rows that lie a multiple of 1 KB apart would compete for a few sets of the cache.
std::int64_t stride_for(std::int64_t width) {
  const std::int64_t stride = round_up(width, tile_rows);
  return stride % 256 == 0 ? stride + tile_rows : stride;
}

}  // namespace

void plan_buffers(Plan& plan, int nodes) {
  // Operator i runs at time i + 1, after the inputs have come.
  const std::size_t count = plan.operators.size();
  std::vector<std::size_t> birth(nodes);
  std::vector<std::size_t> last_use(nodes);
  std::vector<int> whole_before(count + 3);  // how many operators on whole sequences
  for (std::size_t time = 1; time <= count; ++time) {
    const Operator& it = plan.operators[time - 1];
    for (const Node& node : it.outputs) birth[node.index] = last_use[node.index] = time;
    for (const Node& node : it.inputs) last_use[node.index] = time;
    whole_before[time + 1] = whole_before[time] + (it.takes_whole_sequences ? 1 : 0);
    if (it.attends) plan.operators_for_all_tokens = time;
  }
  last_use[plan.output.index] = count + 1;
  whole_before[count + 2] = whole_before[count + 1];

  plan.buffers.resize(nodes);
  std::map<int, Node> live;
  std::map<std::pair<std::int64_t, bool>, std::vector<Buffer>> unused;  // by width and `is_whole`
  const auto take = [&](Node node) {
    const bool is_whole = whole_before[last_use[node.index] + 1] > whole_before[birth[node.index]];
    std::vector<Buffer>& buffers = unused[{node.width, is_whole}];
    if (buffers.empty()) {
      std::int64_t& floats = is_whole ? plan.whole_row_floats : plan.window_row_floats;
      buffers.push_back({floats, stride_for(node.width), is_whole});
      floats += buffers.back().stride;
    }
    plan.buffers[node.index] = buffers.back();
    buffers.pop_back();
    live[node.index] = node;
  };
  for (const Node& node : plan.inputs) take(node);
  if (plan.operators_for_all_tokens == 0) plan.carried = plan.inputs;
  for (std::size_t time = 1; time <= count; ++time) {
    const auto release = [&](Node node) {
      const Buffer& buffer = plan.buffers[node.index];
      if (last_use[node.index] <= time && live.erase(node.index) > 0)
        unused[{node.width, buffer.is_whole}].push_back(buffer);
    };
    const Operator& it = plan.operators[time - 1];
    if (it.on_row) release(it.inputs[0]);
    for (const Node& node : it.outputs) take(node);
    for (const Node& node : it.inputs) release(node);
    for (const Node& node : it.outputs) release(node);
    if (time == plan.operators_for_all_tokens) {
      for (const auto& [index, node] : live) plan.carried.push_back(node);
    }
  }
}

}  // namespace packmul
