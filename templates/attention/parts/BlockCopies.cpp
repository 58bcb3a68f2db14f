#include "templates/attention/parts/BlockCopies.h"

#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/RowClause.h"
#include "templates/attention/parts/UnseenKeys.h"

namespace treadle::templates {
namespace {

constexpr int halfPanel = tile::panelWidthBytes / 2;

/// What a channel of some rows means, as an f32. It is 0 outside them.
Val readChannel(KernelBuilder &b, const AttentionProblem &problem, const CacheTensors &cache,
                Val outer, Val row, Val head, Val valid, Val channel) {
  const auto read = [&](const HeadsTensor &tensor, Val own) {
    const GlobalRows source = problem.rows(b, tensor, outer, row, head, valid);
    const Val column = tensor.hasNibbles ? own / 2 : own;
    const Val element =
        b.read(source.addresses + column * source.step.value_or(tensor.elementBytes()),
               valid && inRange(own, tensor.dim), tensor.element,
               tensor.hasNibbles ? b.i32Type() : b.f32Type());
    return tensor.hasNibbles ? toF32(((element >> own % 2 * 4 & 15) ^ 8) - 8) : element;
  };
  const int dim = cache.stored.dim;
  Val element = read(cache.stored, channel);
  if (cache.steps)
    element = element * b.read(cache.stepAddress(b, outer, row, head, channel / cache.groupDim),
                               valid && inRange(channel, dim), b.f32Type(), b.f32Type());
  return cache.rest ? select(channel < dim, element, read(*cache.rest, channel - dim)) : element;
}

} // namespace

BlockCopies::BlockCopies(KernelBuilder &b, const Team &team, const AttentionProblem &problem,
                         const WarpTiling &schedule)
    : keyWarp(team.warp() / schedule.rowWarps % schedule.keyWarps),
      steps(b, team, problem, schedule), b_(b), team_(team), problem_(problem),
      schedule_(schedule) {
  const auto alloc = [&](const HeadsTensor &tensor, int channels) {
    return team.alloc(tensor.element, schedule.keys, channels / tensor.channelsPerElement(),
                      schedule.stages);
  };
  const bool keepsRestApart = problem.kCache.rest && !problem.computesK;
  const int keyChannels = (keepsRestApart ? problem.kCache.stored : problem.k).paddedDim();
  const int valueChannels = schedule.channelsPerWarp(problem) * schedule.valueWarps;
  sharesPanel_ = problem.k.hasNibbles && problem.v.hasNibbles && !problem.valuesInKeys() &&
                 !keepsRestApart && std::max(keyChannels, valueChannels) <= 2 * halfPanel &&
                 copiedKeys() % 8 == 0;
  if (sharesPanel_) {
    const Val both = alloc(problem.k, 4 * halfPanel);
    k = b.viewColumns(both, 0, halfPanel);
    v = b.viewColumns(both, halfPanel, halfPanel);
  } else if (problem.valuesInKeys()) {
    v = k = alloc(problem.k, std::max(keyChannels, valueChannels));
  } else {
    k = alloc(problem.k, keyChannels);
    v = alloc(problem.v, valueChannels);
  }
  if (keepsRestApart)
    rest = alloc(*problem.kCache.rest, problem.kCache.rest->paddedDim());
}

bool BlockCopies::copiesFromOnePage() const {
  return !problem_.listsKeys() && problem_.pageSize % copiedKeys() == 0;
}

Val BlockCopies::firstCopiedKey(KeyBlock block) const {
  return block.index() * schedule_.keys + team_.warp() * copiedKeys();
}

Val BlockCopies::copiedRows(Val buffer, Val slot) const {
  return b_.viewRows(b_.slot(buffer, slot), team_.warp() * copiedKeys(), copiedKeys());
}

Val BlockCopies::entriesOfSteps(KeyBlock block) const {
  const int keys = schedule_.keys / schedule_.keyWarps;
  return b_.columnIndices(block.index() * schedule_.keys + keyWarp * keys,
                          roundUp(keys, tile::warpSize), columnPerLane);
}

Layout BlockCopies::layoutOf(Val target) const {
  return sharesPanel_ ? Layout{tile::warpSize, 4, 16} : copyLayout(target);
}

Val BlockCopies::exists(const Request &request, Val key) const {
  return problem_.listsKeys() ? key >= 0 : key < request.kvLen;
}

BlockCopies::Upcoming BlockCopies::lookUp(const QueryTile &tile, KeyBlock block) const {
  Val key = firstCopiedKey(block);
  if (!copiesFromOnePage())
    key = positionsOf(b_, problem_, tile, b_.rowIndices(key, copiedKeys(), layoutOf(k)));
  Upcoming next{block, {b_, problem_, tile.request.index, key}};
  if (problem_.listsKeys())
    next.positions = {key};
  if (steps.empty() || (copiesFromOnePage() && schedule_.keyWarps == schedule_.warps()))
    return next;
  const Val ofSteps = positionsOf(b_, problem_, tile, entriesOfSteps(block));
  next.pagesOfSteps.emplace(b_, problem_, tile.request.index, ofSteps);
  if (problem_.listsKeys())
    next.positions.push_back(ofSteps);
  return next;
}

void BlockCopies::forEachPass(const QueryTile &tile, KeyBlock block, Val target,
                              llvm::function_ref<void(Val, Val, Val)> pass) const {
  const Layout layout = layoutOf(target);
  const Val first = firstCopiedKey(block);
  b_.forRange(0, b_.i32(copiedKeys()), layout.rowStep(), {}, [&](Val offset) {
    const Val key =
        positionsOf(b_, problem_, tile, b_.rowIndices(first + offset, layout.rowStep(), layout));
    pass(key, PageLookup(b_, problem_, tile.request.index, key).outer(),
         b_.viewRows(target, offset, layout.rowStep()));
  });
}

void BlockCopies::copyRows(const QueryTile &tile, const Upcoming &next, const HeadsTensor &tensor,
                           Val target, Val readOnce) const {
  const Layout layout = layoutOf(target);
  const auto rowsAt = [&](Val outer, Val row, Val key) {
    return problem_.rows(b_, tensor, outer, row, tile.kvHead(problem_), exists(tile.request, key));
  };
  if (!problem_.aligned) {
    const int columns = roundUp(target.shared().getColumns(), layout.columnStep());
    return forEachPass(tile, next.block, target, [&](Val key, Val outer, Val rows) {
      b_.store(b_.gather(rowsAt(outer, rowOfKey(problem_, tile.request.kvStart, key), key),
                         b_.regs(tensor.element, layout.rowStep(), columns, layout)),
               rows);
    });
  }
  const Val first = firstCopiedKey(next.block);
  const Val key =
      problem_.listsKeys() ? next.positions.front() : b_.rowIndices(first, copiedKeys(), layout);
  const Val row =
      copiesFromOnePage()
          ? b_.rowIndices(rowOfKey(problem_, tile.request.kvStart, first), copiedKeys(), layout)
          : rowOfKey(problem_, tile.request.kvStart, key);
  b_.copyRows(rowsAt(next.pages.outer(), row, key), target, readOnce);
}

void BlockCopies::computeRows(const QueryTile &tile, KeyBlock block, const CacheTensors &cache,
                              mlir::Region &clause, Val target) const {
  const Layout layout = copyLayout(target);
  const int columns = roundUp(target.shared().getColumns(), layout.columnStep());
  const int dim = cache.stored.dim + (cache.rest ? cache.rest->dim : 0);
  forEachPass(tile, block, target, [&](Val key, Val outer, Val rows) {
    const Val head = tile.kvHead(problem_), row = rowOfKey(problem_, tile.request.kvStart, key);
    const Val valid = exists(tile.request, key);
    Bindings bindings = bindingsOf(tile.request);
    bindings.coordinates.insert({{attn::Coordinate::KHead, head}, {attn::Coordinate::KPos, key}});
    bindings.storedElement = [&](Val channel) {
      return readChannel(b_, problem_, cache, outer, row, head, valid, channel);
    };
    b_.forRange(0, b_.i32(columns), layout.columnStep(), {}, [&](Val column) {
      const Val elements =
          applyRowClause(b_, {b_, clause}, bindings, valid, dim,
                         b_.columnIndices(column, layout.columnStep(), layout), layout);
      b_.store(b_.convert(elements, problem_.operandType),
               b_.viewColumns(rows, column, layout.columnStep()));
    });
    b_.keepRolled();
  });
  b_.keepRolled();
}

void BlockCopies::copySteps(const QueryTile &tile, const Upcoming &next, Val slot) const {
  const auto start = [&] {
    const Val key = problem_.listsKeys() ? next.positions.back() : entriesOfSteps(next.block);
    steps.copy(next.pagesOfSteps.value_or(next.pages).outer(),
               rowOfKey(problem_, tile.request.kvStart, key), tile.kvHead(problem_),
               exists(tile.request, key), slot, keyWarp);
  };
  // Of the warps that multiply the same keys, the first.
  b_.when(schedule_.keyWarps == schedule_.warps() ? b_.boolean(true)
                                                  : team_.warp() == keyWarp * schedule_.rowWarps,
          start);
}

void BlockCopies::copy(const QueryTile &tile, const Upcoming &next, Val slot, Val readOnce) const {
  const auto load = [&](const CacheTensors &cache, bool computes, mlir::Region &clause,
                        Val buffer) {
    if (computes)
      computeRows(tile, next.block, cache, clause, copiedRows(buffer, slot));
    else
      copyRows(tile, next, cache.stored, copiedRows(buffer, slot), readOnce);
  };
  load(problem_.kCache, problem_.computesK, problem_.op.getKey(), k);
  if (problem_.kCache.rest && !problem_.computesK)
    copyRows(tile, next, *problem_.kCache.rest, copiedRows(rest, slot), readOnce);
  if (!problem_.valuesInKeys())
    load(problem_.vCache, problem_.computesV, problem_.op.getValue(), v);
  if (!steps.empty())
    copySteps(tile, next, slot);
}

void BlockCopies::clearUnseen(const QueryTile &tile, KeyBlock block, Val slot) const {
  clearUnseenKeys(b_, problem_, tile, schedule_.rows, firstCopiedKey(block), problem_.v,
                  copiedRows(v, slot));
}

} // namespace treadle::templates
