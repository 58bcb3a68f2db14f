// The roles of Hopper's forward templates, and the channels between them.
//
//   scheduler warp --blocks--> K warp [--k.landed--> converters] --k.ready--> consumer warpgroups
//        |                 |-> V warp [--v.landed--> converters] --v.ready-->
//        |                 \-> table warp, if tables are staged ---entries-->
//        \---------------------------------------------------------queries-->
//
// Converters widen 8 bits to 16, or transpose V for an 8-bit product. Those that transpose are
// producer warps, and one warp then loads both K and V.
#pragma once

#include "templates/attention/parts/KeyBlocks.h"
#include "templates/attention/parts/Softmax.h"
#include "templates/attention/parts/StagedDistances.h"
#include "templates/attention/parts/StagedSteps.h"
#include "templates/attention/parts/StagedTables.h"
#include "templates/attention/parts/pipeline/StagedMatrices.h"
#include "templates/attention/parts/quantized/QuantizedCopies.h"
#include "templates/attention/parts/splits/KeySplits.h"
#include "templates/kit/Channel.h"
#include "templates/kit/Roles.h"

namespace treadle::templates {

inline constexpr int warpRows = 16;
inline constexpr int panelColumns = tile::panelWidthBytes / 2;

struct HopperSchedule : Tiling, TileOrder {
  int queryBuffers = 2;
  /// Warpgroups take turns at the tensor cores.
  bool pingPong = true;
  /// A tile's last product and its epilogue overlap the next tile's first step.
  bool overlapTiles = true;
  /// Weights are computed before their maximum, which is then seldom needed.
  bool speculative = false;
  /// A producer warp puts the entries of tables that are read by key in shared memory.
  bool stageTables = false;
  /// If not 0, it does so for the score's tables that are read by query and key. Each warpgroup has
  /// this many slots for a matrix.
  int stagePairs = 0;
  /// SMs that get no block, and so can run a transfer beside the kernel.
  int freeSms = 0;
  /// The fewest blocks of keys in a piece of a tile. With 0, keys are never split.
  int splitBlocks = 4;
  /// The channels of V in one 8-bit product with P. With 0 it has all, and runs beside the softmax.
  int slice = 0;

  /// Warpgroups that have rows of their own.
  int consumers() const { return rows / 64; }
};

/// bf16 has more range than f16. But beside a far higher sink, more weights would be flushed to 0.
inline int mostSlack(const AttentionProblem &problem) {
  const bool hasRange = problem.operandType.isBF16() || Operands(problem).weighsBytes();
  return hasRange && problem.op.getSink().empty() ? 24 : usualSlack;
}

/// Which block of keys a slot holds, if its readers need to know.
struct BlockLabel {
  KeyBlock block;
  bool isSent;

  Variables variables() { return isSent ? block.word : Variables(); }
};

/// A tile for the consumers. What is known without it is not sent, and takes no register.
struct TileMessage {
  QueryTile tile;
  const AttentionProblem *problem;
  /// Absent if keys are never split.
  Destination destination;

  Val exists() const { return tile.request.index >= 0; }
  Variables variables();
};

/// A block for the loaders.
struct BlockMessage {
  KeyBlock block;
  Val request, kvHead, kvStart, kvLen;
  /// Sent only with lists of keys, if unseen keys may have to be cleared, or if `stagesPairs`.
  TileMessage owner;
  bool stagesPairs = false;

  Variables place() { return {block.word, request, kvHead, kvStart, kvLen}; }
  Variables variables();
};

/// The way of K or of V to the tensor cores.
struct Stream {
  const HeadsTensor &tensor;
  bool isKeys;
  Channel<BlockLabel> ready;
  /// What converters turn into `ready`, if the tensor cores cannot take it as it is stored.
  std::optional<Channel<BlockLabel>> narrow;

  /// What the loader fills.
  const Channel<BlockLabel> &landed() const { return narrow ? *narrow : ready; }
};

/// What other launches leave for the kernel. Each may be null.
struct PipelineInputs {
  const KeySplits *splits = nullptr;
  /// A kernel that does not read them does nothing in the calls that make them.
  const QuantizedCopies *copies = nullptr;
};

/// Makes all that the roles share.
class Pipeline {
public:
  Pipeline(KernelBuilder &b, const AttentionProblem &problem, const HopperSchedule &schedule,
           const PipelineInputs &inputs);

  static int sharedBytes(const AttentionProblem &problem, const HopperSchedule &schedule);

