// Shards into and out of one buffer, with tiles made straight from their sizes and strides.
#include <algorithm>

#include "bindings/call.h"

namespace shardemb {
namespace {

using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// One dimension of a block that lies in both a shard and the buffer.
struct Axis {
  int64_t size, shard_stride, buffer_stride;
};
using Axes = std::vector<Axis>;

// The bytes from a tensor's first element to its last.
struct Span {
  const char *begin, *end;
  bool gapless;
  size_t shard;

  bool meets(const Span& other) const { return begin < other.end && other.begin < end; }
};

Span span_of(const char* data, Sizes sizes, Sizes strides, int element_size, size_t shard) {
  int64_t extent = 1, elements = 1;
  for (size_t d = 0; d < sizes.size(); ++d) {
    extent += (sizes[d] - 1) * strides[d];
    elements *= sizes[d];
  }
  return {data, data + extent * element_size, extent == elements, shard};
}

// False only if each dimension steps past all that the finer ones reach.
bool may_repeat_elements(Sizes sizes, Sizes strides) {
  for (size_t d = 0; d < sizes.size(); ++d) {
    int64_t reach = 0;
    for (size_t e = 0; e < sizes.size(); ++e) {
      if (e != d && strides[e] <= strides[d]) reach += (sizes[e] - 1) * strides[e];
    }
    if (sizes[d] > 1 && strides[d] <= reach) return true;
  }
  return false;
}

// Shards with gaps may interleave, as the columns of one matrix do.
void require_apart(std::vector<Span>& spans) {
  std::sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  const Span* last_gapless = nullptr;
  for (size_t i = 0; i < spans.size(); ++i) {
    const Span* other = i > 0 && spans[i - 1].begin == spans[i].begin ? &spans[i - 1] : nullptr;
    if (last_gapless && spans[i].begin < last_gapless->end) other = last_gapless;
    if (other) {
      refuse("shards ", smaller(other->shard, spans[i].shard), " and ",
             larger(other->shard, spans[i].shard), " of out overlap in memory");
    }
    if (spans[i].gapless) last_gapless = &spans[i];
  }
}

// Drops the axes of size 1, and joins those that follow each other on both sides.
void collapse(Axes& axes) {
  size_t kept = 0;
  for (const Axis axis : axes) {
    if (axis.size == 1) continue;
    if (kept > 0 && axes[kept - 1].shard_stride == axis.size * axis.shard_stride &&
        axes[kept - 1].buffer_stride == axis.size * axis.buffer_stride) {
      axes[kept - 1] = {axes[kept - 1].size * axis.size, axis.shard_stride, axis.buffer_stride};
    } else {
      axes[kept++] = axis;
    }
  }
  axes.resize(kept);
}

struct Tiler {
  bool packing;
  DType shard_type, buffer_type;
  std::vector<Tile> tiles;

  // Adds a block that is not empty. Without a shard, the buffer's side is filled with zeros.
  void add(char* shard, char* buffer, Axes& axes) {
    collapse(axes);
    const auto take_last = [&] {
      if (axes.empty()) return Axis{1, 0, 0};
      const Axis last = axes.back();
      axes.pop_back();
      return last;
    };
    const Axis columns = take_last();
    // The axes beyond a tile's two cost a tile for each index, so the longest becomes the rows.
    if (axes.size() > 1) {
      const auto shorter = [](const Axis& a, const Axis& b) { return a.size < b.size; };
      std::swap(*std::max_element(axes.begin(), axes.end(), shorter), axes.back());
    }
    const Axis rows = take_last();
    repeat(shard, buffer, axes, 0, rows, columns);
  }

