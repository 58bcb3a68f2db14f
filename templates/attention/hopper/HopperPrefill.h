// Prefill by TMA and wgmma: a persistent kernel with specialised warps. Pipeline.h has its roles.
#pragma once

#include "templates/attention/parts/pipeline/Pipeline.h"

namespace treadle::templates {

struct HopperPrefill {
  using Problem = AttentionProblem;
  using Schedule = HopperSchedule;
  static constexpr std::string_view name = "hopper_prefill";
  static constexpr Field<Schedule> fields[] = {
      {"rows", &Schedule::rows},
      {"keys", &Schedule::keys},
      {"stages", &Schedule::stages},
      {"slack", &Schedule::slack},
      {"pack", &Schedule::pack},
      {"cache_mb", &Schedule::cacheMegabytes},
      {"q_buffers", &Schedule::queryBuffers},
      {"ping_pong", &Schedule::pingPong},
      {"overlap_tiles", &Schedule::overlapTiles},
      {"hopeful", &Schedule::speculative},
      {"stage_tables", &Schedule::stageTables},
      {"stage_pairs", &Schedule::stagePairs},
      {"free_sms", &Schedule::freeSms},
      {"split_blocks", &Schedule::splitBlocks},
      {"slice", &Schedule::slice},
  };

  static bool applies(const Problem &problem);
  static Schedule choose(const Problem &problem);
  static void check(const Problem &problem, const Schedule &s, Rules &rules);
  static Axes candidates(const Problem &problem, const Schedule &s);
  static Description describe(const Problem &problem, const Schedule &s);
  static void emit(const Problem &problem, const Schedule &s, Plan &plan);
};

/// A block for an 8-bit product with V has a multiple of this many.
inline constexpr int keysOfBytes = QuantizedCopies::stepColumns;

/// A schedule that names larger tiles, and not `stage_pairs`, must still fit.
HopperSchedule fitted(const AttentionProblem &problem, HopperSchedule s);

/// One warpgroup's 64 rows of every tile, with so many `registers` for each thread.
void emitConsumer(const Pipeline &pipeline, Val warp, int registers);

} // namespace treadle::templates
