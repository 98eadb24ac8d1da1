#pragma once

#include <cstdint>
#include <functional>

#include "packmul/executor.hpp"

namespace packmul {

/// Calls `body(i, team)` for each i below `count`, in one parallel region; all calls together take
/// roughly `cycles`. Each thread takes whole items. One that finds none left joins the loops that
/// the others run on their `team`, so a few large or uneven items still occupy all threads.
void nested_for(const Executor& executor, std::int64_t count, std::int64_t cycles,
                const std::function<void(std::int64_t, const Executor&)>& body);

/// Does a little work for the waiting thread of that index, or returns false.
using IdleWork = std::function<bool(int)>;

/// Calls `body(team)` once, while the other threads stand by to join its loops.
void in_one_region(const Executor& executor, const std::function<void(const Executor&)>& body,
                   const IdleWork& idle);

}  // namespace packmul
