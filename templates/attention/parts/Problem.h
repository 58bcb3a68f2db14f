// The facts about an attention spec and its traits that schedules and templates work from.
#pragma once

#include "dialect/attn/Attn.h"
#include "templates/Template.h"
#include "templates/kit/KernelBuilder.h"

namespace treadle::templates {

enum class Side : uint8_t { Queries, Keys };

constexpr Side opposite(Side side) { return side == Side::Keys ? Side::Queries : Side::Keys; }

/// Q, K, V, the output or the LSE. Every kind of storage has the axes (outer, row, head, channel):
/// the outer one counts requests or pages, and a ragged tensor has only one of it.
struct HeadsTensor {
  TensorArgument argument;
  attn::Storage storage;
  mlir::Type element;
  int heads;
  int dim;
  /// Whether each element is a byte that holds two channels.
  bool hasNibbles = false;

  bool isRagged() const { return storage == attn::Storage::Ragged; }
  bool isPaged() const { return storage == attn::Storage::Paged; }
  bool isIndexed() const { return storage == attn::Storage::Indexed; }
  bool hasPages() const { return isPaged() || isIndexed(); }
  int elementBytes() const { return tile::bytesOf(element); }
  int channelsPerElement() const { return hasNibbles ? 2 : 1; }
  /// The elements of a row.
  int columns() const { return dim / channelsPerElement(); }
  /// The tensor cores take 16 elements at a time.
  int paddedDim() const { return roundUp(dim, 16 * channelsPerElement()); }

  Formula address() const { return argument.address(); }
  Formula outerCount() const { return isRagged() ? 1 : argument.shape(0); }
  Formula rowCount() const { return argument.shape(rowAxis()); }
  Formula outerStride() const { return isRagged() ? 0 : argument.stride(0); }
  Formula rowStride() const { return argument.stride(rowAxis()); }
  Formula headStride() const { return argument.stride(rowAxis() + 1); }
  Formula channelStride() const { return argument.stride(rowAxis() + 2); }

  Val rowAddress(KernelBuilder &b, Val outer, Val row, Val head) const;
  /// The same row's indices, for a Table.
  std::vector<Val> indices(Val outer, Val row, Val head) const;
  /// For TMA's copies of some rows of one head, at the coordinates (row, head, outer).
  TensorMapShape boxesOf(int rows) const;
  size_t rowAxis() const { return isRagged() ? 0 : 1; }
};

/// The arguments that hold K, or V.
struct CacheTensors {
  /// `k` or `v` itself, as memory holds it.
  HeadsTensor stored;
  /// Its `dim` counts the groups of channels. With one group it may have no such axis.
  std::optional<HeadsTensor> steps;
  /// K's last channels, which have no step.
  std::optional<HeadsTensor> rest;
  /// The channels of `stored` that share a step.
  int groupDim;

  /// Whether its elements are the channels, and all there is.
  bool isPlain() const { return !steps && !rest && !stored.hasNibbles; }
  int groups() const { return steps ? steps->dim : 1; }
  /// Of one token and head.
  int bytes() const;
  Val stepAddress(KernelBuilder &b, Val outer, Val row, Val head, Val group) const;
};

struct AttentionProblem {
  using Op = attn::AttentionOp;
  static constexpr int widestPrefillHead = 256;

  static bool isFor(mlir::Operation *kernel) {
    return mlir::isa<Op>(kernel) && !kernel->hasAttr("gradients");
  }
  explicit AttentionProblem(const Job &job);

  mutable Op op;
  const Target &target;
  bool hasLongQueries, hasOneTileOfQueries;
  /// K and V are as shared memory gets them: in `operandType` if they are computed as they are
  /// loaded, and else as they are stored. K's `dim` includes that of `k_rest`.
  HeadsTensor q, k, v, out, lse;
  /// If V is a slice of K, its tensors are K's with fewer channels.
  CacheTensors kCache, vCache;
  /// Whether each element is computed as it is loaded: for a clause, or for steps whose groups are
  /// too many or too odd to be multiplied one by one.
  bool computesK = false, computesV = false;
  /// Whether rows are contiguous, and start and end on 16-byte boundaries.
  bool aligned;
  /// 0 unless K and V have pages.
  int pageSize = 0;
  /// The 16-bit type that the tensor cores multiply.
  mlir::Type operandType;
  CommonSchedule common;
  /// As in Job.
  bool wantsPlainSchedule;

