// The CPU kernels of one instruction set.
#pragma once

#include "common/kernels.h"

namespace shardemb::SHARDEMB_ISA {

void bucket(Context&, const std::vector<BucketJob>&, const Staging&);
void lookup(Context&, DType, const std::vector<LookupJob>&);
void weight_gradient(Context&, DType, const std::vector<WeightGradientJob>&);
void reduce(Context&, DType, const std::vector<ReduceShard>&, const std::vector<GradientJob>&,
            const ReduceOptions&);
void tile_copy(Context&, const std::vector<Tile>&);
void initialize(Context&, DType, const std::vector<InitializeJob>&);

}  // namespace shardemb::SHARDEMB_ISA
