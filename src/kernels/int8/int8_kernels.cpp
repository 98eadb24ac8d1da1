// One back end's table for int8 and sparse_int8. It is compiled as kernels.cpp is, under its rules.

#include "kernels/int8/ends.hpp"
#include "kernels/int8/sparse_floats.hpp"
#if PACKMUL_HAS_INT8
#include "kernels/int8/dense_shorts.hpp"
#include "kernels/int8/sparse_groups.hpp"
#endif

namespace packmul::PACKMUL_ISA {

extern constinit const Int8Kernels int8_kernels = [] {
  Int8Kernels table;
  table.multiply_sparse_floats = multiply_sparse_floats;
#if PACKMUL_HAS_INT8
  table.multiply_sparse_chunks = multiply_sparse_chunks;
  table.join_spans = join_spans;
  table.multiply_sparse_groups = multiply_sparse_groups;
  table.interleave = interleave_chunk;
  if (!has_vnni) table.multiply_shorts = multiply_shorts;
#endif
  table.make_bytes = make_bytes;
  table.make_shorts = make_shorts;
  table.make_floats = make_floats;
  table.scale_tile = scale_tile;
  table.flush = flush;
  table.apply = apply_terms;
  table.requantize = requantize;
  return table;
}();

}  // namespace packmul::PACKMUL_ISA
