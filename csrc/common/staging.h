// Staging checks a caller's ids and copies them to a workspace, in the one form that the rest of a
// lookup reads: feature after feature, and within a feature sorted by row block.
//
// A *bucket* is the ids of one feature that fall in one row block. A *part* is the ids of one bag
// within a bucket: the owner answers with one row per part, so a bag that has no id in a row block
// costs that block nothing. common/dedup.h has the other form in which ids can travel.
#pragma once

#include "common/dedup.h"
#include "common/keys.h"
#include "common/loops.h"

namespace shardemb {

// How a caller gives its bags.
enum class Form : uint8_t {
  Fixed,    // no offsets: all bags have the same length
  Starts,   // all bounds but the last
  Lengths,  // which are summed first, so that `offsets` holds all bounds but the first
  Both,     // all bounds
  Prefix,   // all bounds, and ids past the last are ignored
};

// Added to a source's Form if its tensors end with weights.
constexpr int64_t kWeighted = 8;

// The caller's tensors for one feature, or for several whose bags follow each other.
struct Source {
  Integers ids;
  Integers offsets;
  const void* weights;  // of weight_type, one per id, or null
  int32_t id_count, bags;
  int32_t first_id;  // among the ids of all sources
  Form form;
  DType weight_type;

  // As the caller gave it, for `bag` in [0, bags].
  SHARDEMB_INLINE int64_t given_bound(int32_t bag) const {
    if (form == Form::Fixed) return bag ? int64_t{bag} * (id_count / bags) : 0;
    if (form == Form::Starts) return bag < bags ? offsets[bag] : id_count;
    if (form == Form::Lengths) return bag > 0 ? offsets[bag - 1] : 0;
    return offsets[bag];
  }

  SHARDEMB_INLINE int32_t bound(int32_t bag) const {
    return static_cast<int32_t>(clamped<int64_t>(given_bound(bag), 0, id_count));
  }

  SHARDEMB_INLINE bool bound_is_valid(int32_t bag) const {
    const int64_t value = given_bound(bag);
    if (bag == 0 ? value != 0 : value < larger<int64_t>(given_bound(bag - 1), 0)) return false;
    return bag == bags && form != Form::Prefix ? value == id_count : value <= id_count;
  }

  SHARDEMB_INLINE double weight(int32_t position) const {
    double value;
    with_float_type(weight_type, [&](auto type) {
      value = convert<double>(static_cast<const decltype(type)*>(weights)[position]);
    });
    return value;
  }
};

// Which bags of which source are a feature's.
struct FeatureInput {
  int32_t source, first_bag, bags;
  int32_t first_bound;  // among the bags + 1 bounds of each feature
};

// What staging needs of a feature's table. It is the same for every batch.
struct FeatureRule {
  int64_t rows;
  int64_t padding;    // if it is `padded`
  int32_t first_cut;  // in `cuts`: the first rows of blocks 1 to blocks - 1
  // It has blocks + 1 numbers. The last is no bucket, but marks where the others end.
  int32_t first_bucket, blocks;
  int32_t dedup_set;  // or -1
  bool pooled, mean;
  bool keyed;  // any id is allowed, and `rows` and the cuts count positions
  bool padded;

  // The owner of one block can't know a bag's length, so it gets 1 / length as each id's weight.
  SHARDEMB_INLINE bool mean_as_weights() const { return mean && blocks > 1; }
  SHARDEMB_INLINE bool allows(int64_t id) const {
    return keyed || static_cast<uint64_t>(id) < static_cast<uint64_t>(rows);
  }
  SHARDEMB_INLINE bool pads(int64_t id) const { return padded && id == padding; }
  SHARDEMB_INLINE int64_t position(int64_t id) const { return keyed ? position_of(id) : id; }
};

struct StagedFeature {
  int32_t first_id, ids;
  int32_t first_bound, bags;
  int32_t origin;   // of its first id, among the ids of all sources
  int32_t carrier;  // the feature whose buckets hold its distinct ids; -1 if it isn't deduplicated
  bool bounded;     // otherwise each id is a bag, and no bounds are staged
  bool weighted;
  bool single;  // it is in a DedupSet, and no row of its output has more than one id
  bool shared;  // it is a carrier for other features too

  SHARDEMB_INLINE bool deduped() const { return carrier >= 0; }
};

// Where each feature's ids start, and the last one's end.
struct FeatureStarts {
  const StagedFeature* features;
  int32_t count;

