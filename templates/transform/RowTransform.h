// The template for attn.transform. It streams: every element is read once and written once.
//
// A block works on one token. Each of its warps takes some heads of one assignment and issues all
// its loads at once. Meanwhile one more warp computes the token's cosines and sines for them all.
#pragma once

#include "dialect/attn/Attn.h"
#include "templates/Template.h"

namespace treadle::templates {

struct TransformSchedule {
  /// How many elements a thread aims to have in flight.
  int elements = 32;
  /// The most warps of a block that move rows. A token that needs more takes several blocks.
  int warps = 8;
  int blocksPerSm = 1;
};

struct TransformProblem {
  using Op = attn::TransformOp;
  static bool isFor(mlir::Operation *kernel) { return mlir::isa<Op>(kernel); }
  explicit TransformProblem(const Job &job)
      : op(mlir::cast<Op>(job.kernel)), target(job.target), aligned(job.aligned),
        deterministic(job.deterministic) {}

  mutable Op op;
  const Target &target;
  bool aligned, deterministic;
};

struct RowTransform {
  using Problem = TransformProblem;
  using Schedule = TransformSchedule;
  static constexpr std::string_view name = "row_transform";
  static constexpr Field<Schedule> fields[] = {
      {"transform.elements", &Schedule::elements},
      {"transform.warps", &Schedule::warps},
      {"transform.blocks_per_sm", &Schedule::blocksPerSm},
  };

  static bool applies(const Problem &problem);
  static Schedule choose(const Problem &problem);
  static void check(const Problem &problem, const Schedule &s, Rules &rules);
  static Axes candidates(const Problem &problem, const Schedule &s);
  static Description describe(const Problem &problem, const Schedule &s);
  static void emit(const Problem &problem, const Schedule &s, Plan &plan);
};

} // namespace treadle::templates
