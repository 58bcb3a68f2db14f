// Tables of the score with an entry for each query and key, such as a dense bias. TMA copies each
// consumer warpgroup's part of a block to shared memory.
#pragma once

#include "templates/attention/parts/Scoring.h"
#include "templates/kit/Channel.h"

namespace treadle::templates {

/// The reads of `score` for which `pack` heads of 64 rows, and a run of keys, make a box.
std::vector<attn::ReadOp> readsOfMatrices(const AttentionProblem &problem, int pack);

class StagedMatrices {
public:
  struct Shape {
    int warpgroups, pack, keys;
    /// Slots for each warpgroup.
    int stages;
    /// Whether the consumers take a step after their last block.
    bool trails;
  };

  StagedMatrices(KernelBuilder &b, const AttentionProblem &problem,
                 llvm::ArrayRef<attn::ReadOp> reads, const Shape &shape);

  bool empty() const { return buffers_.empty(); }

  /// These three are done by one warp. In a call whose tables TMA cannot read, they do nothing.
  std::vector<Val> tensorMaps() const;
  void copy(llvm::ArrayRef<Val> maps, const QueryTile &tile, Val firstKey,
            const Cursor &cursor) const;
  void close(const Cursor &end) const;

  /// For a consumer warp, at whichever step its cursor has reached when it scores a block.
  std::optional<Scoring::OccasionalSupply> supplyFor(Val warp, const Cursor &cursor) const;
  /// By a warp that computes no scores in this step.
  void skip(Val warp, const Cursor &cursor) const;

private:
  struct NoMessage {
    static Variables variables() { return {}; }
  };
  Formula areAligned() const;

  KernelBuilder &b_;
  const AttentionProblem &problem_;
  Shape shape_;
  std::vector<std::pair<attn::ReadOp, Val>> buffers_;
  std::optional<Channel<NoMessage>> channel_;
};

} // namespace treadle::templates
