#include "program/plan.hpp"

#include <map>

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
  std::vector<std::size_t> last_use(nodes);
  for (std::size_t i = 0; i < plan.operators.size(); ++i) {
    for (const Node& node : plan.operators[i].outputs) last_use[node.index] = i;
    for (const Node& node : plan.operators[i].inputs) last_use[node.index] = i;
  }
  last_use[plan.output.index] = plan.operators.size();

  plan.buffers.resize(nodes);
  std::map<int, Node> live;
  std::map<std::int64_t, std::vector<Buffer>> unused;  // by width
  const auto take = [&](Node node) {
    std::vector<Buffer>& buffers = unused[node.width];
    if (buffers.empty()) {
      buffers.push_back({plan.row_floats, stride_for(node.width)});
      plan.row_floats += buffers.back().stride;
    }
    plan.buffers[node.index] = buffers.back();
    buffers.pop_back();
    live[node.index] = node;
  };
  for (const Node& node : plan.inputs) take(node);
  for (std::size_t i = 0; i < plan.operators.size(); ++i) {
    const auto release = [&](Node node) {
      if (last_use[node.index] == i && live.erase(node.index) > 0)
        unused[node.width].push_back(plan.buffers[node.index]);
    };
    const Operator& it = plan.operators[i];
    if (it.on_row) release(it.inputs[0]);
    for (const Node& node : it.outputs) take(node);
    for (const Node& node : it.inputs) release(node);
    for (const Node& node : it.outputs) release(node);
    if (!plan.caches.empty() && i == plan.caches.back().operator_index) {
      for (const auto& [index, node] : live) plan.carried.push_back(node);
    }
  }
}

}  // namespace packmul
