// A mask that intervals judge badly, or that is costly, is evaluated by a launch of its own, once
// for all heads and requests that it cannot tell apart. The other launches read the outcome.
//
// Pairs are cut into chunks of 32 queries and 32 keys. Each chunk has a byte for its state, and one
// that is partly hidden also has a word of bits for each query; in a backward pass, for each key
// too.
#pragma once

#include "templates/attention/parts/QueryTile.h"
#include "templates/regions/TableRanges.h"

namespace treadle::templates {

/// Whether the built-in schedule has a survey.
bool isWorthSurveying(const AttentionProblem &problem);

/// Adds the launch to `plan`, if the problem has one.
void emitMaskSurvey(Plan &plan, const AttentionProblem &problem, const TableRanges &tables);

/// Where the survey lies in the workspace. The chunks of 32 queries make a line.
struct SurveyLayout {
  static constexpr int side = tile::warpSize;
  static constexpr int wordsBytes = 4 * side;
  static constexpr int mostMegabytes = 4096;
  enum State : uint8_t { SomeSeen = 1, SomeHidden = 2, EachKeySeen = 4 };

  SurveyLayout(Plan &plan, const AttentionProblem &problem);

  /// The number of a line's first chunk. Of `request`, only its own coordinates are used.
  Val lineOf(KernelBuilder &b, const Bindings &request, Val head, Val row) const;
  /// Of the words that have a bit for each token of this side.
  Val wordAt(KernelBuilder &b, Side bits, Val chunk, Val token) const;

  const AttentionProblem &problem;
  /// Neighbouring query heads that share a line.
  int sharingHeads;
  /// Of dense queries: 1 if all requests share their lines.
  Formula requests;
  /// The lines of each set of heads, or 0 in a call that is too large for a survey.
  Formula lines = 0;
  /// The chunks in a line. It is a multiple of 4.
  Formula width;
  /// The first so many chunks have room for their words.
  Formula chunksWithWords = 0;
  Formula states = 0, keyBits = 0, queryBits = 0;
};

class MaskSurvey {
public:
  MaskSurvey(KernelBuilder &b, const AttentionProblem &problem)
      : b_(b), layout_(b.plan(), problem) {}

  Val exists() const { return b_.param32(layout_.lines) != 0; }
  /// Whether `keep` may hold somewhere in a box within a request, and whether it holds everywhere.
  /// Each thread has a box of its own. Only if the survey exists.
  std::pair<Val, Val> judge(const Bindings &box) const;
  /// Whether a warp's quick search shows that some query sees each of `count` keys, at most 256.
  /// `firstKey` is a multiple of `count`.
  Val showsAllSeen(const QueryTile &tile, Val firstKey, int count) const;

  /// Words of zeros, in the shape that `words` gives.
  Val noWords(int rows, int columns) const;
  /// `keep` for a fragment, as `unpackBits` takes it. `bindings` has the coordinates of its rows,
  /// and `firsts` those that count columns, at the first one, which is a multiple of `columns`.
  /// Pairs outside the request get any bits.
  Val words(const Bindings &bindings, const std::map<attn::Coordinate, Val> &firsts, int rows,
            int columns) const;

private:
  Val stateOf(Val chunk, Val valid) const;
  /// For chunks that have no room for their words.
  Val evaluateWords(Bindings bindings, const std::map<attn::Coordinate, Val> &firsts, Val offsets,
                    Val words) const;

  KernelBuilder &b_;
  SurveyLayout layout_;
};

} // namespace treadle::templates
