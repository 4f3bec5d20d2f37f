// What ranks send each other in a lookup. Each exchange has one message per peer:
//
//   header     a Header, which is all that the host reads
//   ids        a Preamble; a Segment for each bucket that has ids; each one's ids, bounds, weights
//   rows       a Preamble; for each answered segment, a row per bag
//   gradients  a bit per feature, set if it reached the loss; for each segment, a row per bag, and
//              if it is `counted` a float per id
//   dots       for each segment, the gradient of each id's weight
//
// The requester lays all of these out, so an owner follows the Segments and sums nothing up.
#pragma once

#include "common/jobs.h"

namespace shardemb {

constexpr int64_t kSector = 32;  // rows start on a GPU's memory sector

// The sizes of a message, or of all the messages before it.
struct Sizes {
  int64_t segments, entries;
  int64_t ids, rows, gradients;  // in bytes

  friend SHARDEMB_INLINE Sizes operator+(const Sizes& a, const Sizes& b) {
    return {a.segments + b.segments, a.entries + b.entries, a.ids + b.ids, a.rows + b.rows,
            a.gradients + b.gradients};
  }
  friend SHARDEMB_INLINE Sizes operator-(const Sizes& a, const Sizes& b) {
    return {a.segments - b.segments, a.entries - b.entries, a.ids - b.ids, a.rows - b.rows,
            a.gradients - b.gradients};
  }
};

enum HeaderFlag : int64_t {
  kFailed = 1,
  kLearnsWeights = 2,  // the requester wants the gradient of its weights
  kUnevenBags = 4,     // its pooled features differ in their number of bags
  kDeduped = 8,        // some of its features are deduplicated
};

struct Header {
  int64_t tag;  // which call this is: the module, its features, and the prefetched batch
  int64_t flags;
  int64_t load;     // the bytes of the requester's whole gradient, by which all ranks time a merge
  int64_t all_ids;  // of the requester, for whichever rank
  Sizes sizes;
};

// For calls that exchange no headers, or did so long ago, the checks travel with the data.
struct alignas(8) Preamble {
  int64_t tag, failed;
  int64_t unused[2];
};

struct Segment {
  // Distinct keys. In the place of bounds, they come with the running count of their uses, from
  // which the owner tells how many were unknown.
  static constexpr uint8_t kKeys = 2;

  int64_t ids_at, rows_at, gradients_at;  // bytes into the messages
  int32_t dots_at;
  int32_t served;
  int32_t ids, bags;
  int32_t room;               // the ids that it has room for
  int32_t uses;               // of its ids in the batch, for the statistics
  uint8_t bounded, weighted;  // not bool, which a damaged message could give other values
  uint8_t distinct;           // its ids are deduplicated, so their gradients are sums. Or kKeys
  // The number of each id's uses that reached the loss follows the gradients. A keyed table counts
  // them, and the feature's bit can't say whether there are any where features share the segment.
  // And sums could overflow float16, so in that type means travel, which the owner multiplies by
  // these numbers.
  uint8_t counted;

  SHARDEMB_INLINE bool has_uses() const { return distinct == kKeys && !bounded; }
  SHARDEMB_INLINE int64_t bounds_at(int id_size) const {
    return round_up(int64_t{ids} * id_size, 8);
  }
  SHARDEMB_INLINE int64_t weights_at(int id_size) const {
    return bounds_at(id_size) + (bounded || has_uses() ? round_up(4 * (int64_t{bags} + 1), 8) : 0);
  }
  SHARDEMB_INLINE int64_t id_bytes(int id_size, int weight_size) const {
    return weights_at(id_size) + (weighted ? round_up(int64_t{ids} * weight_size, 8) : 0);
  }
};

SHARDEMB_INLINE int64_t rows_bytes(int64_t rows, int64_t width, DType type) {
  return round_up(rows * width * size_of(type), kSector);
}

SHARDEMB_INLINE int64_t used_bits_bytes(int32_t features) {
  return round_up(ceil_div(features, 8), kSector);
}

// Bytes that are either all there, or not at all: a message's own offsets are never trusted.
struct Bytes {
  char* data;
  int64_t size;

  SHARDEMB_INLINE explicit operator bool() const { return data != nullptr; }
  SHARDEMB_INLINE Bytes part(int64_t at, int64_t count) const {
    const bool inside = data && at >= 0 && count >= 0 && at <= size && count <= size - at;
    return inside ? Bytes{data + at, count} : Bytes{};
  }
  // Null unless the bytes are there, and aligned.
  template <class T>
  SHARDEMB_INLINE T* array(int64_t at, int64_t count) const {
    if (at % alignof(T)) return nullptr;
    return reinterpret_cast<T*>(part(at, count * static_cast<int64_t>(sizeof(T))).data);
  }
};

// The buffers of one all-to-all. This rank's message to itself doesn't travel: it is written
// straight to the end of `received`, past what the collective fills.
struct Exchange {
  Bytes sent, received;
  // Where each rank's message starts in `received`, if it is read where its sender wrote it.
  const int64_t* starts = nullptr;

  // `at` is where the message would start if all lay end to end.
  SHARDEMB_INLINE Bytes incoming(int32_t peer, int64_t at, int64_t size, bool own) const {
    return received.part(starts ? starts[peer] : own ? received.size - size : at, size);
  }
  SHARDEMB_INLINE Bytes outgoing(int64_t at, int64_t size, bool own) const {
    return own ? received.part(received.size - size, size) : sent.part(at, size);
  }
};

// The start of what staging tells the host. Each feature's number of ids follows, and then the
// Header for each rank.
struct Report {
  int64_t skip;  // 1 if no update may use this batch
  int64_t fault;
  int64_t feature;
  int64_t value;   // the id, the bound or the number of ids that is wrong
  int64_t before;  // the bound before that bound, or -1 if it is the first
};

}  // namespace shardemb
