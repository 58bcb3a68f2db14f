// cp.async, and TMA's loads and additions. The bytes move at once; the race checker keeps everyone
// off them until the copy is known to have ended.
#include "runtime/simulator/Cluster.h"
#include "runtime/simulator/TensorMap.h"
#include "runtime/simulator/instructions/Address.h"
#include "runtime/simulator/instructions/Decoder.h"

#include <algorithm>
#include <cstring>

namespace treadle::runtime::sim {
namespace {

constexpr uint32_t pieceBytes = 16;

Access copyAccess(const Warp &warp, AccessKind kind, uint32_t copy) {
  return {kind, {warp.now().agent, copy}, warp.instruction().line};
}

uint32_t openBatch(Warp &warp, CopyQueue &queue) {
  if (!queue.lastBatchIsOpen)
    queue.batches.push_back({warp.block().races().beginCopy(), queue.committedGroups});
  queue.lastBatchIsOpen = true;
  return queue.batches.back().copy;
}

Action copyPiece(Decoder &decoder) {
  const int hints = decoder.takeCacheHints() ? 1 : 0;
  decoder.requireOneOf({"shared", "shared::cta"});
  decoder.require("global");
  const bool sized = decoder.operandCount() == 4 + hints;
  decoder.expectScalars((sized ? 4 : 3) + hints);
  const auto bytes = static_cast<uint32_t>(decoder.immediate(2));
  if (bytes != 4 && bytes != 8 && bytes != pieceBytes)
    decoder.refuse("the size must be 4, 8 or 16");
  return [=](Warp &warp, const Instruction &in, Mask mask) {
    Block &block = warp.block();
    forEachLane(mask, [&](int lane) {
      uint32_t read = sized ? warp.row(in[3])[lane] : bytes;
      if (sized && in[3].isPredicate)
        read = (warp.predicate(in[3]) & laneBit(lane)) != 0 ? 0 : bytes;
      if (read > bytes)
        warp.fault(lane, "cp.async reads {} bytes for a copy of {}", read, bytes);
      const uint32_t to = sharedAddress(warp, in[0], lane, Space::Shared);
      std::byte *data = block.shared(warp, lane, to, bytes, bytes);
      block.checkRaces(warp, lane, to, bytes,
                       copyAccess(warp, AccessKind::CopyWrite, openBatch(warp, warp.copies[lane])),
                       warp.history);
      std::memset(data, 0, bytes);
      if (read != 0) {
        const uint64_t from = addressOf(warp, in[1], lane, Space::Global).value;
        std::memcpy(data, block.global(warp, lane, from, read, bytes, AccessKind::Read), read);
      }
    });
  };
}

using Queues = Lanes<CopyQueue> Warp::*;

void commitGroup(Warp &warp, Queues queues, Mask mask) {
  forEachLane(mask, [&](int lane) {
    ++(warp.*queues)[lane].committedGroups;
    (warp.*queues)[lane].lastBatchIsOpen = false;
  });
}

void waitForGroups(Warp &warp, Queues queues, Mask mask, uint32_t leftPending) {
  forEachLane(mask, [&](int lane) {
    CopyQueue &queue = (warp.*queues)[lane];
    std::erase_if(queue.batches, [&](const CopyQueue::Batch &batch) {
      if (batch.group + leftPending >= queue.committedGroups)
        return false;
      warp.block().races().endCopy(batch.copy, warp.now());
      return true;
    });
  });
}

Action arriveAfterCopies(Decoder &decoder) {
  decoder.require("arrive");
  decoder.require("b64");
  decoder.expectScalars(1);
  const bool counted = decoder.take("noinc");
  return [counted, space = decoder.takeSpace()](Warp &warp, const Instruction &in, Mask mask) {
    Block &block = warp.block();
    forEachLane(mask, [&](int lane) {
      Mbarrier &barrier = block.mbarrier(warp, lane, sharedAddress(warp, in[0], lane, space));
      if (!counted)
        barrier.addPendingArrival();
      Completion completion{{&warp, lane, in.line}, &barrier};
      CopyQueue &queue = warp.copies[lane];
      for (const CopyQueue::Batch &batch : queue.batches)
        completion.copies.push_back(batch.copy);
      queue.batches.clear();
      queue.lastBatchIsOpen = false;
      block.schedule(std::move(completion));
    });
  };
}

TensorMapFields readTensorMap(Warp &warp, int lane, const Operand &operand, int rank) {
  constexpr uint32_t half = sizeof(TensorMap) / 2;
  const Address address = addressOf(warp, operand, lane, Space::Generic);
  access(warp, lane, {address.space, address.value + half}, half, AccessKind::Read);
  const std::optional<TensorMapFields> map =
      decodeTensorMap(access(warp, lane, address, half, AccessKind::Read));
  if (!map)
    warp.fault(lane, "the operand does not point to a tensor map");
  if (map->rank != rank)
    warp.fault(lane, "a copy of rank {} uses a tensor map of rank {}", rank, map->rank);
  return *map;
}

using Coordinates = std::array<int64_t, TensorMapFields::maxRank>;

/// Fills `row` with the elements from `start` along the first axis, and zeros where there are none.
void readRow(Warp &warp, int lane, const TensorMapFields &map, const Coordinates &start,
             std::byte *row) {
  std::memset(row, 0, tensorRowBytes);
  uint64_t address = map.address;
  for (int axis = 1; axis < map.rank; ++axis) {
    if (static_cast<uint64_t>(start[axis]) >= map.extents[axis])
      return;
    address += start[axis] * map.strides[axis - 1];
  }
  const int64_t first = std::max<int64_t>(start[0], 0);
  const int64_t end = std::min(start[0] + map.box[0], static_cast<int64_t>(map.extents[0]));
  if (first >= end)
    return;
  const auto bytes = static_cast<uint32_t>((end - first) * map.elementBytes);
  address += first * map.elementBytes;
  std::memcpy(row + (first - start[0]) * map.elementBytes,
              warp.block().global(warp, lane, address, bytes, 1, AccessKind::Read), bytes);
}

void loadBox(Warp &warp, int lane, const Instruction &in, int rank, Block &block) {
  const uint32_t to = sharedAddress(warp, in[0], lane, Space::Shared);
  const TensorMapFields map = readTensorMap(warp, lane, in[1], rank);
  Mbarrier &barrier =
      block.mbarrier(warp, lane, sharedAddress(warp, in[2 + rank], lane, Space::Shared));
  if (!barrier.published && !warp.history.fenced.covers(barrier.initialised()))
    warp.fault(lane, "missing proxy fence: neither fence.proxy.async nor fence.mbarrier_init lies "
                     "between mbarrier.init and this TMA copy");
  // For elements outside the tensor, the GPU reads the map's base address and drops what it gets.
  block.global(warp, lane, map.address, 1, 1, AccessKind::Read);
  Coordinates origin{};
  uint64_t rows = 1;
  for (int axis = 0; axis < rank; ++axis) {
    origin[axis] = static_cast<int32_t>(warp.row(in[2 + axis])[lane]);
    rows *= axis > 0 ? map.box[axis] : 1;
  }
  if (origin[0] * map.elementBytes % pieceBytes != 0)
    warp.fault(lane,
               "misaligned TMA copy: the box starts at byte {} of a row, not a multiple of 16",
               origin[0] * map.elementBytes);
  const uint32_t width = map.box[0] * map.elementBytes;
  const auto span = static_cast<uint32_t>(std::min<uint64_t>(rows * tensorRowBytes, UINT32_MAX));
  std::byte *data = block.shared(warp, lane, to, span, tensorRowBytes);

  const uint32_t copy = block.races().beginCopy();
  const Access write = copyAccess(warp, AccessKind::TensorWrite, copy);
  Coordinates at = origin;
  for (uint32_t offset = 0; offset < span; offset += tensorRowBytes) {
    std::byte row[tensorRowBytes];
    readRow(warp, lane, map, at, row);
    for (uint32_t piece = 0; piece < width; piece += pieceBytes) {
      const uint32_t address = swizzle(to + offset + piece, tensorRowBytes);
      block.checkRaces(warp, lane, address, pieceBytes, write, warp.history);
      std::memcpy(data + (address - to), row + piece, pieceBytes);
    }
    for (int axis = 1; axis < rank && ++at[axis] == origin[axis] + map.box[axis]; ++axis)
      at[axis] = origin[axis];
  }
  block.charge(warp, rows);
  block.schedule({{&warp, lane, in.line}, &barrier, {copy}, static_cast<int32_t>(rows * width)});
}

Action bulkCopy(Decoder &decoder) {
  if (decoder.take("prefetch")) {
    while (decoder.takePrefixed("")) {
    }
    return [](Warp &, const Instruction &, Mask) {};
  }
  decoder.require("tensor");
  const int rank = 1 + decoder.requireOneOf({"1d", "2d", "3d", "4d", "5d"});
  decoder.require("mbarrier::complete_tx::bytes");
  decoder.requireOneOf({"shared::cluster", "shared::cta"});
  decoder.require("global");
  decoder.ignore({"tile"});
  const bool multicast = decoder.take("multicast::cluster");
  decoder.expectOperands({1, 1 + rank, 1, multicast, decoder.takeCacheHints()});
  return [=](Warp &warp, const Instruction &in, Mask mask) {
    forEachLane(mask, [&](int lane) {
      if (!multicast)
        return loadBox(warp, lane, in, rank, warp.block());
      forEachLane(warp.row(in[3 + rank])[lane], [&](int block) {
        loadBox(warp, lane, in, rank, warp.block().cluster().block(warp, lane, block));
      });
    });
  };
}

Action bulkAdd(Decoder &decoder) {
  for (const char *modifier :
       {"async", "bulk", "global", "shared::cta", "bulk_group", "add", "f32"})
    decoder.require(modifier);
  decoder.expectScalars(3);
  return [](Warp &warp, const Instruction &in, Mask mask) {
    Block &block = warp.block();
    forEachLane(mask, [&](int lane) {
      const uint32_t bytes = warp.row(in[2])[lane];
      if (bytes % pieceBytes != 0)
        warp.fault(lane, "a bulk copy of {} bytes: the size must be a multiple of 16", bytes);
      const uint32_t from = sharedAddress(warp, in[1], lane, Space::Shared);
      const std::byte *terms = block.shared(warp, lane, from, bytes, pieceBytes);
      block.checkRaces(
          warp, lane, from, bytes,
          copyAccess(warp, AccessKind::TensorRead, openBatch(warp, warp.bulkCopies[lane])),
          warp.history);
      const uint64_t to = addressOf(warp, in[0], lane, Space::Global).value;
      for (uint32_t piece = 0; piece < bytes; piece += pieceBytes) {
        std::byte *data =
            block.global(warp, lane, to + piece, pieceBytes, pieceBytes, AccessKind::Atomic);
        std::array<float, pieceBytes / sizeof(float)> sums, added;
        std::memcpy(sums.data(), data, pieceBytes);
        std::memcpy(added.data(), terms + piece, pieceBytes);
        std::ranges::transform(sums, added, sums.begin(), std::plus());
        std::memcpy(data, sums.data(), pieceBytes);
      }
    });
  };
}

} // namespace

Action decodeCopy(Decoder &decoder) {
  if (decoder.opcode() != "cp")
    return {};
  if (decoder.take("reduce"))
    return bulkAdd(decoder);
  decoder.require("async");
  const bool isBulk = decoder.take("bulk");
  const Queues queues = isBulk ? &Warp::bulkCopies : &Warp::copies;
  if (decoder.take("commit_group"))
    return
        [queues](Warp &warp, const Instruction &, Mask mask) { commitGroup(warp, queues, mask); };
  if (decoder.take("wait_group")) {
    decoder.ignore({"read"});
    return [queues, left = static_cast<uint32_t>(decoder.immediate(0))](
               Warp &warp, const Instruction &, Mask mask) {
      waitForGroups(warp, queues, mask, left);
    };
  }
  if (isBulk)
    return bulkCopy(decoder);
  if (decoder.take("mbarrier"))
    return arriveAfterCopies(decoder);
  if (!decoder.take("wait_all"))
    return copyPiece(decoder);
  return [queues](Warp &warp, const Instruction &, Mask mask) {
    commitGroup(warp, queues, mask);
    waitForGroups(warp, queues, mask, 0);
  };
}

} // namespace treadle::runtime::sim
