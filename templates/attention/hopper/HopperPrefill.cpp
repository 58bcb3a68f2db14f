#include "templates/attention/hopper/HopperPrefill.h"

#include <fmt/format.h>

namespace treadle::templates {
namespace {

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
        "The exact kernel runs where quantizing would be slower: in calls with fewer tiles than "
        "SMs, or whose queries see fewer than {}{} keys on average. It runs with batch_invariant "
        "too.",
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
  if (!Operands(problem).quantizesQueries)
    return plan.when(!problem.isLeftToDecode(), [&] {
      emitKernel(problem, s, plan, emitMaskLaunches(problem, plan), nullptr);
    });

  const TableRanges tables = emitMaskLaunches(problem, plan);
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
