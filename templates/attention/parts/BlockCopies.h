// Brings blocks of K and V to shared memory without TMA. Each warp copies an equal share of a
// block.
#pragma once

#include "templates/attention/parts/KeyBlocks.h"
#include "templates/attention/parts/SharedSteps.h"

namespace treadle::templates {

class BlockCopies {
public:
  BlockCopies(KernelBuilder &b, const Team &team, const AttentionProblem &problem,
              const WarpTiling &schedule);

  /// The next block to load, and its pages.
  struct Upcoming {
    KeyBlock block;
    PageLookup pages;
    /// Of a list's block: the positions of the keys that this warp copies, and then of those whose
    /// steps it copies.
    std::vector<Val> positions;
    /// Of the latter keys, unless `pages` serves.
    std::optional<PageLookup> pagesOfSteps;

    Variables variables() {
      return {block.word, pages.variables(), positions,
              pagesOfSteps ? pagesOfSteps->variables() : Variables()};
    }
  };
  /// Starts the reads that `copy` waits for.
  Upcoming lookUp(const QueryTile &tile, KeyBlock block) const;
  /// Starts the copies to a slot, or makes them if cp.async cannot.
  void copy(const QueryTile &tile, const Upcoming &next, Val slot, Val readOnce) const;
  /// Of the rows of V that this warp has copied. See UnseenKeys.h.
  void clearUnseen(const QueryTile &tile, KeyBlock block, Val slot) const;

  /// This warp multiplies the keys of a block from `keyWarp * keys / keyWarps` on.
  const Val keyWarp;
  /// Each has a slot for each stage. `rest` is absent unless K's last channels are kept apart.
  Val k, v, rest;
  const SharedSteps steps;

private:
  /// The first key of a block that this warp copies, and where its keys go.
  Val firstCopiedKey(KeyBlock block) const;
  Val copiedRows(Val buffer, Val slot) const;
  int copiedKeys() const { return schedule_.keys / schedule_.warps(); }
  bool copiesFromOnePage() const;
  /// A row with a column for each lane.
  Val entriesOfSteps(KeyBlock block) const;
  Layout layoutOf(Val target) const;
  Val exists(const Request &request, Val key) const;

  void copyRows(const QueryTile &tile, const Upcoming &next, const HeadsTensor &tensor, Val target,
                Val readOnce) const;
  void computeRows(const QueryTile &tile, KeyBlock block, const CacheTensors &cache,
                   mlir::Region &clause, Val target) const;
  void copySteps(const QueryTile &tile, const Upcoming &next, Val slot) const;
  /// A few of this warp's rows at a time, with their positions and their pages.
  void forEachPass(const QueryTile &tile, KeyBlock block, Val target,
                   llvm::function_ref<void(Val key, Val outer, Val rows)> pass) const;

  KernelBuilder &b_;
  Team team_;
  const AttentionProblem &problem_;
  const WarpTiling &schedule_;
  /// Whether K and V each take half of one panel.
  bool sharesPanel_;
};

} // namespace treadle::templates
