#include "templates/attention/portable_backward/PortableBackward.h"
#include "templates/attention/parts/backward/QueryPiece.h"
#include "templates/attention/parts/backward/WarpGradients.h"

namespace treadle::templates {
namespace {

using tile::warpSize;

int threadsOf(const SweepTiling &tiling) { return tiling.rows / WarpGradients::rows * warpSize; }

Val allocateDS(KernelBuilder &b, const BackwardProblem &problem, const Sweep &sweep,
               const SweepTiling &tiling) {
  return sweep.addsToQueries ? b.alloc(problem.operandType, tiling.rows, tiling.columns) : Val();
}

int sharedBytes(const BackwardProblem &problem, const Sweep &sweep, const SweepTiling &tiling) {
  return sharedBytesAfter(problem.op.getContext(), threadsOf(tiling), [&](KernelBuilder &b) {
    const SweepBuffers buffers(b, problem, sweep, tiling);
    allocateDS(b, problem, sweep, tiling);
  });
}

class BlockSweep {
public:
  BlockSweep(KernelBuilder &b, const Backward &pass, const Sweep &sweep, const SweepTiling &tiling)
      : b_(b), pass_(pass), sweep_(sweep), tiling_(tiling),
        buffers_(b, pass.problem, sweep, tiling), dS_(allocateDS(b, pass.problem, sweep, tiling)),
        warp_(b.warp()) {}

  /// Each round starts to load one block, and works on the one before.
  void run(const SweepTile &tile) {
    copy(tile, buffers_.held, b_.i32(0));
    SweepWalk walk(b_, pass_, tile, tiling_);
    WarpGradients gradients(b_, pass_, sweep_, tile, warp_ * WarpGradients::rows);
    if (sweep_.addsToQueries) {
      b_.copyCommit();
      b_.copyWait(0);
      b_.syncBlock();
      gradients.clearSpoiltKeys(ownRows(buffers_.held[0]), tiling_.rows, [] {});
    }
    SweepBlock current{{b_.i32(-1)}, walk.head()};
    Val slot = b_.i32(0);
    b_.doWhile({walk.variables(), gradients.variables(), current.variables(), slot}, [&] {
      const SweepBlock next = walk.next();
      b_.copyCommit();
      b_.copyWait(0);
      b_.syncBlock();
      b_.when(next.block.exists(),
              [&] { copy(next.tokens(tile, tiling_.columns), buffers_.streamed, slot ^ 1); });
      b_.when(current.block.exists(), gradients.variables(),
              [&] { step(tile, gradients, current, slot); });
      current = next;
      slot = slot ^ 1;
      return next.block.exists();
    });
    gradients.write();
    b_.syncBlock();
  }

private:
  /// The warps take turns at the rows.
  void copy(const SweepTile &tokens, llvm::ArrayRef<Val> buffers, Val slot) {
    for (const auto [buffer, tensor] : llvm::zip(buffers, pass_.operandsOf(tokens.side))) {
      const Layout layout = copyLayout(buffer);
      const int rows = layout.rowStep(), stride = threadsOf(tiling_) / warpSize * rows;
      const int count = buffer.shared().getRows();
      for (int offset = 0; offset < count; offset += stride) {
        const Val first = warp_ * rows + offset;
        const Val indices = b_.rowIndices(first, rows, layout);
        const GlobalRows source{
            tensor->rowAddress(b_, tokens.request.index,
                               tokens.request.startOf(tokens.side) + tokens.first + indices,
                               tokens.head),
            tokens.holds(indices), roundUp(tensor->dim, layout.run)};
        const Val target = b_.viewRows(b_.slot(buffer, slot), first, rows);
        b_.when(offset + stride <= count ? b_.boolean(true) : first < count,
                [&] { b_.copyRows(source, target); });
      }
    }
  }