  /// The arguments that hold Q, each with its first channel.
  std::vector<std::pair<HeadsTensor, int>> queryParts() const;
  const HeadsTensor &tensorOf(Side side) const { return side == Side::Queries ? q : k; }
  int groupSize() const { return q.heads / k.heads; }
  bool valuesInKeys() const { return op.getValuesInKeys(); }
  /// Whether each token has a list of the keys that it visits. A tile then has one token.
  bool listsKeys() const { return op.listsKeys(); }
  int bytesPerKey() const { return kCache.bytes() + (valuesInKeys() ? 0 : vCache.bytes()); }
  bool hasPlainCache() const { return kCache.isPlain() && vCache.isPlain(); }
  bool hasNarrowCache() const { return k.elementBytes() == 1 || v.elementBytes() == 1; }
  Formula batch() const;
  /// The keys that a row of the page table can hold.
  Formula pagedCapacity() const { return k.rowCount() * TensorArgument("page_table").shape(1); }

  /// No request has more queries, unless the caller's hint is wrong. That may only cost time.
  Formula longestQuery() const;
  /// No request has more keys.
  Formula mostKeys() const;
  /// No fewer than the call has pairs of a query head's token and a key, up to 2^56.
  Formula mostPairs() const;

  bool isWide() const { return std::max(q.dim, v.dim) > widestPrefillHead; }
  /// Why the template for wide heads cannot serve this spec, or nothing if it can.
  std::string_view obstacleToWideTemplate() const;
  /// Whether one of the prefill templates has a launch, of which that for wide heads is one.
  bool hasPrefill() const;
  /// Whether a launch may evaluate the mask ahead, for all the others. See MaskSurvey.
  bool canSurveyMask() const {
    return !op.getKeep().empty() && !listsKeys() && (op->hasAttr("gradients") || hasPrefill());
  }
  /// Whether judging a tile reads the least and greatest entries of a table.
  bool boundsScanTables() const { return !op.getBounds().getOps<attn::ReadRangeOp>().empty(); }
  bool maskUses(attn::Coordinate which) const;
  bool surveysMask() const { return common.surveyMegabytes != 0 && canSurveyMask(); }
  /// Whether decode has a launch beside it, for the requests whose queries fit one of its tiles.
  bool leavesDecodes() const { return q.isRagged() && !(isWide() && groupSize() > 16); }
  /// Whether decode has a launch beside it for whole calls, and for which: those so small that
  /// reading their keys again for each 16 rows is quicker than the launches that split keys.
  bool leavesSmallCalls() const;
  Formula isLeftToDecode() const;
  int tokensInOneTile() const { return listsKeys() ? 1 : std::max(1, 16 / groupSize()); }
  /// Whether a row's bits must not depend on the other rows of its call. One template then does all
  /// requests, and splits their keys only at fixed points.
  static Formula isBatchInvariant() { return Formula::scalar("batch_invariant"); }
  /// Beside a prefill launch, decode takes the requests with at most this many queries.
  Formula mostDecodeTokens() const {
    return leavesDecodes() ? select(isBatchInvariant(), 0, tokensInOneTile()) : 0;
  }
  /// The slow paths that every template shares, a sentence each.
  std::vector<std::string> notes() const;
  /// Whether TMA can load K and V, and they then mean what they hold.
  bool copiesKeys() const { return aligned && !op.computesKeysOrValues() && hasPlainCache(); }
  /// Whether the prefill template for Hopper can take K and V: TMA loads them, and any step is for
  /// a whole row.
  bool suitsHopperPrefill() const {
    return target.isHopper && aligned && !op.computesKeysOrValues() && !kCache.rest &&
           kCache.groups() == 1 && vCache.groups() == 1;
  }
  /// Whether Q reaches the tensor cores as it is stored.
  bool copiesQuery() const { return aligned && q.element == operandType && op.getQuery().empty(); }

  GlobalRows rows(KernelBuilder &b, const HeadsTensor &tensor, Val outer, Val row, Val head,
                  Val valid) const;

private:
  /// Whether Hopper's prefill gets Q, K and V by TMA alone. Its speed beside decode's is known
  /// then.
  bool loadsAllByTma() const;
};

} // namespace treadle::templates
