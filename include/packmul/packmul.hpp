#pragma once

#include "packmul/backend.hpp"
#include "packmul/error.hpp"
#include "packmul/executor.hpp"
#include "packmul/format.hpp"
#include "packmul/gguf.hpp"
#include "packmul/limits.hpp"
#include "packmul/linear.hpp"
#include "packmul/matrix.hpp"
#include "packmul/operand.hpp"
#include "packmul/sparsify.hpp"
#include "packmul/uint8_linear.hpp"
#include "packmul/weight.hpp"
