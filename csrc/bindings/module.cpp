// shardemb._C. Importing it also defines the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/backends.h"
#include "bindings/channel.h"
#include "bindings/describe.h"
#include "bindings/mapping.h"
#include "bindings/pool.h"

PYBIND11_MODULE(_C, module) {
  shardemb::define_descriptions(module);
  module.def("instruction_sets", &shardemb::instruction_sets);
  module.def("use_kernels", &shardemb::use_kernels);
  module.def("kernels_in_use", &shardemb::kernels_in_use);
  using shardemb::DeviceMemory;
  pybind11::class_<DeviceMemory>(module, "DeviceMemory", pybind11::module_local())
      .def_readonly("address", &DeviceMemory::address);
  module.def("map_device_memory", [](int device, size_t size, const DeviceMemory* smaller) {
    return shardemb::cuda_runtime().map(device, size, smaller);
  });
  module.def("capture_id", [](uintptr_t stream) {
    return shardemb::cuda_runtime().capture_id(reinterpret_cast<void*>(stream));
  });
  shardemb::define_pool(module);
  shardemb::define_mapping(module);
  shardemb::define_channel(module);
#ifdef SHARDEMB_CUDA_ARCHITECTURES
  module.attr("cuda_version") = SHARDEMB_CUDA_VERSION;
  module.attr("cuda_architectures") = SHARDEMB_CUDA_ARCHITECTURES;
#else
  module.attr("cuda_version") = pybind11::none();
  module.attr("cuda_architectures") = pybind11::none();
#endif
}
