// The phases of a step, and what each takes. Python makes the collectives between them:
//
//   stage -> [headers] -> pack ids -> [ids] -> serve -> [rows] -> assemble
//   pack gradients -> [gradients] -> list gradients -> reduce
//
// Each phase is written once, as a template over a *device*, whose `run` takes a list of steps:
// the loops of common/loops.h, and the work of the kernels. The loops turn the batch's counts into
// jobs in the device's memory, so the host never sees those counts. cpu/device.h and cuda/device.h
// are the two devices.
//
// Every pointer here is to memory of the call's device.
#pragma once

#include "engine/route.h"
#include "engine/wire.h"

namespace shardemb {

// What the host knows of a staged batch. The workspace's layout follows from it and the route.
struct BatchShape {
  int32_t most_ids, bounds;
  bool has_weights;
  bool separate;  // each feature has an output of its own, since their bags differ in number
  int32_t most_singles;
};

// A segment that has ids, and the sizes of all before it.
struct SentSegment {
  Sizes before;
  int64_t number;  // in the route
};

// This rank's batch, as the requester's phases see it.
struct Requests {
  Route route;
  BatchShape shape;
  Staged staged;
  int64_t* load;
  Sizes* before;  // each place's messages, and after the last
  SentSegment* sent;
  int32_t* sent_of_cell;
  int32_t* room;  // the ids of each feature that its segments have room for, with static shapes

  // With a null workspace, only `bytes` means anything.
  Requests(const Route& route, BatchShape shape, void* workspace);
  int64_t bytes;
};

// What all ranks have asked of this one.
struct Incoming {
  const Header* headers;  // by rank; null if nothing travels
  Bytes ids;
  int32_t segments;
};

// An output of the lookup, or its gradient.
struct Output {
  void* data;
  int64_t rows;
};

struct StageArguments {
  const Source* sources;
  const FeatureInput* inputs;
  Integers lengths;  // for Form::Lengths: those of the first source, which get summed
  int64_t* summed_lengths;
  int32_t length_count;
  const int64_t* first_counts;  // with static shapes, each feature's ids in the first batch
  int64_t tag, flags;
  Report* report;
};

// What lookups read.
struct Tables {
  void* const* values;
  KeyedShards keyed;
  Offloaded offloaded;
  int32_t most_ids;  // that all jobs have together
};

struct ServeArguments {
  Tables tables;
  const Output* outputs;
  int64_t output_bytes;
  int64_t* ids_served;  // by shard
  int64_t* unknown;     // those of them that are keys and not stored; or null
  int64_t tag;
  Exchange rows;
  const int64_t* skip;  // if it is set, the ids are not counted as served
  int32_t* slots;       // for the keys' slots, as `find_keys` lays them out
};

// The gradients of a lookup, on the requester and on the owner.
struct Backward {
  const Output* outputs;
  const uint8_t* used;  // for each feature, or null if all reached the loss
  Exchange gradients;
};

enum class Listing : uint8_t {
  Owned,     // the gradients of this rank's shards, but for summed replicas
  Replicas,  // this rank's share of the gradients of summed replicas
  Ids,       // the jobs of Owned, before they have gradients
  LookedUp,  // every id that was looked up, padding too, with a row of zeros
};

struct ListArguments {
  Listing listing;
  void* zeros;  // for Listing::LookedUp: a float32 row as wide as any shard
  const int64_t* skip;
  GradientJob* jobs;  // one for each strip, and then one for each incoming segment
};

struct PeerCheck {
  const Header* headers;
  bool rows;  // otherwise ids
  Exchange messages;
  int64_t tag;
  int64_t* skip;
};

// Values by ordinal, of the shards that hold only a part of each of their rows.
struct ColumnSums {
  Shards shards;
  const int64_t* first_ordinals;  // in `values`, for each shard and one more
  int64_t room;
  Reals values;
  bool largest;  // in place of the sum
  Exchange exchange;
};

inline Requests::Requests(const Route& given, BatchShape batch, void* workspace)
    : route(given), shape(batch) {
  Carver carver(workspace);
  const int64_t ids = shape.most_ids, cut_ids = route.most_cut_strips ? ids : 0;
  staged.fault = carver.take<Fault>(1);
  load = carver.take<int64_t>(1);
  staged.features = carver.take<StagedFeature>(route.features.size);
  staged.bucket_starts = carver.take<int32_t>(route.buckets);
  staged.ids = {carver.take<char>(ids * route.id_size()), route.wide_ids};
  staged.weights = {carver.take<char>(shape.has_weights ? ids * route.weight_size() : 0),
                    route.wide_weights};
  staged.bounds = carver.take<int32_t>(shape.bounds);
  for (int32_t** array : {&staged.position_of_spot, &staged.part_of_spot, &staged.part_of_position,
                          &staged.part_starts, &staged.part_bags, &staged.part_buckets}) {
    *array = carver.take<int32_t>(cut_ids);
  }
  Distinct& distinct = staged.distinct;
  // On the CPU each set numbers its distinct ids apart from the others, and needs one for its end.
  const int64_t singles = shape.most_singles;
  const int64_t numbers = singles ? singles + route.dedup_sets.size : 0;
  distinct.singles = carver.take<int64_t>(1);
  distinct.deduped = carver.take<int64_t>(1);
  distinct.ids = {carver.take<char>(numbers * route.id_size()), route.wide_ids};
  distinct.buckets = carver.take<int32_t>(numbers);
  distinct.first_uses = carver.take<int32_t>(numbers);
  distinct.uses = carver.take<Use>(singles);
  // No position is in both a part and a deduplicated feature.
  distinct.of_position =
      cut_ids ? staged.part_of_position : carver.take<int32_t>(singles ? ids : 0);
  const int64_t all = route.travels ? route.segments.size : 0;
  before = carver.take<Sizes>(route.ranks + 1);
  sent = carver.take<SentSegment>(route.is_static ? all : smaller(all, ids * route.most_cells));
  sent_of_cell = carver.take<int32_t>(route.travels ? route.cells : 0);
  room = carver.take<int32_t>(route.is_static ? route.features.size : 0);
  bytes = carver.bytes();
}

}  // namespace shardemb
