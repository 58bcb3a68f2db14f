#include "templates/attention/hopper_backward/HopperBackward.h"

#include "templates/attention/hopper_backward/SweepPipeline.h"

namespace treadle::templates {
namespace {

int consumerRegisters(const BackwardProblem &problem, const Sweep &sweep,
                      const SweepTiling &tiling) {
  const int ofOther = std::min(problem.q.paddedDim(), problem.v.paddedDim()) / 2;
  return registersOf(problem, sweep, tiling.columns) - (pairsGroups(tiling) ? ofOther : 0);
}

/// The follower of a pair has only G, and tables and weights would need more.
bool canPair(const BackwardProblem &problem, const Sweep &sweep) {
  return sweep.sumsDots && sweep.sumsWeights && !sweep.sumsTables &&
         !problem.differentiatesWeights();
}

/// Producers, then consumers. They have no bodies yet.
std::vector<Role> rolesOf(const BackwardProblem &problem, const Sweep &sweep,
                          const SweepTiling &tiling) {
  constexpr int fewest = 24, few = 32, usual = 40, many = 56, spare = 8;
  const Role consumers{.warpgroups = consumersOf(tiling)};
  if (consumers.warpgroups == 3)
    return {{.registers = few}, consumers};
  const bool isBusy = problem.q.isRagged() || problem.k.isRagged() || problem.boundsScanTables();
  std::vector<Role> roles{{.registers = many}, consumers};
  if (consumerRegisters(problem, sweep, tiling) + spare > registersOfLast(roles))
    roles.front().registers = sweep.addsToQueries && !isBusy ? fewest : usual;
  return roles;
}

int sharedBytes(const BackwardProblem &problem, const Sweep &sweep, const SweepTiling &tiling) {
  return sharedBytesAfter(
      problem.op.getContext(), threadsOf(rolesOf(problem, sweep, tiling)),
      [&](KernelBuilder &b) { const SweepPipeline pipeline(b, problem, sweep, tiling); });
}

bool fits(const BackwardProblem &problem, const Sweep &sweep, const SweepTiling &tiling) {
  return consumerRegisters(problem, sweep, tiling) <=
             registersOfLast(rolesOf(problem, sweep, tiling)) &&
         sharedBytes(problem, sweep, tiling) <= problem.target.sharedBytesPerBlock;
}

/// The estimate of registers is a cautious one, and a few may spill.
bool nearlyFitsInRegisters(const BackwardProblem &problem, const Sweep &sweep,
                           const SweepTiling &tiling) {
  constexpr int margin = 32;
  return consumerRegisters(problem, sweep, tiling) - margin <=
         registersOfLast(rolesOf(problem, sweep, tiling));
}

bool fitsInSharedMemory(const BackwardProblem &problem, const BackwardSchedule &s) {
  return llvm::all_of(s.sweeps(problem), [&](const Sweep &sweep) {
    return sharedBytes(problem, sweep, s.tilingOf(sweep)) <= problem.target.sharedBytesPerBlock;
  });
}

/// Adds one to each of `counts`, which are members of `s`, if there is room.
void deepen(const BackwardProblem &problem, const BackwardSchedule &s,
            std::initializer_list<int *> counts) {
  for (int *count : counts) {
    ++*count;
    if (!fitsInSharedMemory(problem, s))
      --*count;
  }
}

} // namespace

HopperBackwardSchedule HopperBackward::choose(const Problem &problem) {
  Schedule s;
  s.chooseColumns(problem, 128, std::bind_front(fits, std::cref(problem)));
  if (s.dvColumns != 0) {
    Schedule paired = s;
    paired.dkRows = warpgroupRows;
    paired.dkColumns = std::min(problem.mostColumnsOfScore(), 64);
    paired.dvColumns = 0;
    const Sweep keys = paired.sweeps(problem).back();
    if (canPair(problem, keys) && fits(problem, keys, paired.tilingOf(keys)))
      s = paired;
  }
  // What shared memory is left goes first to fetching the next tile ahead.
  deepen(problem, s, {&s.dqBuffers, &s.dqStages});
  // Five products are quicker than seven or eight, even with some spills.
  if (problem.fusedColumns() != 0) {
    Schedule fused = s;
    const Sweep keys = fused.fuse(problem);
    if (nearlyFitsInRegisters(problem, keys, fused.tilingOf(keys)) &&
        fitsInSharedMemory(problem, fused))
      s = fused;
  }
  deepen(problem, s, {&s.dkBuffers, &s.dkStages});
  return s;
}

void HopperBackward::check(const Problem &problem, const Schedule &s, Rules &rules) {
  for (const Sweep &sweep : s.sweeps(problem)) {
    const SweepTiling tiling = s.tilingOf(sweep);
    if (!rules.require(
            tiling.rows == 128 || tiling.rows == 192 ||
                (pairsGroups(tiling) && canPair(problem, sweep)),
            "rows must be 128 or 192, or 64 for a sweep that sums dK, dV and nothing else"))
      return;
    rules.require(tiling.stages >= 2 && tiling.stages <= 4, "stages must be from 2 to 4");
    rules.require(tiling.buffers == 1 || tiling.buffers == 2, "buffers must be 1 or 2");
    if (!s.checkColumns(rules))
      return;
    rules.requireSharedBytes(sharedBytes(problem, sweep, tiling), problem.target);
    rules.require(nearlyFitsInRegisters(problem, sweep, tiling),
                  "the tiles do not fit in registers");
  }
}

Axes HopperBackward::candidates(const Problem & /*problem*/, const Schedule & /*s*/) {
  return {{"", "dq.columns=64 dq.stages=3", "dq.columns=96 dq.buffers=2",
           "dq.rows=192 dq.columns=64", "dq.rows=192 dq.columns=96"},
          {"", "dk.columns=48 dv.columns=0", "dk.columns=64", "dk.columns=96",
           "dk.rows=192 dk.columns=64", "dk.rows=64 dk.columns=64 dv.columns=0",
           "dk.columns=96 dk.buffers=1 dv.columns=128"},
          {"ping_pong=1", "ping_pong=0"},
          {"", "fuse_dq=0"}};
}

Description HopperBackward::describe(const Problem &problem, const Schedule &s) {
  return {s.dqRows, s.dqColumns, problem.notes()};
}

void HopperBackward::emit(const Problem &problem, const Schedule &s, Plan &plan) {
  const Backward pass(problem, s, plan);
  pass.emit([&](const Sweep &sweep) {
    const SweepTiling tiling = s.tilingOf(sweep);
    std::vector<Role> roles = rolesOf(problem, sweep, tiling);
    KernelBuilder b(
        plan, pass.launchName(sweep.name), threadsOf(roles), 1,
        min(Formula::smsLess(s.freeSms), SweepTiles::mostTiles(problem, sweep.side, tiling.rows)));
    // The next launch would start early too, on the SMs that are to stay free.
    b.kernel().setStartsEarly(s.freeSms == 0);
    const SweepPipeline pipeline(b, problem, sweep, tiling);
    b.syncBlock();
    roles.front().body = [&](Val warp) {
      b.when(
          inRange(warp - 2, blockLoaders), [&] { emitBlockLoader(pipeline, pass, warp - 2); },
          [&] {
            runOnePerWarp(b, warp,
                          {[&] { emitScheduler(pipeline, pass, s.cacheMegabytes); },
                           [&] { emitTileLoader(pipeline, pass); }});
          });
    };
    const bool readsAhead = consumerRegisters(problem, sweep, tiling) + 8 <= registersOfLast(roles);
    roles.back().body = [&](Val warp) {
      emitConsumer(pipeline, pass, s.pingPong, readsAhead, warp);
    };
    runRoles(b, roles);
  });
}

} // namespace treadle::templates
