#include "bindings/describe.h"

#include <pybind11/stl.h>

#include <cstddef>

#include "engine/phases.h"

namespace py = pybind11;

namespace shardemb {
namespace {

// The tables of one engine, as this rank sees them.
struct Grids {
  int32_t rank, ranks;
  std::vector<TableGrid> tables;
  std::vector<char> shards;

  const Shards& head() const { return *reinterpret_cast<const Shards*>(shards.data()); }

  // The bytes that go to each rank, and come from it, when values by touched row are summed over
  // columns.
  std::vector<int64_t> column_bytes(const std::vector<int64_t>& room) const {
    std::vector<int64_t> bytes(ranks);
    for (int32_t number = 0; number < head().links.size; ++number) {
      const ColumnLink& link = head().links.in(shards.data())[number];
      bytes.at(link.rank) += room.at(link.shard) * (head().wide ? 8 : 4);
    }
    return bytes;
  }
};

py::bytearray as_python(const std::vector<char>& blob) { return {blob.data(), blob.size()}; }

}  // namespace

void define_descriptions(py::module_& module) {
  // Other builds of this module may be loaded beside it, so its types are its own.
  const py::module_local local;
  py::enum_<DType>(module, "DType", local)
      .value("float32", DType::F32)
      .value("float64", DType::F64)
      .value("float16", DType::F16)
      .value("bfloat16", DType::BF16);
  py::enum_<Path>(module, "Path", local)
      .value("ROUTED", Path::Routed)
      .value("LOCAL", Path::Local)
      .value("SUMMED", Path::Summed)
      .value("MIRRORED", Path::Mirrored);
  py::class_<TableGrid>(module, "TableGrid", local)
      .def(py::init([](std::vector<int64_t> rows, std::vector<int64_t> columns,
                       std::vector<int32_t> owners, DType type, Path path, bool keyed,
                       int64_t slots, std::optional<int64_t> padding_key) {
             const PaddingKey padding{padding_key.value_or(0), padding_key.has_value()};
             return TableGrid{rows, columns, owners, type, path, keyed, slots, padding};
           }),
           py::arg("rows"), py::arg("columns"), py::arg("owners"), py::arg("dtype"),
           py::arg("path"), py::arg("keyed") = false, py::arg("slots") = 0,
           py::arg("padding_key") = py::none());
  py::class_<FeatureOptions>(module, "FeatureOptions", local)
      .def(py::init<int32_t, bool, bool, int64_t, int32_t, DType>(), py::arg("table"),
           py::arg("pooled"), py::arg("mean"), py::arg("padding"), py::arg("output"),
           py::arg("dtype"));
  py::class_<Grids>(module, "Grids", local)
      .def(py::init([](std::vector<TableGrid> tables, int32_t rank, int32_t ranks) {
        std::vector<char> shards = build_shards(tables, rank, ranks);
        return Grids{rank, ranks, std::move(tables), std::move(shards)};
      }))
      .def_property_readonly("summed_values",
                             [](const Grids& grids) { return grids.head().summed_values; })
      .def("shards", [](const Grids& grids) { return as_python(grids.shards); })
      .def("route",
           [](const Grids& grids, const std::vector<FeatureOptions>& features,
              std::optional<DType> wire_type, bool is_static) {
             return as_python(build_route(grids.tables, features, grids.rank, grids.ranks,
                                          wire_type, is_static));
           })
      .def("column_bytes", &Grids::column_bytes);

  // The host reads reports and headers as lists of int64 words, by these numbers.
  py::module_ wire = module.def_submodule("wire");
  const auto word = [&](const char* name, size_t bytes) { wire.attr(name) = bytes / 8; };
  word("REPORT_WORDS", sizeof(Report));
  word("FAULT", offsetof(Report, fault));
  word("HEADER_WORDS", sizeof(Header));
  word("TAG", offsetof(Header, tag));
  word("FLAGS", offsetof(Header, flags));
  word("LOAD", offsetof(Header, load));
  word("ALL_IDS", offsetof(Header, all_ids));
  word("SEGMENTS", offsetof(Header, sizes.segments));
  word("ENTRIES", offsetof(Header, sizes.entries));
  word("IDS", offsetof(Header, sizes.ids));
  word("ROWS", offsetof(Header, sizes.rows));
  word("GRADIENTS", offsetof(Header, sizes.gradients));
  const auto number = [&](const char* name, auto value) {
    wire.attr(name) = static_cast<int64_t>(value);
  };
  number("POSITIONS", 1 << kPositionBits);
  number("FATES", kFates);
  number("FAILED", kFailed);
  number("LEARNS_WEIGHTS", kLearnsWeights);
  number("UNEVEN_BAGS", kUnevenBags);
  number("DEDUPED", kDeduped);
  number("BAD_OFFSET", FaultKind::Offset);
  number("BAD_ID", FaultKind::Id);
  number("BAD_SIZE", FaultKind::Size);
  number("FIXED", Form::Fixed);
  number("STARTS", Form::Starts);
  number("LENGTHS", Form::Lengths);
  number("BOTH", Form::Both);
  number("PREFIX", Form::Prefix);
  number("WEIGHTED", kWeighted);
}

}  // namespace shardemb
