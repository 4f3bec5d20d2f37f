#include "cpu/kernels.h"

namespace shardemb::SHARDEMB_ISA {

const Kernels& kernels() {
  static constexpr Kernels all{bucket, lookup, weight_gradient, reduce, tile_copy, initialize};
  return all;
}

}  // namespace shardemb::SHARDEMB_ISA
