#pragma once

#include <pybind11/pybind11.h>

namespace shardemb {

void define_mapping(pybind11::module_& module);

}  // namespace shardemb
