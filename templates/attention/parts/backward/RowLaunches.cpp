#include "templates/attention/parts/backward/RowLaunches.h"

#include "templates/attention/parts/backward/SweepTiles.h"

namespace treadle::templates {
namespace {

using tile::warpSize;

constexpr int warps = 8, warpRows = 8;

/// A clause or its derivative on a warp's rows, with its functions of whole rows computed.
struct RowExpression {
  /// `complete` adds what depends on the channels.
  RowExpression(KernelBuilder &b, mlir::Region &region, int dim, Bindings ofRows,
                std::function<void(Bindings &, Val channels)> complete = {})
      : region(region), expression(b, region), ofRows(std::move(ofRows)),
        complete(std::move(complete)) {
    expression.reduceRows(warpRows, dim, warpSize, columnPerLane,
                          [&](Val channels) { return bindingsAt(channels); });
  }

  Bindings bindingsAt(Val channels) const {
    Bindings bindings = ofRows;
    bindings.coordinates[attn::Coordinate::Channel] = channels;
    if (complete)
      complete(bindings, channels);
    return bindings;
  }
  Val evaluate(unsigned result, Val channels) const {
    return expression.evaluate(expression.result(result), bindingsAt(channels));
  }
  /// Of a derivative: whether it holds the gradient of its clause's result already.
  bool holdsGradient() const { return !region.getOps<attn::IncomingOp>().empty(); }

  mlir::Region &region;
  Expression expression;
  Bindings ofRows;
  std::function<void(Bindings &, Val)> complete;
};

/// A warp's rows, a few channels at a time, with a channel for each lane.
class Elements {
public:
  Elements(KernelBuilder &b, const Backward &pass, const SweepTile &tile)
      : b(b), tile(tile), rows(b.rowIndices(b.warp() * warpRows, warpRows, columnPerLane)),
        pass_(pass) {}

  /// Channels past `dim` come too, up to a whole warp's.
  void forEachChannel(int dim, const Variables &assigned, llvm::function_ref<void()> visit) {
    b.forRange(0, b.i32(dim), warpSize, assigned, [&](Val first) {
      first_ = first;
      channels_ = b.columnIndices(first, warpSize, columnPerLane);
      valid_ = tile.holds(rows) && channels_ < dim;
      visit();
    });
    b.keepRolled();
  }

  Val read(const HeadsTensor &tensor) const { return read(tensor, channels_); }
  Val read(const HeadsTensor &tensor, Val channels) const {
    return b.map([&] {
      return b.read(addressIn(tensor) + channels * b.param64(tensor.channelStride()),
                    tile.holds(rows) && inRange(channels, tensor.dim), tensor.element, b.f32Type());
    });
  }

  /// To a copy in the workspace. Gives the values as they were stored.
  Val write(const HeadsTensor &copy, Val values) const {
    const Val rounded = b.convert(select(valid_, values, 0), copy.element);
    b.scatter(rounded,
              {addressIn(copy) + first_ * copy.elementBytes(), tile.holds(rows), warpSize});
    return b.convert(rounded, b.f32Type());
  }

  /// Of the rows, for a clause that reads the stored elements of `tensor`.
  Bindings bindings(const HeadsTensor &tensor) const {
    Bindings bindings = bindingsOf(tile.request);
    if (tile.side == Side::Queries)
      bindings = tile.queries().rows(pass_.problem, rows).bindings;
    else
      bindings.coordinates.insert(
          {{attn::Coordinate::KHead, tile.head}, {attn::Coordinate::KPos, tile.first + rows}});
    bindings.storedElement = [this, &tensor](Val channels) { return read(tensor, channels); };
    return bindings;
  }

  Val channels() const { return channels_; }

  /// Does a derivative's `attn.accumulate` ops, each times `gradient`. `tensor` is its clause's.
  void accumulate(const RowExpression &derivative, const HeadsTensor &tensor, Val gradient) const {
    const Bindings bindings = derivative.bindingsAt(channels_);
    for (auto op : derivative.region.getOps<attn::AccumulateOp>()) {
      std::vector<Val> indices;
      if (llvm::is_contained({"d_q", "d_k", "d_v"}, op.getTensor()))
        indices = tile.indicesIn(tensor, rows);
      for (const mlir::Value index : op.getIndices())
        indices.push_back(derivative.expression.evaluate(index, bindings));
      const Val slope = derivative.expression.evaluate(op.getValue(), bindings);
      pass_.sums.add(b, op.getTensor().str(), indices, b.map([&] {
        return select(valid_ && gradient != 0 && slope != 0, gradient * slope, 0);
      }));
    }
  }

  KernelBuilder &b;
  const SweepTile &tile;
  /// They count from the tile's first.
  Val rows;

private:
  Val addressIn(const HeadsTensor &tensor) const {
    return tensor.rowAddress(b, tile.request.index,
                             tile.request.startOf(tile.side) + tile.first + rows, tile.head);
  }

