#include "templates/attention/hopper/HopperPrefill.h"

#include "dialect/attn/Queries.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/Window.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <fmt/format.h>

namespace treadle::templates {
namespace {

/// Beside a score of more steps the products take no time, and its copies would take ptxas long.
constexpr int longScore = 32;
/// A block for an 8-bit product with V has a multiple of this many.
constexpr int keysOfBytes = QuantizedCopies::stepColumns;

/// What the spec's `score` adds to the work on each dot product.
struct ScoreWork {
  int steps = 0;
  bool readsTable = false;
  /// One whose entries cannot be staged, because they depend on the query too.
  bool readsTableByRow = false;
  bool callsTanh = false;
  /// Any other.
  bool callsFunction = false;

  explicit ScoreWork(const AttentionProblem &problem) {
    const auto variations = attn::variationsIn(problem.op.getScore());
    const std::vector<attn::ReadOp> byKey = readsByKey(problem);
    const auto variesByKey = [&](mlir::Value value) {
      return (variations.lookup(value) & attn::ByKey) != 0;
    };
    for (mlir::Operation &op : problem.op.getScore().getOps()) {
      if (op.getNumResults() != 0 && llvm::any_of(op.getOperands(), variesByKey) &&
          !isRareProduct(&op)) {
        ++steps;
        if (const auto read = mlir::dyn_cast<attn::ReadOp>(op)) {
          readsTable = true;
          readsTableByRow = readsTableByRow || !llvm::is_contained(byKey, read);
        }
        callsTanh = callsTanh || mlir::isa<mlir::math::TanhOp>(op);
        callsFunction =
            callsFunction ||
            mlir::isa<mlir::math::ExpOp, mlir::math::LogOp, mlir::math::SqrtOp, attn::CallOp>(op);
      }
    }
  }
};

/// The least that a consumer's thread needs: for S, P and O, and for all else.
int consumerRegisters(const AttentionProblem &problem, const HopperSchedule &s) {
  const int ofO = problem.v.paddedDim() / 2, ofS = s.keys / 2;
  if (!Operands(problem).weighsBytes())
    return ofS + ofS / 2 + ofO + 24;
  // A product of bytes is summed apart from O. A slice's takes turns with S.
  if (s.slice == 0)
    return ofS + ofS / 4 + 2 * ofO + 24;
  return std::max(ofS, ofS / 4 + std::min(s.slice / 2, ofO)) + ofO + 16;
}

/// The most keys with which a `weights` region spills no registers. With a softmax it needs the dot
/// products beside the scores, and for a factor beside the softmax too.
int keysBesideWeights(const AttentionProblem &problem, const HopperSchedule &s) {
  const bool isTight = s.consumers() == 3 || problem.v.dim > 128;
  if (!problem.op.hasSoftmax())
    return isTight ? 80 : 128;
  if (problem.op.hasWeightFactor() ||
      llvm::is_contained(problem.op.keyReductions(), attn::KeyReduction::WeightedSum))
    return isTight ? 48 : 80;
  return isTight ? 64 : 96;
}

bool canStagePairs(const AttentionProblem &problem, const HopperSchedule &s) {
  return !termsByDistance(problem).empty() ||
         (!s.speculative && !readsOfMatrices(problem, s.pack).empty());
}

/// A schedule that names larger tiles, and not `stage_pairs`, must still fit.
HopperSchedule fitted(const AttentionProblem &problem, HopperSchedule s) {
  while (s.stagePairs > 0 && Pipeline::sharedBytes(problem, s) > problem.target.sharedBytesPerBlock)
    --s.stagePairs;
  return s;
}

/// Staging the tables that are read by pair is worth a buffer of Q, or else narrower blocks.
HopperSchedule withStagedPairs(const AttentionProblem &problem, const HopperSchedule &plain) {
  constexpr int leastKeys = 64;
  HopperSchedule s = plain;
  s.stagePairs = 1;
  for (; s.keys >= leastKeys; s.keys -= Operands(problem).weighsBytes() ? keysOfBytes : 32) {
    HopperSchedule lean = s;
    lean.queryBuffers = 1;
    lean.overlapTiles = false;
    for (const HopperSchedule &each : {s, lean})
      if (fitted(problem, each).stagePairs != 0)
        return each;
  }
  return plain;
}

/// Producers, then wideners if there are any, then consumers. They have no bodies yet.
std::vector<Role> rolesOf(const AttentionProblem &problem, const HopperSchedule &s) {
  constexpr int few = 32, usual = 40, many = 56;
  const Role consumers{.warpgroups = s.consumers()};
  if (widenedStreams(problem) != 0)
    return {{.registers = many}, {.registers = usual}, consumers};
  if (s.consumers() == 3)
    return {{.registers = few}, consumers};
  // The scheduler needs many to walk ragged requests or to scan a table, and gets them if that
  // leaves the consumers room to spare.
  constexpr int spare = 24;
  std::vector<Role> roles{{.registers = many}, consumers};
  const bool isBusy = problem.q.isRagged() || problem.boundsScanTables();
  if (!isBusy || consumerRegisters(problem, s) + spare > registersOfLast(roles))
    roles.front().registers = usual;
  return roles;
}

void emitWideners(const Pipeline &pipeline, Val warp) {
  const int warps = pipeline.convertersPerStream();
  if (warps == warpsPerGroup)
    emitConverter(pipeline, pipeline.k.narrow ? pipeline.k : pipeline.v, warp);
  else
    pipeline.b.when(
        warp < warps, [&] { emitConverter(pipeline, pipeline.k, warp); },
        [&] { emitConverter(pipeline, pipeline.v, warp - warps); });
}

void emitKernel(const AttentionProblem &problem, const HopperSchedule &s, Plan &plan,
                const TableRanges &tables, const QuantizedCopies *copies) {
  const auto addConsumers = [&](const Pipeline &pipeline, std::vector<Role> &roles) {
    if (widenedStreams(problem) != 0)
      roles[1].body = [&](Val warp) { emitWideners(pipeline, warp); };
    roles.back().body = [&](Val warp) { emitConsumer(pipeline, warp, registersOfLast(roles)); };
  };
  emitPipeline(problem, fitted(problem, s), plan, tables, rolesOf(problem, s), addConsumers,
               copies);
}

bool fits(const AttentionProblem &problem, const HopperSchedule &s) {
  return Pipeline::sharedBytes(problem, s) <= problem.target.sharedBytesPerBlock;
}

/// Gives up a buffer of Q, and then keys, until the tiles fit. Tables get what room is left.
HopperSchedule withinSharedMemory(const AttentionProblem &problem, HopperSchedule s, int keyStep) {
  s.chooseOrder(problem);
  // Beside steps, a second buffer of Q is worth more than the 16 keys that would fit in its place.
  if (!problem.hasPlainCache() && !fits(problem, s))
    s.keys = std::min(s.keys, 96);
  if (!fits(problem, s)) {
    s.queryBuffers = 1;
    s.overlapTiles = false;
  }
  while (!fits(problem, s))
    s.keys -= keyStep;
  // The shortest steps of three warpgroups do not pay for the barrier.
  s.stageTables = !readsByKey(problem).empty() && !(s.consumers() == 3 && s.keys == 64);
  if (s.stageTables && !fits(problem, s))
    s.stageTables = false;
  return canStagePairs(problem, s) ? withStagedPairs(problem, s) : s;
}

/// For an 8-bit product with V. A warp's own latencies bound these kernels, not the tensor cores.
HopperSchedule chooseForBytes(const AttentionProblem &problem) {
  const ScoreWork score(problem);
  const int dim = problem.v.dim;
  const bool isHeavy = !problem.op.getWeights().empty() || score.steps > longScore ||
                       (dim > 192 && score.readsTable);
  HopperSchedule s;
  s.rows = 128;
  s.keys = s.slice = isHeavy ? 64 : 128;
  s.slack = mostSlack(problem);
  if (hasPlainPairs(problem) && (dim <= 64 || dim == 128) && problem.q.dim <= 192) {
    // Three have room only if the product with V is narrow, or can take over the registers of S.
    s.rows = 192;
    s.overlapTiles = dim <= 64 || Operands(problem).quantizesQueries;
  } else if (hasPlainPairs(problem) && dim < 128) {
    s.slice = 0;
  }
  return withinSharedMemory(problem, s, keysOfBytes);
}

/// Without shared heads, a tile of 192 tokens computes far more pairs than a narrow window keeps.
bool hasNarrowWindow(const AttentionProblem &problem) {
  constexpr int widest = 1024;
  const mlir::Value window = windowOf(problem);
  auto constant = window ? window.getDefiningOp<mlir::arith::ConstantIntOp>() : nullptr;
  return window && (!constant || constant.value() <= widest) && problem.groupSize() % 2 == 1 &&
         !problem.wantsPlainSchedule;
}

std::vector<std::string> notesOnOperands(const AttentionProblem &problem) {
  const Operands operands(problem);
  std::vector<std::string> notes;
  if (problem.op.getEightBit() && operands.scoresBytes() && !operands.weighsBytes())
    notes.emplace_back(
        problem.v.element.isInteger()
            ? "The weights and V are multiplied in 16 bits, because V holds integers."
            : "The weights and V are multiplied in 16 bits, because TMA cannot load V as it is.");
  if (operands.quantizesQueries && problem.common.eightBits != Always) {
    const CopyCosts costs(problem);
    notes.push_back(fmt::format(
        "The exact kernel runs in the calls where quantizing would be slower: those with fewer "
        "tiles "
        "than SMs, and those whose queries see fewer than {}{} keys on average. It runs with "
        "batch_invariant too.",
        costs.ofRow,
        costs.ofKeys == 0
            ? ""
            : fmt::format(" + {} * k.len / q.len", costs.ofKeys / problem.groupSize())));
  }
  return notes;
}

} // namespace

bool HopperPrefill::applies(const Problem &problem) {
  return problem.hasPrefill() && !problem.isWide() && problem.suitsHopperPrefill();
}

HopperSchedule HopperPrefill::choose(const Problem &problem) {
  if (Operands(problem).weighsBytes())
    return chooseForBytes(problem);
  HopperSchedule s;
  // Narrow heads are bound by the exponentials, which a third warpgroup keeps busy.
  s.rows = std::max(problem.q.dim, problem.v.dim) <= 64 && !problem.hasNarrowCache() ? 192 : 128;
  s.keys = problem.v.dim > 192 ? 64 : problem.v.dim > 128 ? 96 : 128;
  const ScoreWork score(problem);
  // Rows that straddle L2's sectors load slowly, and a taller tile loads K and V less often.
  const bool straddles = !problem.wantsPlainSchedule && s.rows == 128 && problem.q.dim % 16 != 0 &&
                         std::max(problem.q.dim, problem.v.dim) <= 104 &&
                         !problem.hasNarrowCache() && score.steps == 0 &&
                         problem.op.getWeights().empty();
  if (straddles) {
    s.rows = 192;
    s.keys = 80;
  }
  const bool isWindowed =
      s.rows == 192 && !straddles && score.steps == 0 && hasNarrowWindow(problem);
  if (isWindowed) {
    s.rows = 128;
    s.pingPong = false;
  }
  constexpr int mostScoreSteps = 128 * 80;
  if (const int steps = score.steps + stepsByKey(problem.op.getWeights()); steps > longScore)
    s.keys = std::clamp(mostScoreSteps / steps / 16 * 16, 32, s.keys);
  // Skipping the maximum pays where plain arithmetic takes longer than the products.
  s.speculative = !isWindowed && score.steps <= longScore && !score.readsTable &&
                  !score.callsFunction && problem.op.getDropout().empty() &&
                  problem.op.getWeights().empty() && !problem.vCache.steps &&
                  (!score.callsTanh || problem.q.dim + problem.v.dim <= 256) &&
                  (problem.q.dim + problem.v.dim <= 160 || score.steps > 0);
  // It pays twice for each block that raises a maximum, which peaked logits often would.
  if (s.speculative)
    s.slack = mostSlack(problem);
  if (s.consumers() == 3) {
    s.stages = straddles ? 3 : 4;
    // Three warpgroups leave no registers for a score, or a mask's bits, beside 128 keys.
    if (score.steps > 0 || !readsOfBits(problem).empty() || problem.surveysMask() ||
        !problem.op.getDropout().empty())
      s.keys = std::min(s.keys, score.readsTableByRow ? 64 : 96);
  }
  if (!problem.op.getWeights().empty())
    s.keys = std::min(s.keys, keysBesideWeights(problem, s));
  return withinSharedMemory(problem, s, 16);
}

void HopperPrefill::check(const Problem &problem, const Schedule &s, Rules &rules) {
  rules.require(s.rows == 128 || s.rows == 192, "rows must be 128 or 192");
  rules.require(s.rows == 128 || widenedStreams(problem) == 0,
                "rows must be 128 if K or V has 8 bits");
  if (Operands(problem).weighsBytes()) {
    rules.require(s.keys % keysOfBytes == 0, "with 8-bit weights, keys must be a multiple of 64");
    rules.require(s.slice % 16 == 0, "slice must be a multiple of 16");
    rules.require(!s.speculative, "hopeful must be 0 with 8-bit weights");
  }
  rules.require(s.queryBuffers == 1 || s.queryBuffers == 2, "q_buffers must be 1 or 2");
  rules.require(!s.speculative || problem.op.getWeights().empty(),
                "hopeful must be 0 with weights of your own, key_sum or key_max");
  rules.require(!s.speculative || !problem.vCache.steps, "hopeful must be 0 if V has steps");
  s.checkOrder(problem, s.rows, rules);
  rules.require(s.stagePairs <= 4, "stage_pairs must be from 0 to 4");
  if (!s.checkTiling(rules, mostSlack(problem)) ||
      !checkPipeline(problem, fitted(problem, s), rules))
    return;
  rules.require(consumerRegisters(problem, s) <= registersOfLast(rolesOf(problem, s)),
                "the tiles do not fit in registers");
}

Axes HopperPrefill::candidates(const Problem &problem, const Schedule &s) {
  if (Operands(problem).weighsBytes())
    return {{"rows=128", "rows=192"},
            {"keys=128", "keys=192"},
            {"slice=0", "slice=32", "slice=64", "slice=128"},
            {"ping_pong=0", "ping_pong=1"}};
  Axes axes{{"rows=128", "rows=192"},
            {"keys=64", "keys=80", "keys=96", "keys=128", "keys=160", "keys=176", "keys=192"},
            {"", "stages=3", "ping_pong=0", "pack=1", "slack=0",
             s.speculative ? "hopeful=0" : "hopeful=1", "q_buffers=1 overlap_tiles=0"},
            {"stage_tables=0", readsByKey(problem).empty() ? "stage_tables=0" : "stage_tables=1"}};
  std::vector<std::string> &others = axes[2];
  if (s.stagePairs != 0 && !readsOfMatrices(problem, s.pack).empty())
    others.emplace_back("stage_pairs=2 q_buffers=1 overlap_tiles=0");
  return axes;
}

Description HopperPrefill::describe(const Problem &problem, const Schedule &s) {
  Description description = describePipeline(problem, s);
  if (const int stages = fitted(problem, s).stagePairs; stages != s.stagePairs)
    description.notes.push_back(
        "Shared memory has room only for stage_pairs=" + std::to_string(stages) + ".");
  llvm::append_range(description.notes, notesOnOperands(problem));
  return description;
}

void HopperPrefill::emit(const Problem &problem, const Schedule &s, Plan &plan) {
  const TableRanges tables = emitMaskLaunches(problem, plan);
  if (!Operands(problem).quantizesQueries)
    return emitKernel(problem, s, plan, tables, nullptr);

  const QuantizedCopies copies(plan, problem, s, s);
  Schedule whole = s;
  whole.splitBlocks = 0;
  plan.when(copies.mayPay, [&] {
    emitPreparation(copies, tables);
    emitQuantizing(copies);
    emitKernel(problem, whole, plan, tables, &copies);
  });
  Problem exact = problem;
  exact.common.eightBits = Never;
  Schedule usual = choose(exact);
  usual.freeSms = s.freeSms;
  usual.splitBlocks = s.splitBlocks;
  emitKernel(exact, usual, plan, tables, &copies);
}

} // namespace treadle::templates