  /// If so, `v` is `k`.
  bool holdsValuesInKeys() const { return problem.isWide() && problem.valuesInKeys(); }
  /// Whether TMA loads Q, or its quantized copy.
  bool copiesQuery() const { return operands.scoresBytes() || problem.copiesQuery(); }
  /// By each warp of the warpgroups that multiply by Q, for its own rows, if Q is not copied.
  void computeQuery(const QueryTile &tile, const Cursor &cursor, Val warp, Val barrier) const;
  /// By a consumer warp, for its rows, from `firstChannel` on. A warpgroup with the other channels
  /// meets it at `sharedBarrier`.
  void write(const TileMessage &message, Val warp, const Partial &part, int firstChannel = 0,
             std::optional<int> sharedBarrier = {}) const;
  /// By a consumer warp. It takes staged entries at whichever step `cursor` has reached.
  Scoring scoringOf(const QueryRows &rows, Val warp, const Cursor &cursor) const;
  bool stagesPairs() const { return !distances.empty() || !matrices.empty(); }
  bool hasTableWarp() const { return !tables.empty() || !steps.empty() || stagesPairs(); }
  /// Of the rows of `blockSteps` that go with a slot of K.
  Val stepsOf(const Cursor &cursor) const;
  /// The warps that convert a stream.
  int convertersPerStream() const;
  /// By a loader.
  BlockMessage receiveBlock(const Cursor &cursor) const;

  KernelBuilder &b;
  const AttentionProblem &problem;
  const HopperSchedule &schedule;
  const KeySplits *splits;
  const QuantizedCopies *copies;
  Operands operands;

private:
  /// These come before the channels, whose barriers would each spoil a tile's alignment.
  struct StreamTiles {
    Val ready, narrow;
  };
  StreamTiles allocate(bool isKeys);
  Stream connect(bool isKeys, const StreamTiles &tiles);
  int blockReaders() const;
  Val queryTiles_;
  StreamTiles keyTiles_, valueTiles_;

public:
  /// Of wide heads: P, and a number for each row, from one consumer to the other.
  Val weights, factors;
  /// Of quantized copies of K and V. Each consumer warp then releases a slot of K for itself.
  Val blockSteps;
  StagedTables tables;
  StagedSteps steps;
  StagedDistances distances;
  StagedMatrices matrices;
  /// If Q is computed, consumers fill a slot's tile themselves.
  Channel<TileMessage> queries;
  Stream k, v;
  Channel<BlockMessage> blocks;
  /// The V warp's own, for a block that it clears before it shows it. It is never full.
  Channel<BlockLabel> held;
  /// In step with `k.ready`, but each warp releases it, after its scores. Only with `tables`,
  /// `steps` or `distances`.
  std::optional<Channel<BlockLabel>> entries;
};

/// Whether the template has loaders of its own, which turn 8-bit rows into tiles of 16 bits.
inline bool widensAsItLoads(const AttentionProblem &problem) {
  return problem.isWide() && problem.hasNarrowCache();
}
inline constexpr int wideningLoaders = warpsPerGroup + 2;
/// Whether K and V are loaded in TMA boxes, whose swizzle has a period of 8 rows.
inline bool loadsByTma(const AttentionProblem &problem) {
  return Operands(problem).quantizesKeysAndValues ||
         (problem.pageSize % 8 == 0 && !problem.listsKeys() && !widensAsItLoads(problem));
}
/// The rows of one TMA box of K or V. A box must not cross a page.
int boxRows(const AttentionProblem &problem, const HopperSchedule &schedule);
/// How many of K and V are widened, by a warpgroup that is shared out among them.
int widenedStreams(const AttentionProblem &problem);

/// Takes tiles, loads their Q, and tells the other producers which blocks to load.
void emitScheduler(const Pipeline &pipeline, const TableRanges &tables);
/// One of `count` warps, which share the rows of each block. Only without TMA can there be two.
struct LoaderShare {
  Val index = 0;
  int count = 1;
};
void emitLoader(const Pipeline &pipeline, const Stream &stream, const LoaderShare &share = {});
/// Only with TMA.
void emitLoaderOfBoth(const Pipeline &pipeline);
/// `warp` counts among the stream's converters.
void emitConverter(const Pipeline &pipeline, const Stream &stream, Val warp);
void emitTableLoader(const Pipeline &pipeline);

bool checkPipeline(const AttentionProblem &problem, const HopperSchedule &s, Rules &rules);
Description describePipeline(const AttentionProblem &problem, const HopperSchedule &s);
/// The launches that look at the mask ahead, for all of a call's kernels.
TableRanges emitMaskLaunches(const AttentionProblem &problem, Plan &plan);
/// The kernel, and the launches that split its keys. The first role is the producers', and
/// `addConsumers` gives the others their bodies.
void emitPipeline(const AttentionProblem &problem, const HopperSchedule &s, Plan &plan,
                  const TableRanges &tables, std::vector<Role> roles,
                  llvm::function_ref<void(const Pipeline &, std::vector<Role> &)> addConsumers,
                  const QuantizedCopies *copies = nullptr);

} // namespace treadle::templates