  const Backward &pass_;
  Val first_, channels_, valid_;
};

/// `work` is a warp's, which has `rowsOfWarp` of the tile's rows.
void emitTileLaunch(const Backward &pass, const std::string &name, Side side, int rowsOfWarp,
                    llvm::function_ref<void(KernelBuilder &, const SweepTile &)> work) {
  constexpr int sectionMegabytes = 16;
  const int rows = warps * rowsOfWarp;
  KernelBuilder b(pass.plan, pass.launchName(name), warps * warpSize, 1,
                  SweepTiles::blocksFor(pass.problem, side, rows));
  b.kernel().setStartsEarly(pass.problem.target.isHopper);
  SweepTiles tiles(b, pass.problem, side, rows, sectionMegabytes);
  // Backwards, so that it starts with what a sweep has left in L2, and ends with what one needs
  // first.
  const bool reverses = !pass.problem.tensorOf(side).isRagged();
  b.forRange(b.blockId(), tiles.count(), b.blockCount(), tiles.variables(), [&](Val number) {
    work(b, tiles.at(reverses ? tiles.count() - 1 - number : number));
  });
  b.keepRolled();
}

void emitRowLaunch(const Backward &pass, const std::string &name, Side side,
                   llvm::function_ref<void(Elements &)> work) {
  emitTileLaunch(pass, name, side, warpRows, [&](KernelBuilder &b, const SweepTile &tile) {
    Elements elements(b, pass, tile);
    work(elements);
  });
}

/// A row that sees no key has sums of 0, and its gradient may then be anything.
Val termsOfDelta(KernelBuilder &b, Val gradients, Val sums) {
  return b.map([&] { return select(sums == 0, 0, gradients * sums); });
}

void storeDelta(KernelBuilder &b, const Backward &pass, const SweepTile &tile, Val rows,
                Val terms) {
  const Val dLse =
      pass.problem.op.hasSoftmax()
          ? Table(b, "d_lse", b.f32Type()).read(tile.indicesIn(pass.problem.lse, rows), b.f32Type())
          : b.f32(0);
  Table(b, pass.delta.argument, b.f32Type())
      .write(tile.indicesIn(pass.delta, rows), b.reduce(tile::Reduction::Sum, terms) - dLse,
             tile.holds(rows));
}

void deltaByVectors(KernelBuilder &b, const Backward &pass, const SweepTile &tile) {
  constexpr Layout layout{warpSize, 8, 8};
  const Val rows = b.rowIndices(b.warp() * warpRows, warpRows, layout);
  const auto rowsIn = [&](const HeadsTensor &tensor) {
    return pass.problem.rows(b, tensor, tile.request.index, tile.request.qStart + tile.first + rows,
                             tile.head, tile.holds(rows));
  };
  const auto load = [&](const HeadsTensor &tensor) {
    return b.gather(rowsIn(tensor), b.regs(tensor.element, warpRows,
                                           roundUp(tensor.dim, layout.columnStep()), layout));
  };
  Val gradients = load(pass.givenDOut);
  const Val sums = load(pass.weightedSums);
  if (pass.givenDOut.element != pass.dOut.element) {
    gradients = b.convert(b.convert(gradients, b.f32Type()), pass.dOut.element);
    b.scatter(gradients, rowsIn(pass.dOut));
  }
  storeDelta(b, pass, tile, rows,
             termsOfDelta(b, b.convert(gradients, b.f32Type()), b.convert(sums, b.f32Type())));
}

void deltaByElements(const Backward &pass, Elements &elements) {
  KernelBuilder &b = elements.b;
  Val terms = b.splat(0.0, warpRows, warpSize, columnPerLane);
  std::vector<Val> ofRowValues(pass.rowValues.size(), terms);
  Bindings ofRows = elements.bindings(pass.problem.q);
  for (const HeadsTensor &tensor : pass.rowValues)
    ofRows.rowValues.push_back(elements.tile.read(b, tensor, elements.rows));
  const RowExpression output(b, pass.problem.op.getDOutput(), pass.dOut.dim, ofRows,
                             [&](Bindings &bindings, Val channels) {
                               bindings.subject = elements.read(pass.weightedSums, channels);
                               bindings.incoming = {elements.read(pass.givenDOut, channels)};
                             });
  elements.forEachChannel(pass.dOut.dim, {terms, ofRowValues}, [&] {
    Val gradients = elements.read(pass.givenDOut);
    const Val sums = elements.read(pass.weightedSums);
    if (!output.region.empty()) {
      const Val channels = elements.channels();
      if (output.holdsGradient())
        gradients = b.broadcast(toF32(channels < pass.dOut.dim), sums.regs());
      elements.accumulate(output, pass.problem.q, gradients);
      for (auto [index, total] : llvm::enumerate(ofRowValues))
        total = total + select(gradients == 0, 0, gradients * output.evaluate(index + 1, channels));
      gradients = gradients * output.evaluate(0, channels);
    }
    terms = terms + termsOfDelta(b, elements.write(pass.dOut, gradients), sums);
  });
  for (const auto [index, total] : llvm::enumerate(ofRowValues)) {
    elements.tile.write(b, pass.rowGradients[index], elements.rows,
                        b.reduce(tile::Reduction::Sum, total));
    if (pass.problem.op.keyReductions()[index] == attn::KeyReduction::WeightedSum)
      terms = terms + termsOfDelta(b, total, ofRows.rowValues[index]);
  }
  storeDelta(b, pass, elements.tile, elements.rows, terms);
}

/// Describes the rows too, as a sweep of the queries would if none has a huge LSE.
void startQuerySums(KernelBuilder &b, const Backward &pass, const QuerySums &sums,
                    const SweepTile &tile) {
  const Val rows = b.rowIndices(b.warp() * warpRows, warpRows, fragment);
  const Val lse = tile.read(b, pass.problem.lse, rows);
  sums.clear(b, tile.request, tile.head, tile.first + b.warp() * warpRows, warpRows);
  tile.describe(b, pass, rows, lse, lse != -infinity, b.f32(1));
  sums.noteHugeLse(b, isHuge(lse));
}

void copyThrough(Elements &elements, const HeadsTensor &tensor, mlir::Region &region,
                 const HeadsTensor &copy) {
  const RowExpression clause(elements.b, region, copy.dim, elements.bindings(tensor));
  elements.forEachChannel(copy.dim, {}, [&] {
    elements.write(copy, region.empty() ? elements.read(tensor)
                                        : clause.evaluate(0, elements.channels()));
  });
}

} // namespace

void emitQueryCopy(const Backward &pass) {
  emitRowLaunch(pass, "queries", Side::Queries, [&](Elements &elements) {
    copyThrough(elements, pass.problem.q, pass.problem.op.getQuery(), pass.q);
  });
}

void emitKeyCopies(const Backward &pass) {
  emitRowLaunch(pass, "keys", Side::Keys, [&](Elements &elements) {
    copyThrough(elements, pass.problem.k, pass.problem.op.getKey(), pass.k);
    copyThrough(elements, pass.problem.v, pass.problem.op.getValue(), pass.v);
  });
}

void emitDelta(const Backward &pass) {
  emitRowLaunch(pass, "delta", Side::Queries, [&](Elements &elements) {
    KernelBuilder &b = elements.b;
    b.when(
        b.param32(pass.dOutIsPlain) == 0, [&] { deltaByElements(pass, elements); },
        [&] { deltaByVectors(b, pass, elements.tile); });
    if (pass.querySums)
      startQuerySums(b, pass, *pass.querySums, elements.tile);
  });
}

void emitQuerySums(const Backward &pass, const QuerySums &sums) {
  const BackwardProblem &problem = pass.problem;
  const HeadsTensor target = pass.dQuery.value_or(pass.gradientOf("q"));
  const auto finish = [&](KernelBuilder &b, const SweepTile &tile) {
    const Val first = b.warp() * QuerySums::groupRows;
    b.when(tile.holds(first), [&] {
      const Val rows = b.rowIndices(first, QuerySums::groupRows, fragment);
      Val total =
          b.readFragment(sums.addressOf(b, tile.request, tile.head, tile.first + first, b.i32(0)),
                         target.paddedDim());
      if (!problem.outerFactorVariesByQuery()) {
        const Expression derivative(b, problem.op.getDScore());
        const Val factor =
            derivative.evaluate(derivative.result(1), tile.queries().rows(problem, rows).bindings);
        total = b.map([&] { return select(total == 0, 0, total * factor); });
      }
      b.scatter(b.convert(total, target.element),
                problem.rows(b, target, tile.request.index, tile.request.qStart + tile.first + rows,
                             tile.head, tile.holds(rows)));
    });
    sums.forgetHugeLse(b);
  };
  emitTileLaunch(pass, "dq", Side::Queries, QuerySums::groupRows, finish);
}

void emitClauseGradients(const Backward &pass, const std::string &clause, const HeadsTensor &tensor,
                         mlir::Region &derivative, const HeadsTensor &gradient) {
  emitRowLaunch(
      pass, clause, clause == "query" ? Side::Queries : Side::Keys, [&](Elements &elements) {
        const RowExpression expression(elements.b, derivative, gradient.dim,
                                       elements.bindings(tensor),
                                       [&](Bindings &bindings, Val channels) {
                                         bindings.incoming = {elements.read(gradient, channels)};
                                       });
        elements.forEachChannel(gradient.dim, {}, [&] {
          elements.accumulate(expression, tensor,
                              expression.holdsGradient() ? elements.b.f32(1)
                                                         : elements.read(gradient));
        });
      });
}

} // namespace treadle::templates
