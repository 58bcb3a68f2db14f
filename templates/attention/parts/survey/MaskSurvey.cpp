#include "templates/attention/parts/survey/MaskSurvey.h"

namespace treadle::templates {
namespace {

using attn::Coordinate;
using enum SurveyLayout::State;

constexpr int side = SurveyLayout::side;
constexpr Layout wordLayout{fragment.threads, fragment.lanes, 1};

Formula distinctRequests(const AttentionProblem &problem) {
  if (problem.k.storage != attn::Storage::Dense || problem.maskUses(Coordinate::Request))
    return problem.batch();
  return select(TensorArgument("kv_lens").given(), problem.batch(), min(problem.batch(), 1));
}

} // namespace

SurveyLayout::SurveyLayout(Plan &plan, const AttentionProblem &problem)
    : problem(problem), sharingHeads(problem.maskUses(Coordinate::QHead)   ? 1
                                     : problem.maskUses(Coordinate::KHead) ? problem.groupSize()
                                                                           : problem.q.heads),
      requests(distinctRequests(problem)),
      width(max(ceilDiv(problem.mostKeys(), 4 * side), 1) * 4) {
  const int64_t bytes = int64_t{problem.common.surveyMegabytes} << 20;
  const Formula tokens = problem.q.rowCount();
  const Formula wanted =
      problem.q.isRagged() ? tokens / side + problem.batch() : requests * ceilDiv(tokens, side);
  const Formula chunksOfEach = width * (problem.q.heads / sharingHeads);
  lines = select(wanted <= bytes / 8 / chunksOfEach, wanted, 0);
  // The minimum changes no value, and lets `workspaceBound` see a limit.
  const Formula chunks = min(lines * chunksOfEach, bytes / 8);
  chunksWithWords = min(chunks, bytes / wordsBytes);
  states = plan.spareWorkspace("states of the mask", chunks);
  keyBits = plan.spareWorkspace("bits of the mask", chunksWithWords * wordsBytes);
  if (!AttentionProblem::isFor(problem.op))
    queryBits = plan.spareWorkspace("transposed bits of the mask", chunksWithWords * wordsBytes);
}

Val SurveyLayout::lineOf(KernelBuilder &b, const Bindings &request, Val head, Val row) const {
  const auto at = [&](Coordinate which) { return request.coordinates.at(which); };
  const Formula tokens = problem.q.rowCount();
  Val line = row / side;
  if (problem.q.isRagged()) {
    // Requests may lie in any order. No two whole runs of 32 rows start within the same 32 tokens,
    // and the rest of each request has a line after theirs.
    line = select(line < at(Coordinate::QLen) / side, at(Coordinate::QStart) / side + line,
                  b.param32(tokens / side) + at(Coordinate::Request));
  } else {
    line = line +
           min(at(Coordinate::Request), b.param32(requests) - 1) * b.param32(ceilDiv(tokens, side));
  }
  if (sharingHeads != problem.q.heads)
    line = line * (problem.q.heads / sharingHeads) + head / sharingHeads;
  return line * b.param32(width);
}

Val SurveyLayout::wordAt(KernelBuilder &b, Side bits, Val chunk, Val token) const {
  return b.param64(bits == Side::Keys ? keyBits : queryBits) + toI64(chunk) * wordsBytes +
         token % side * 4;
}

Val MaskSurvey::stateOf(Val chunk, Val valid) const {
  return b_.read(b_.param64(layout_.states) + chunk, valid, b_.ir().getI8Type(), b_.i32Type());
}

std::pair<Val, Val> MaskSurvey::judge(const Bindings &box) const {
  constexpr int linesInFlight = 4;
  const auto &rows = box.ranges.at(Coordinate::QRow), &keys = box.ranges.at(Coordinate::KPos);
  const Val first = keys.first / side, last = keys.second / side;
  const Val lastRow = rows.second;
  // Each load has the states of four neighbouring chunks.
  Val states = b_.i32(0);
  const auto includeFour = [&](Val head, Val chunk) {
    const Val within =
        b_.i32(-1) << max(first - chunk, 0) * 8 & b_.i32(-1) >> max(chunk + 3 - last, 0) * 8;
    b_.forRange(rows.first & -side, lastRow + 1, linesInFlight * side, states, [&](Val row) {
      for (int i = 0; i < linesInFlight; ++i) {
        const Val line = layout_.lineOf(b_, box, head, row + i * side);
        states = states | (within & b_.read(b_.param64(layout_.states) + (line + chunk),
                                            row + i * side <= lastRow, b_.i32Type(), b_.i32Type()));
      }
    });
    b_.keepRolled();
  };
  const auto includeHead = [&](Val head) {
    b_.forRange(first & -4, last + 1, 4, states, [&](Val chunk) { includeFour(head, chunk); });
    b_.keepRolled();
  };
  const auto &heads = box.ranges.at(Coordinate::QHead);
  if (layout_.sharingHeads == 1) {
    b_.forRange(heads.first, heads.second + 1, 1, states, includeHead);
    b_.keepRolled();
  } else {
    includeHead(heads.first);
  }
  constexpr int eachByte = 0x01010101;
  return {(states & SomeSeen * eachByte) != 0, (states & SomeHidden * eachByte) == 0};
}

Val MaskSurvey::showsAllSeen(const QueryTile &tile, Val firstKey, int count) const {
  // Four lanes share a chunk of keys. They try the queries on both diagonals, and the tile's own.
  const Request &request = tile.request;
  const Val attempt = b_.lane() % 4, key = (firstKey & -side) + b_.lane() / 4 * side;
  const Val row = select(attempt < 2, key - attempt * (request.kvLen - request.qLen),
                         tile.firstToken + (attempt - 2) * side);
  const Val isAsked = key < min(firstKey + count, request.kvLen);
  const Val line =
      layout_.lineOf(b_, bindingsOf(request), tile.firstHead, clamp(row, 0, request.qLen - 1));
  const Val state = stateOf(line + key / side, isAsked && request.qLen > 0 && exists());
  const Val found = b_.ballot(!isAsked || (state & EachKeySeen) != 0);
  return b_.ballot((found >> (b_.lane() & -4) & 15) == 0) == 0;
}

Val MaskSurvey::noWords(int rows, int columns) const {
  return b_.splat(0, rows, roundUp(ceilDiv(columns, side), wordLayout.lanes), wordLayout);
}

Val MaskSurvey::words(const Bindings &bindings, const std::map<Coordinate, Val> &firsts, int rows,
                      int columns) const {
  const auto at = [&](Coordinate which) { return bindings.coordinates.at(which); };
  const bool ofKeys = firsts.contains(Coordinate::KPos);
  const Val first = firsts.at(ofKeys ? Coordinate::KPos : Coordinate::QRow);
  Val words = noWords(rows, columns);
  const Val offsets =
      min(b_.columnIndices(0, words.regs().getColumns(), wordLayout), ceilDiv(columns, side) - 1) *
      side;
  const auto chunkAt = [&](Val column) {
    const Val row = clamp(ofKeys ? at(Coordinate::QRow) : column, 0, at(Coordinate::QLen) - 1);
    const Val key = clamp(ofKeys ? column : at(Coordinate::KPos), 0, at(Coordinate::KvLen) - 1);
    return layout_.lineOf(b_, bindings, at(Coordinate::QHead), row) + key / side;
  };
  // Columns that do not start with a chunk take their bits from two.
  std::vector<Val> chunks{b_.map([&] { return chunkAt(first + offsets); })};
  if (columns % side != 0)
    chunks.push_back(b_.map([&] { return chunkAt(first + offsets + side); }));
  Val lacksWords = at(Coordinate::QLen) == 0;
  for (const Val &chunk : chunks)
    lacksWords = lacksWords || b_.any(!inRange(chunk, b_.param32(layout_.chunksWithWords)));

  const auto wordOf = [&](Val chunk) {
    // The load of the word does not wait for the state.
    const Val address = layout_.wordAt(b_, ofKeys ? Side::Keys : Side::Queries, chunk,
                                       at(ofKeys ? Coordinate::QRow : Coordinate::KPos));
    const Val word = b_.read(address, b_.boolean(true), b_.i32Type(), b_.i32Type());
    const Val state = stateOf(chunk, b_.boolean(true));
    return select((state & SomeHidden) == 0, -1, select((state & SomeSeen) == 0, 0, word));
  };
  b_.when(
      lacksWords, words, [&] { words = evaluateWords(bindings, firsts, offsets, words); },
      [&] {
        words = b_.map([&] {
          const Val low = wordOf(chunks.front()), skew = first % side;
          return chunks.size() == 1 ? low : low >> skew | wordOf(chunks.back()) << 1 << (31 - skew);
        });
      });
  return words;
}

Val MaskSurvey::evaluateWords(Bindings bindings, const std::map<Coordinate, Val> &firsts,
                              Val offsets, Val words) const {
  const Expression keep(b_, layout_.problem.op.getKeep());
  b_.forRange(0, b_.i32(side), 1, words, [&](Val bit) {
    for (const auto &[which, first] : firsts)
      bindings.coordinates[which] = offsets + (first + bit);
    words = b_.map([&] { return words | toI32(keep.evaluate(bindings)) << bit; });
  });
  b_.keepRolled();
  return words;
}

} // namespace treadle::templates