 private:
  void repeat(char* shard, char* buffer, const Axes& outer, size_t depth, Axis rows, Axis columns) {
    if (depth < outer.size()) {
      const Axis axis = outer[depth];
      for (int64_t i = 0; i < axis.size; ++i) {
        repeat(shard + i * axis.shard_stride * size_of(shard_type),
               buffer + i * axis.buffer_stride * size_of(buffer_type), outer, depth + 1, rows,
               columns);
      }
      return;
    }
    Tile& tile = tiles.emplace_back();
    tile.rows = rows.size;
    tile.columns = columns.size;
    tile.terms = 1;
    const auto to = packing ? &Axis::buffer_stride : &Axis::shard_stride;
    const auto from = packing ? &Axis::shard_stride : &Axis::buffer_stride;
    tile.to = packing ? buffer : shard;
    tile.from = packing ? shard : buffer;
    tile.to_row_stride = rows.*to;
    tile.from_row_stride = rows.*from;
    tile.to_column_stride = columns.*to;
    tile.from_column_stride = columns.*from;
    tile.to_type = packing ? buffer_type : shard_type;
    tile.from_type = packing && shard ? shard_type : buffer_type;
  }
};

// Zeros for all of a slot but the corner of `sizes`: for each dimension, what lies past the shard.
void add_padding(Tiler& tiler, char* slot, Sizes room, Sizes strides, Sizes sizes, Axes& axes) {
  for (size_t d = 0; d < room.size(); ++d) {
    if (sizes[d] < room[d]) {
      axes.clear();
      for (size_t e = 0; e < room.size(); ++e) {
        axes.push_back({e < d ? sizes[e] : room[e] - (e == d ? sizes[e] : 0), 0, strides[e]});
      }
      tiler.add(nullptr, slot + sizes[d] * strides[d] * size_of(tiler.buffer_type), axes);
    }
    if (sizes[d] == 0) return;
  }
}

// A flat buffer is 1-D. A padded one has a slot for each shard along its first dimension.
void move_shards(const Tensors& shards, const Tensor& buffer, bool padded, bool packing) {
  Call call;
  char* const base = call.admit(buffer, packing ? "out" : "the buffer", packing);
  const Sizes shape = buffer.sizes(), steps = buffer.strides();
  require(padded ? !shape.empty() && shape[0] == static_cast<int64_t>(shards.size())
                 : shape.size() == 1,
          "the buffer must be 1-D, or if padded have a slot for each shard");
  require(!(packing && base && may_repeat_elements(shape, steps)), "elements of out share memory");
  const Sizes room = shape.slice(1), room_steps = steps.slice(1);

  // With no shards, the buffer stands in for the first.
  const Tensor& first = shards.empty() ? buffer : shards[0];
  require(first.defined(), "shard 0 must be a tensor");
  const int32_t dtype = torch_dtype(first);
  require(dtype == torch_dtype(buffer) || (can_cast(first) && can_cast(buffer)),
          "shards can be cast only between real dtypes");
  Tiler tiler{packing, dtype_of(first), dtype_of(buffer), {}};
  tiler.tiles.reserve(shards.size() * (1 + room.size()));
  const int shard_size = size_of(tiler.shard_type), buffer_size = size_of(tiler.buffer_type);
  const Span whole = base ? span_of(base, shape, steps, buffer_size, 0) : Span{};

  Axes axes;
  std::vector<Span> written;
  int64_t at = 0;  // along the buffer's first dimension
  for (size_t i = 0; i < shards.size(); ++i) {
    char* data;
    try {
      data = call.admit(shards[i], "", !packing);
    } catch (const std::invalid_argument& error) {
      refuse("shard ", i, error.what());
    }
    require(torch_dtype(shards[i]) == dtype, "shard ", i, " has another dtype than shard 0");
    const Sizes sizes = shards[i].sizes(), strides = shards[i].strides();
    const int64_t taken = padded ? 1 : shards[i].numel();
    require(taken <= shape[0] - at, "shard ", i, " ends past the buffer's ", shape[0], " elements");
    require(!padded || std::equal(sizes.begin(), sizes.end(), room.begin(), room.end(),
                                  std::less_equal<>()),
            "shard ", i, " doesn't fit its slot of the buffer");
    char* const place = base ? base + at * steps[0] * buffer_size : nullptr;
    at += taken;
    if (data) {
      const Span span = span_of(data, sizes, strides, shard_size, i);
      require(!span.meets(whole), "shard ", i,
              packing ? " overlaps out" : " of out overlaps the buffer");
      if (!packing) {
        require(!may_repeat_elements(sizes, strides), "elements of shard ", i,
                " of out share memory");
        written.push_back(span);
      }
      axes.resize(sizes.size());
      for (int64_t d = sizes.size() - 1, step = steps[0]; d >= 0; step *= sizes[d--]) {
        axes[d] = {sizes[d], strides[d], padded ? room_steps[d] : step};
      }
      tiler.add(data, place, axes);
    }
    if (packing && padded && base) add_padding(tiler, place, room, room_steps, sizes, axes);
  }
  require(at == shape[0], "the buffer has ", shape[0], " elements, but the shards have ", at);
  require_apart(written);
  if (!tiler.tiles.empty()) call.kernels().tile_copy(call, tiler.tiles);
}

void pack(const Tensors& shards, const Tensor& buffer, bool padded) {
  move_shards(shards, buffer, padded, true);
}

void unpack(const Tensor& buffer, const Tensors& shards, bool padded) {
  move_shards(shards, buffer, padded, false);
}

// Cuts a buffer into contiguous tensors that share its memory; the i-th takes the next `ndims[i]`
// of `sizes`. Autograd sees no views, which would be slow to make and could not be written to.
Tensors carve(const Tensor& buffer, const std::vector<int64_t>& ndims,
              const std::vector<int64_t>& sizes) {
  const int64_t total = Call().output(buffer, "the buffer").size;
  Tensors parts;
  parts.reserve(ndims.size());
  std::vector<int64_t> strides;
  int64_t at = 0;
  const int64_t* shape = sizes.data();
  for (const int64_t ndim : ndims) {
    require(ndim >= 0 && ndim <= sizes.data() + sizes.size() - shape, "ndims must count the sizes");
    strides.resize(ndim);
    int64_t step = 1;
    bool empty = false;
    for (int64_t d = ndim - 1; d >= 0; --d) {
      strides[d] = step;
      empty |= shape[d] == 0;
      require(shape[d] >= 0 && !__builtin_mul_overflow(step, larger<int64_t>(shape[d], 1), &step),
              "shard ", parts.size(), " can't have a size of ", shape[d]);
    }
    const int64_t elements = empty ? 0 : step;
    require(elements <= total - at, "shard ", parts.size(), " ends past the buffer's ", total,
            " elements");
    AtenTensorHandle part;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(buffer.get(), ndim, shape, strides.data(), at, &part));
    parts.emplace_back(part);
    at += elements;
    shape += ndim;
  }
  require(at == total, "the buffer has ", total, " elements, but the shards have ", at);
  return parts;
}

[[maybe_unused]] const bool defined =
    define_op("pack(Tensor[] shards, Tensor(a!) buffer, bool padded) -> ()", TORCH_BOX(&pack)) &&
    define_op("unpack(Tensor buffer, Tensor(a!)[] shards, bool padded) -> ()",
              TORCH_BOX(&unpack)) &&
    define_op("carve(Tensor(a -> *) buffer, int[] ndims, int[] sizes) -> Tensor(a)[]",
              TORCH_BOX(&carve));

}  // namespace
}  // namespace shardemb
