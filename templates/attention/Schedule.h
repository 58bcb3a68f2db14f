// How an attention kernel is computed. Nothing here changes what it computes.
#pragma once

#include <optional>

namespace treadle {

/// What every template has.
struct Tiling {
  /// Rows of Q, each a token and a head, and keys in one step.
  int rows = 0;
  int keys = 0;
  /// Blocks of K and of V in shared memory.
  int stages = 2;
  /// Weights may reach 2^slack before a row's running maximum is raised and its sums are rescaled.
  int slack = 8;
};

/// The order in which prefill tiles are taken.
struct TileOrder {
  /// Query heads of one KV head that share a tile.
  int pack = 1;
  /// Heads whose K and V fit in this much of L2 are worked on together.
  int cacheMegabytes = 16;
};

struct HopperSchedule : Tiling, TileOrder {
  int queryBuffers = 2;
  bool queryInRegisters = false;
  /// Warpgroups take turns at the tensor cores.
  bool pingPong = true;
  /// A tile's last product and its epilogue overlap the next tile's first step.
  bool overlapTiles = true;
  /// Weights are computed before their maximum, which is then seldom needed.
  bool hopeful = false;
  /// A producer warp puts the entries of tables that are read by key in shared memory.
  bool stageTables = false;
  /// Blocks that take neighbouring tiles in step, and each load a part of K and V for all.
  int cluster = 1;

  int consumers() const { return rows / 64; }
  int clusterRows() const { return rows * cluster; }
};

/// How the warps of a block share a step, in the templates that use mma.sync.
struct WarpTiling : Tiling {
  int rowWarps = 4;
  int keyWarps = 1;
  /// Warps that each accumulate some of V's channels, and repeat the scores.
  int valueWarps = 1;
  int blocksPerSm = 1;

  int warps() const { return rowWarps * keyWarps * valueWarps; }
};

struct PortableSchedule : WarpTiling, TileOrder {};

struct DecodeSchedule : WarpTiling {
  /// Sets of such warps in a block. Each takes a span of its own, or half of the block's.
  int teams = 1;
  /// KV heads that neighbouring workers read side by side, so that DRAM sees whole tokens.
  int headsTogether = 1;
  /// The fewest steps that are worth a split of their own.
  int leastSpan = 4;
  /// A short call gives each worker whole tiles if that keeps this percentage of them busy.
  int leastBusy = 85;
  /// The most that a short call reads. Its K and V are the first to leave L2, and so spare what is
  /// there. A longer stream runs slower that way.
  int shortMegabytes = 224;
};

/// At most one of the prefill templates, the decode template, or both.
struct AttentionSchedule {
  std::optional<HopperSchedule> hopper;
  std::optional<PortableSchedule> portable;
  std::optional<DecodeSchedule> decode;
  /// With both, requests with at most this many query tokens go to decode.
  int decodeTokens = 0;
};

} // namespace treadle
