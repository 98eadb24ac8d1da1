// Tells Python where tiles keep each number, so that its decoders repeat nothing about a format.

#include "layouts.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <tuple>
#include <vector>

#include "formats/byte_scales.hpp"
#include "formats/codebook_codec.hpp"
#include "formats/elements.hpp"
#include "formats/table.hpp"
#include "packmul/error.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/int8_geometry.hpp"
#include "tiles/row_codec.hpp"

namespace nb = nanobind;

namespace packmul::python {
namespace {

/// For each quad, the line, shift and mask of each of its pieces.
using Pieces = std::vector<std::vector<std::tuple<int, int, int>>>;

/// What `geometry.hpp` works out at compile time. A part that a format lacks is empty.
struct Records {
  Layout layout;
  RecordGeometry geometry;
  Pieces codes;
  Pieces subs;
  Pieces high_indices;
  Pieces flags;
  std::vector<int> codebook;
};

template <int Bits, int Quads>
Pieces pieces_of() {
  Pieces all;
  if constexpr (Bits > 0 && Quads > 0) {
    for (const auto& quad : packing<Bits, Quads>.pieces) {
      all.emplace_back();
      for (const Piece& piece : quad) {
        if (piece.mask != 0) all.back().emplace_back(piece.line, piece.shift, piece.mask);
      }
    }
  }
  return all;
}

template <Layout L>
Records describe() {
  constexpr RecordGeometry place = geometry<L>;
  Records records;
  records.layout = L;
  records.geometry = place;
  records.subs = pieces_of<place.sub_bits, place.sub_quads>();
  if constexpr (L.family == Family::Codebook) {
    constexpr int steps = L.block / step_columns;
    records.high_indices = pieces_of<L.codebook.index_bits - 8, steps * index_quads(L)>();
    if constexpr (L.codebook.flags == Flags::EachEight) records.flags = pieces_of<1, steps>();
    for (int index = 0; index < 1 << L.codebook.index_bits; ++index) {
      for (int value = 0; value < L.codebook.entry_values; ++value)
        records.codebook.push_back(codebook_code<L.codebook>(index, value));
    }
  } else {
    records.codes = pieces_of<L.code_bits, step_quads>();
  }
  return records;
}

Records records_of(Format format) {
  static constexpr auto describers =
      for_each_format([]<std::size_t Index>() { return &describe<format_specs[Index].layout>; });
  return describers.at(format.index())();
}

/// What each scale of one byte stands for.
std::vector<float> byte_scales(Format format) {
  const Layout& layout = format_specs.at(format.index()).layout;
  const auto divisor = static_cast<float>(layout.scale_divisor);
  std::vector<float> scales;
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    if (layout.scale == Scale::PowerOfTwo)
      scales.push_back(half_power_of_two(byte) * (2 / divisor));
    if (layout.scale == Scale::Float8) scales.push_back(float8_scale(byte) / divisor);
    if (format.groups().scale_type == ScaleType::E8M0)
      scales.push_back(scale_from_bits(ScaleType::E8M0, byte));
  }
  return scales;
}

std::vector<int> levels_by_code(const Layout& layout) {
  std::vector<int> levels(layout.top_code() + 1);
  for (int code = 0; code <= layout.top_code(); ++code) levels[code] = level_at(layout, code);
  return levels;
}

void bind_arithmetic(nb::module_& module) {
  nb::enum_<Family>(module, "Family")
      .value("codes", Family::Codes)
      .value("base_three", Family::BaseThree)
      .value("codebook", Family::Codebook)
      .value("float16", Family::Float16)
      .value("bfloat16", Family::BFloat16)
      .value("float32", Family::Float32);
  nb::enum_<Offset>(module, "Offset")
      .value("none", Offset::None)
      .value("added", Offset::Added)
      .value("subtracted", Offset::Subtracted);
  nb::enum_<Flags>(module, "Flags")
      .value("each_value", Flags::EachValue)
      .value("seven_of_eight", Flags::SevenOfEight)
      .value("each_eight", Flags::EachEight)
      .value("each_group", Flags::EachGroup);
  nb::class_<Layout>(module, "Layout")
      .def_ro("family", &Layout::family)
      .def_ro("block", &Layout::block)
      .def_ro("group", &Layout::group)
      .def_ro("code_zero", &Layout::code_zero)
      .def_ro("level_step", &Layout::level_step)
      .def_ro("scale_divisor", &Layout::scale_divisor)
      .def_ro("sub_bits", &Layout::sub_bits)
      .def_ro("sub_zero", &Layout::sub_zero)
      .def_ro("offset", &Layout::offset)
      .def_ro("has_table", &Layout::has_table)
      .def_prop_ro("levels", &levels_by_code)
      .def_prop_ro("entry_values", [](const Layout& it) { return it.codebook.entry_values; })
      .def_prop_ro("flags", [](const Layout& it) { return it.codebook.flags; })
      .def_prop_ro("holds_integers",
                   [](const Layout& it) { return it.element == Element::Integers; })
      .def_prop_ro("holds_small_floats", &holds_small_floats);
  module.def("byte_scales", &byte_scales);
  module.def("code_values", &code_values);
}

void bind_places(nb::module_& module) {
  nb::class_<RecordGeometry>(module, "RecordGeometry")
      .def_ro("record_columns", &RecordGeometry::record_columns)
      .def_ro("record_bytes", &RecordGeometry::record_bytes)
      .def_ro("subs_at", &RecordGeometry::subs_at)
      .def_ro("high_indices_at", &RecordGeometry::high_indices_at)
      .def_ro("flags_at", &RecordGeometry::flags_at)
      .def_ro("steps_at", &RecordGeometry::steps_at)
      .def_ro("step_bytes", &RecordGeometry::step_bytes);
  nb::class_<Records>(module, "Records")
      .def_ro("layout", &Records::layout)
      .def_ro("geometry", &Records::geometry)
      .def_ro("codes", &Records::codes)
      .def_ro("subs", &Records::subs)
      .def_ro("high_indices", &Records::high_indices)
      .def_ro("flags", &Records::flags)
      .def_ro("codebook", &Records::codebook);
  nb::class_<GroupedHead>(module, "GroupedHead")
      .def_ro("entry_bytes", &GroupedHead::entry_bytes)
      .def_ro("zero_points_at", &GroupedHead::zero_points_at);
  module.def("records", &records_of);
  module.def("grouped_head", [](Format format) {
    if (!format.is_grouped()) throw Error(format.name() + " is no grouped format.");
    return grouped_head(format, 0);
  });
  module.def("head_bytes", &head_bytes);
  module.def("tile_bytes", &tile_bytes);
  module.attr("tile_rows") = tile_rows;
  module.attr("line_bytes") = line_bytes;
  module.attr("step_columns") = step_columns;
  module.attr("row_scales_at") = offsetof(TileHead, scales);
  nb::list runs;
  for (const DigitRun& run : digit_runs)
    runs.append(nb::make_tuple(run.first_byte, run.bytes, run.first_code, run.digits));
  module.attr("digit_runs") = runs;
}

void bind_sparse_records(nb::module_& module) {
  module.attr("chunk_columns") = chunk_columns;
  module.attr("sparse_record_bytes") = sizeof(SparseRecord);
  module.attr("distance_at") = offsetof(SparseRecord, distance);
  module.attr("batches_at") = offsetof(SparseRecord, batches);
  module.attr("shape_at") = offsetof(SparseRecord, shape);
  nb::list shapes;
  for (const StripShape& it : strip_shapes)
    shapes.append(nb::make_tuple(it.height, it.quads, it.index_bytes, it.batch_bytes));
  module.attr("strip_shapes") = shapes;
}

}  // namespace

void bind_layouts(nb::module_& module) {
  nb::module_ layouts = module.def_submodule("layouts");
  bind_arithmetic(layouts);
  bind_places(layouts);
  bind_sparse_records(layouts);
}

}  // namespace packmul::python
