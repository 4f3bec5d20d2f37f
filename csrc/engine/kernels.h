// The phases, compiled for one device.
#pragma once

#include "engine/new_keys.h"
#include "engine/owner.h"
#include "engine/requester.h"
#include "engine/requester_backward.h"
#include "engine/stage.h"
#include "engine/update.h"

namespace shardemb {

template <class Device>
constexpr Kernels kernels_for() {
  return {Device::upload,         stage<Device>,
          pack_ids<Device>,       check_peers<Device>,
          count_entries<Device>,  serve<Device>,
          fetch_ahead<Device>,    assemble<Device>,
          pack_gradients<Device>, find_used<Device>,
          serve_dots<Device>,     assemble_dots<Device>,
          list_gradients<Device>, list_replica_sums<Device>,
          copy_jobs<Device>,      Device::sorted_bytes,
          reduce<Device>,         pack_columns<Device>,
          sum_columns<Device>,    find_slots<Device>,
          list_new_keys<Device>,  touch_slots<Device>,
          place_keys<Device>,     find_in_map<Device>,
          insert_keys<Device>,    initialize_keys<Device>,
          Device::tile_copy,      Device::initialize,
          Device::sum_softmax,    Device::softmax_gradient,
          Device::select_best,    Device::count_better};
}

}  // namespace shardemb