  void step(const SweepTile &tile, WarpGradients &gradients, const SweepBlock &block, Val slot) {
    const auto B =
        llvm::map_to_vector(buffers_.streamed, [&](Val buffer) { return b_.slot(buffer, slot); });
    const auto product = [&](int index) {
      return b_.mmaTransposed(ownRows(buffers_.held[index]), B[index]);
    };
    const auto spread = [&](Val row) {
      return [this, row] { return b_.spread(row, tiling_.columns, fragment); };
    };
    const BlockSurvey survey(b_, pass_, sweep_, tiling_, tile, block);
    const Val S = product(0);
    // Only the sums need the clearing, so the survey's reads have had time.
    b_.when(survey.needsClearing, [&] {
      b_.syncBlock();
      b_.when(warp_ == 0, [&] { survey.clear(B); });
      b_.syncBlock();
    });
    WarpGradients::Step step =
        gradients.weigh(S, {survey.block, block.head},
                        {survey.isExtreme, spread(survey.offset), spread(survey.delta)});
    gradients.differentiate(step, sweep_.needsDP() ? product(1) : Val());
    if (sweep_.sumsWeights)
      gradients.ofWeights = b_.mma(step.weights, B[1], gradients.ofWeights);
    if (sweep_.sumsDots)
      gradients.ofDots = b_.mma(step.dS, B[0], gradients.ofDots);
    if (sweep_.addsToQueries)
      addToQueries(step.dS, block.tokens(tile, tiling_.columns));
  }

  void addToQueries(Val dS, const SweepTile &queries) {
    b_.store(dS, ownRows(dS_));
    const QueryPiece piece(warp_, tiling_.columns);
    b_.syncBlock();
    piece.add(b_, *pass_.querySums, queries,
              b_.mmaOfTransposed(b_.viewColumns(dS_, piece.query, QuerySums::groupRows),
                                 b_.viewColumns(buffers_.held[0], piece.channel, pieceOfDQ)));
  }

  Val ownRows(Val tile) {
    return b_.viewRows(tile, warp_ * WarpGradients::rows, WarpGradients::rows);
  }

  KernelBuilder &b_;
  const Backward &pass_;
  const Sweep &sweep_;
  SweepTiling tiling_;
  SweepBuffers buffers_;
  Val dS_, warp_;
};

} // namespace

BackwardSchedule PortableBackward::choose(const Problem &problem) {
  BackwardSchedule s;
  s.dqRows = s.dkRows = 64;
  const auto fits = [&](const Sweep &sweep, const SweepTiling &tiling) {
    // Unlike wgmma, mma.sync takes both operands from registers.
    constexpr int operands = 24;
    return registersOf(problem, sweep, tiling.columns) + operands <=
               registersPerThread(threadsOf(tiling)) &&
           sharedBytes(problem, sweep, tiling) <= problem.target.sharedBytesPerBlock;
  };
  s.chooseColumns(problem, 64, fits);
  if (problem.fusedColumns() == 0)
    return s;
  BackwardSchedule fused = s;
  const Sweep keys = fused.fuse(problem);
  return fits(keys, fused.tilingOf(keys)) ? fused : s;
}

void PortableBackward::check(const Problem &problem, const Schedule &s, Rules &rules) {
  rules.require((s.dqRows == 64 || s.dqRows == 128) && (s.dkRows == 64 || s.dkRows == 128),
                "rows must be 64 or 128");
  if (s.checkColumns(rules))
    for (const Sweep &sweep : s.sweeps(problem))
      rules.requireSharedBytes(sharedBytes(problem, sweep, s.tilingOf(sweep)), problem.target);
}

Axes PortableBackward::candidates(const Problem & /*problem*/, const Schedule & /*s*/) {
  return {{"dq.rows=64 dk.rows=64", "dq.rows=128 dk.rows=128"},
          {"dq.columns=32", "dq.columns=64", "dq.columns=128"},
          {"dk.columns=32", "dk.columns=64"}};
}

Description PortableBackward::describe(const Problem &problem, const Schedule &s) {
  return {s.dqRows, s.dqColumns, problem.notes()};
}

void PortableBackward::emit(const Problem &problem, const Schedule &s, Plan &plan) {
  const Backward pass(problem, s, plan);
  pass.emit([&](const Sweep &sweep) {
    const SweepTiling tiling = s.tilingOf(sweep);
    const Formula blocks = SweepTiles::blocksFor(problem, sweep.side, tiling.rows);
    KernelBuilder b(plan, pass.launchName(sweep.name), threadsOf(tiling), 1,
                    sweep.isRare ? min(blocks, 2 * Formula::sms()) : blocks);
    BlockSweep block(b, pass, sweep, tiling);
    SweepTiles tiles(b, problem, sweep.side, tiling.rows, s.cacheMegabytes);
    const auto work = [&](Val number) { block.run(tiles.at(number)); };
    const Val count =
        sweep.isRare ? select(pass.querySums->hasHugeLse(b), tiles.count(), 0) : tiles.count();
    if (sweep.isRare || problem.tensorOf(sweep.side).isRagged())
      b.forRange(b.blockId(), count, b.blockCount(), tiles.variables(), work);
    else
      work(b.blockId());
  });
}

} // namespace treadle::templates
