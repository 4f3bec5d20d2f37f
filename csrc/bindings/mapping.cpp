// A file as memory, for offloaded tables. Python's own mmap would keep a descriptor for each.
#include "bindings/mapping.h"

#include "bindings/backends.h"
#include "bindings/blobs.h"
#include "common/pages.h"

namespace shardemb {
namespace {

struct Mapping {
  Mapping(int file, size_t size)
      : size(size), data(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) {
    if (data == MAP_FAILED) {
      PyErr_SetFromErrno(PyExc_OSError);
      throw pybind11::error_already_set();
    }
    // Otherwise a fault reads the pages around its own too, and a write then dirties them all.
    madvise(data, size, MADV_RANDOM);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    if (device >= 0) runtime->unpin(device, data, size);
    munmap(data, size);
  }

  void pin(int gpu) {
    madvise(data, size, MADV_HUGEPAGE);
    runtime = &cuda_runtime();
    runtime->pin(gpu, data, size);
    device = gpu;
  }

  const size_t size;
  void* const data;
  const Runtime* runtime = nullptr;
  int device = -1;  // for which it is pinned
};

// The system reads only so much for one request, whatever its length.
void read_ahead(uintptr_t start, size_t size) {
  constexpr uintptr_t kStep = 128 << 10;
  for (uintptr_t at = start & -uintptr_t(getpagesize()); at < start + size; at += kStep) {
    madvise(reinterpret_cast<void*>(at), smaller(kStep, start + size - at), MADV_WILLNEED);
  }
}

// `rows` is a matrix in a mapped file, whose rows may be a part of the file's.
void ask_for_rows(const Tensor& rows, const Tensor& ids) {
  require(rows.is_cpu() && rows.dim() > 0, "rows must be on the CPU");
  const Buffer given = on_host(ids, "ids");
  const Integers numbers = given.integers(0, given.size);
  const auto count = static_cast<uint32_t>(smaller<int64_t>(rows.size(0), UINT32_MAX));
  const MappedRows file{static_cast<const char*>(rows.const_data_ptr()),
                        rows.stride(0) * static_cast<int64_t>(rows.element_size()), count};
  file.ask_for(given.size,
               [&](int64_t i) { return Shard{{}, 0, count, 0}.row_of(numbers[i], -1); });
}

[[maybe_unused]] const bool defined =
    define_op("ask_for_rows(Tensor rows, Tensor ids) -> ()", TORCH_BOX(&ask_for_rows));

}  // namespace

void define_mapping(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Mapping>(module, "Mapping", py::buffer_protocol(), py::module_local())
      .def(py::init<int, size_t>())
      .def_property_readonly(
          "address", [](const Mapping& own) { return reinterpret_cast<uintptr_t>(own.data); })
      .def_buffer(
          [](Mapping& own) { return py::buffer_info(static_cast<uint8_t*>(own.data), own.size); });
  module.def("pin", &Mapping::pin, py::call_guard<py::gil_scoped_release>());
  module.def("read_ahead", &read_ahead, py::call_guard<py::gil_scoped_release>());
}

}  // namespace shardemb