  SHARDEMB_INLINE int64_t operator()(int32_t number) const {
    if (number < count) return features[number].first_id;
    return features[count - 1].first_id + features[count - 1].ids;
  }
};

// A batch's faults as numbers, of which the least is reported, whichever thread finds it first.
// Offsets come first, since bad ones put good ids in the wrong feature.
enum class FaultKind : uint64_t { Offset, Id, Size, None };
using Fault = unsigned long long;
constexpr Fault kNoFault = ~Fault{0};

SHARDEMB_INLINE Fault fault_at(FaultKind kind, int32_t feature, int32_t index) {
  return static_cast<Fault>(kind) << 62 | static_cast<Fault>(feature) << 31 | index;
}

SHARDEMB_INLINE void note_fault(Fault* least, Fault fault) {
#ifdef __CUDA_ARCH__
  atomicMin(least, fault);
#else
  Fault seen = __atomic_load_n(least, __ATOMIC_RELAXED);
  while (fault < seen && !__atomic_compare_exchange_n(least, &seen, fault, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
#endif
}

// The arrays of the workspace. It holds no pointer, so autograd's hooks may move it. After a fault,
// the arrays from `ids` on hold arbitrary values.
struct Staged {
  Fault* fault;
  StagedFeature* features;
  int32_t* bucket_starts;  // in `ids`, or for a deduplicated feature in `distinct.ids`
  Integers ids;
  Reals weights;
  int32_t* bounds;  // a feature's start at 0

  // Only for features with several row blocks. A *position* is an id's place in the caller's order
  // and a *spot* its place in `ids`; both count from the start of `ids`.
  int32_t* position_of_spot;
  int32_t* part_of_spot;      // rises by one from part to part within a feature
  int32_t* part_of_position;  // for a part's first id; -1 for its others
  int32_t* part_starts;       // spots
  int32_t* part_bags;         // the row of the output
  int32_t* part_buckets;

  // A deduplicated feature keeps its ids and weights in the caller's order.
  Distinct distinct;

  SHARDEMB_INLINE bool ok() const { return *fault == kNoFault; }
};

// A kernel's work: fill in `staged` from `bucket_starts` on. Each feature's record is there
// already, and so are the start and the end of its buckets.
struct Staging {
  const Source* sources;
  const FeatureInput* inputs;
  const FeatureRule* rules;
  const int64_t* cuts;
  DedupSets dedup;
  Staged staged;
  int32_t features, buckets;
  int32_t most_ids, most_singles, bounds;
  bool cut;  // some feature has several row blocks

  SHARDEMB_INLINE int64_t first_row(const FeatureRule& rule, int32_t block) const {
    return block ? cuts[rule.first_cut + block - 1] : 0;
  }

  SHARDEMB_INLINE int32_t block_of(const FeatureRule& rule, int64_t id) const {
    return find_range(rule.blocks, rule.position(id),
                      [&](int32_t at) { return cuts[rule.first_cut + at - 1]; });
  }

  // Notes that a feature's ids travel among the distinct ids of `carrier`.
  SHARDEMB_INLINE void mark_deduped(int32_t number, int32_t carrier, const Singles& all) const {
    StagedFeature& feature = staged.features[number];
    feature.carrier = carrier;
    feature.shared = feature.ids < all.ids;
    // The mean of one id needs no weight.
    feature.weighted = sources[inputs[number].source].weights;
    if (number == carrier) add_atomically(staged.distinct.deduped, all.ids);
  }
};

// A prefix sum over the members of all sets, once the bounds are checked.
struct CountSingles {
  Staging call;
  Singles* before;  // each member, and then all

  SHARDEMB_INLINE Singles operator()(int64_t member) const {
    const int32_t number = call.dedup.members[member];
    const StagedFeature& feature = call.staged.features[number];
    if (!call.staged.ok() || !feature.single || feature.ids == 0) return Singles{};
    const bool by_bag = call.rules[number].pooled && call.rules[number].blocks == 1;
    return Singles{feature.ids, by_bag ? feature.bags : feature.ids};
  }

  SHARDEMB_INLINE void operator()(int64_t member, Singles sum, Singles own) const {
    before[member] = sum;
    if (member + 1 == call.dedup.member_count) before[member + 1] = sum + own;
    StagedFeature& feature = call.staged.features[call.dedup.members[member]];
    if (own.ids > 0 && feature.ids == feature.bags) feature.bounded = false;
  }
};

// The weight of each id in the bag [begin, end) of a source, for `mean_as_weights`.
SHARDEMB_INLINE double mean_weight(const Source& source, const FeatureRule& rule, int32_t begin,
                                   int32_t end) {
  int32_t count = end - begin;
  for (int32_t i = begin; rule.padded && i < end; ++i) count -= source.ids[i] == rule.padding;
  return 1.0 / larger(count, 1);
}

}  // namespace shardemb
