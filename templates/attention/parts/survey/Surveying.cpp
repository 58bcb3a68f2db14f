// The launch that surveys a mask. Each lane judges a chunk by intervals, and its warp then
// evaluates, one after the other, the chunks that they leave undecided, unless the workspace still
// holds them from an earlier call.
#include "dialect/attn/Queries.h"
#include "templates/attention/parts/survey/MaskDigest.h"
#include "templates/attention/parts/survey/MaskSurvey.h"

#include <bit>

namespace treadle::templates {
namespace {

using attn::Coordinate;
using enum SurveyLayout::State;

constexpr int side = SurveyLayout::side;
constexpr int partlySeen = SomeSeen | SomeHidden;
constexpr int warps = 8;
constexpr Layout rowPerLane{tile::warpSize, 1, 1};

/// The values that depend on the query and not on the key, that terms of the key use, and that cost
/// more to compute again than to fetch from another lane.
std::vector<mlir::Value> costlyTermsOfQuery(mlir::Region &keep) {
  constexpr size_t mostCheapSteps = 5;
  const auto variations = attn::variationsIn(keep);
  const auto isByKey = [&](mlir::Value value) {
    return (variations.lookup(value) & attn::ByKey) != 0;
  };
  llvm::SetVector<mlir::Value> terms;
  for (mlir::Operation &op : keep.getOps())
    if (op.getNumResults() == 0 || isByKey(op.getResult(0)))
      for (const mlir::Value operand : op.getOperands())
        if (!isByKey(operand) && (variations.lookup(operand) & attn::ByQuery) != 0)
          terms.insert(operand);
  terms.remove_if([](mlir::Value term) {
    const auto slice = attn::sliceOf(term);
    return slice.size() <= mostCheapSteps && llvm::none_of(slice, llvm::IsaPred<attn::ReadOp>);
  });
  return {terms.begin(), terms.end()};
}

/// A shuffle of any scalar.
Val fromLane(KernelBuilder &b, Val value, Val lane) {
  if (value.type().isInteger(1))
    return b.shuffle(toI32(value), lane) != 0;
  if (value.type().isF64())
    return bitcast(b.shuffle(bitcast(value, b.i64Type()), lane), value.type());
  return b.shuffle(value, lane);
}

/// Of the 32 x 32 bits that a warp has in `word`.
Val transposed(KernelBuilder &b, Val word) {
  int low = 0xffff;
  for (int half = side / 2; half > 0; half /= 2, low ^= low << half) {
    const Val other = b.swap(word, half);
    word = select((b.lane() & half) == 0, (word & low) | (other & low) << half,
                  (word & ~low) | (other >> half & low));
  }
  return word;
}

/// One warp's part of a line: a chunk for each lane.
class WarpSurvey {
public:
  /// It is one of `count` warps, which take the chunks in turn so that each gets its share of a
  /// band.
  WarpSurvey(KernelBuilder &b, const SurveyLayout &layout, const Request &request, Val head,
             Val firstRow, Val warp, Val count)
      : b_(b), layout_(layout), problem_(layout.problem), request_(request), head_(head),
        firstRow_(firstRow), warp_(warp), count_(count),
        line_(layout.lineOf(b, bindingsOf(request), head, firstRow)) {}

  /// `stamp` is the place of the warp's digest, if it keeps one.
  void run(const TableRanges &tables, const std::optional<GlobalRows> &stamp) const {
    const Val own = chunkOf(b_.lane());
    const Val exists = own < ceilDiv(request_.kvLen, side);
    const GlobalRows place{b_.param64(layout_.states) + (line_ + own), exists, 1};
    const Val earlier = toI32(b_.element(
        b_.convert(b_.gather(place, b_.regs(byte(), side, 1, rowPerLane)), b_.f32Type())));
    Val state = stateByIntervals(select(exists, own, 0), tables);
    const Val isUndecided = exists && state == partlySeen;
    const Val undecided = b_.ballot(isUndecided);
    b_.when(undecided != 0, state, [&] {
      state = select(isUndecided, earlier, state);
      if (stamp)
        evaluateUnlessHeld(undecided, state, *stamp);
      else
        evaluate(undecided, state);
    });
    b_.scatter(b_.convert(b_.splat(toF32(state), side, 1, rowPerLane), byte()),
               {place.addresses, exists && state != earlier, 1});
  }

private:
  mlir::Type byte() const { return b_.ir().getI8Type(); }
  Val chunkOf(Val lane) const { return warp_ + lane * count_; }
  Val hasWords(Val chunk, Val state) const {
    return (state & partlySeen) == partlySeen &&
           line_ + chunk < b_.param32(layout_.chunksWithWords);
  }
  std::vector<Side> sidesWithWords() const {
    return AttentionProblem::isFor(problem_.op) ? std::vector{Side::Keys}
                                                : std::vector{Side::Keys, Side::Queries};
  }
  Val load(Val address, Val valid, mlir::Type type) const {
    return b_.element(b_.gather({address, valid, 1}, b_.regs(type, side, 1, rowPerLane)));
  }
  void store(Val value, Val address, Val valid) const {
    b_.scatter(b_.splat(value, side, 1, rowPerLane), {address, valid, 1});
  }
  /// Rows and keys past the end repeat the last, and so change no state.
  Val rowAt(Val index) const { return min(firstRow_ + index, request_.qLen - 1); }
  Val keyAt(Val chunk, Val index) const { return min(chunk * side + index, request_.kvLen - 1); }
  Bindings bindingsAt(Val index) const {
    return QueryTile{request_, head_, b_.i32(0), b_.i32(0), 1}
        .rows(problem_, rowAt(index))
        .bindings;
  }
  Bindings bindingsOfKey(Val chunk) const {
    Bindings bindings = bindingsAt(0);
    bindings.coordinates.erase(Coordinate::QRow);
    bindings.coordinates.erase(Coordinate::QPos);
    bindings.coordinates[Coordinate::KPos] = keyAt(chunk, b_.lane());
    return bindings;
  }

  Val stateByIntervals(Val chunk, const TableRanges &tables) const {
    const Expression bounds(b_, problem_.op.getBounds());
    if (bounds.empty())
      return b_.i32(partlySeen);
    Bindings box = boxOf(request_, {head_, head_}, {firstRow_, rowAt(side - 1)});
    box.coordinates[Coordinate::KHead] = head_ / problem_.groupSize();
    box.ranges[Coordinate::KPos] = {chunk * side, keyAt(chunk, side - 1)};
    box.tableRanges = &tables;
    const std::vector<Val> verdict = bounds.evaluateAll(box);
    return select(verdict[1], SomeSeen | EachKeySeen,
                  select(verdict[0], partlySeen, b_.i32(SomeHidden)));
  }

  /// Lane i has the terms of query i in `ofQuery`. It takes key i, and gets a bit for each query.
  Val bitsOfKey(Val chunk, const Expression &ofQuery) const {
    constexpr int stepsInFlight = 256;
    mlir::Region &keep = problem_.op.getKeep();
    Expression hoisted(b_, keep);
    hoisted.hoist(bindingsOfKey(chunk));

    const std::vector<mlir::Value> fetched = costlyTermsOfQuery(keep);
    const int unrolled = static_cast<int>(
        std::bit_floor<unsigned>(std::clamp(stepsInFlight / (stepsByKey(keep) + 1), 1, 8)));
    Val word = b_.i32(0);
    b_.forRange(0, b_.i32(side), unrolled, word, [&](Val first) {
      Val bits = b_.i32(0);
      for (int i = 0; i < unrolled; ++i) {
        Expression ofPair = hoisted;
        for (const mlir::Value term : fetched)
          ofPair.assume(term, fromLane(b_, ofQuery.hoisted(term), first + i));
        bits =
            select(ofPair.evaluate(ofPair.result(0), bindingsAt(first + i)), bits | 1 << i, bits);
      }
      word = word | bits << first;
    });
    b_.keepRolled();
    return word;
  }

  /// Stores its words, and gives its state.
  Val evaluateChunk(Val chunk, const Expression &ofQuery) const {
    const Val word = bitsOfKey(chunk, ofQuery);
    const Val seenKeys = b_.ballot(word != 0);
    const Val state = toI32(seenKeys != 0) * SomeSeen |
                      toI32(b_.ballot(word != -1) != 0) * SomeHidden |
                      toI32(seenKeys == -1) * EachKeySeen;
    b_.when(hasWords(chunk, state), [&] {
      for (const Side bits : sidesWithWords())
        store(bits == Side::Keys ? transposed(b_, word) : word,
              layout_.wordAt(b_, bits, line_ + chunk, b_.lane()), b_.boolean(true));
    });
    return state;
  }

  /// The chunks of some `lanes`, at least one.
  void evaluate(Val lanes, Val &state) const {
    Expression ofQuery(b_, problem_.op.getKeep());
    ofQuery.hoist(bindingsAt(b_.lane()));
    b_.doWhile({state, lanes}, [&] {
      const Val lane = 31 - leadingZeros(lanes);
      state = select(b_.lane() == lane, evaluateChunk(chunkOf(lane), ofQuery), state);
      lanes = lanes ^ 1 << lane;
      return lanes != 0;
    });
    b_.keepRolled();
  }

  /// Of which pairs those chunks have, of the mask's inputs there, and of their states and words.
  Val digestOf(Val lanes, Val state) const {
    constexpr int chunksInFlight = 4;
    MaskDigest digest(b_, problem_);
    for (const Val &value :
         {lanes, state, rowAt(b_.lane()), chunkOf(b_.lane()), keyAt(chunkOf(b_.lane()), side - 1)})
      digest.add(value);
    digest.addInputsOfQuery(bindingsAt(b_.lane()));
    const Val withWords = lanes & b_.ballot(hasWords(chunkOf(b_.lane()), state));
    digest.add(withWords);
    Val left = digest.hasInputsOfKey() ? lanes : withWords;
    b_.loop(
        {left, digest.variables()}, [&] { return left != 0; },
        [&] {
          for (int i = 0; i < chunksInFlight; ++i) {
            const Val lane = 31 - leadingZeros(left | 1), chunk = chunkOf(lane);
            for (const Side bits : sidesWithWords())
              digest.add(load(layout_.wordAt(b_, bits, line_ + chunk, b_.lane()),
                              ((left & withWords) >> lane & 1) != 0, b_.i32Type()));
            digest.addInputsOfKey(bindingsOfKey(chunk));
            left = left & ((1 << lane) - 1);
          }
        });
    b_.keepRolled();
    return digest.finish();
  }

  /// `state` starts as the workspace has it. One copy of the digest's code both checks and stamps.
  void evaluateUnlessHeld(Val lanes, Val &state, const GlobalRows &stamp) const {
    const Val earlier = load(stamp.addresses, stamp.valid, b_.i64Type());
    Val digest = earlier, isFresh = b_.boolean(false);
    b_.loop(
        {state, digest, isFresh},
        [&] {
          digest = digestOf(lanes, state);
          return !isFresh && b_.ballot(!stamp.valid || digest != earlier) != 0;
        },
        [&] {
          evaluate(lanes, state);
          isFresh = b_.boolean(true);
        });
    b_.keepRolled();
    store(digest, stamp.addresses, stamp.valid && isFresh && b_.lane() == 0);
  }

  KernelBuilder &b_;
  const SurveyLayout &layout_;
  const AttentionProblem &problem_;
  Request request_;
  Val head_, firstRow_, warp_, count_, line_;
};

} // namespace

void emitMaskSurvey(Plan &plan, const AttentionProblem &problem, const TableRanges &tables) {
  if (!problem.surveysMask())
    return;
  const SurveyLayout layout(plan, problem);
  const int headSets = problem.q.heads / layout.sharingHeads;
  const Formula blocksPerLine = ceilDiv(layout.width, warps * tile::warpSize);
  const Formula blocks = layout.lines * headSets * blocksPerLine;
  KernelBuilder b(plan, problem.op.getName().str() + "_survey", warps * tile::warpSize, 1, blocks);
  b.kernel().setStartsEarly(problem.target.isHopper);
  std::optional<GlobalRows> stamp;
  if (problem.common.surveysAfresh == 0 && MaskDigest::canCover(problem)) {
    // There is room for as many blocks as whole lines of the largest survey take.
    const Formula stamped = min(blocks, problem.common.surveyMegabytes * 512);
    stamp = {b.param64(plan.spareWorkspace("digests of the mask", stamped * warps * 8)) +
                 toI64(b.blockId() * warps + b.warp()) * 8,
             b.blockId() < b.param32(stamped), 1};
  }
  const Val part = b.blockId() % b.param32(blocksPerLine);
  const Val line = b.blockId() / b.param32(blocksPerLine);
  const Val number = line / headSets;
  const auto survey = [&](const Request &request, Val index) {
    const Val parts = ceilDiv(ceilDiv(request.kvLen, side), warps * tile::warpSize);
    b.when(part < parts, [&] {
      WarpSurvey(b, layout, request, line % headSets * layout.sharingHeads, index * side,
                 part * warps + b.warp(), parts * warps)
          .run(tables, stamp);
    });
  };
  if (!problem.q.isRagged()) {
    const Val height = b.param32(ceilDiv(problem.q.rowCount(), side));
    return survey(Request::load(b, problem, number / height), number % height);
  }
  const auto heightOf = [](const Request &request) { return ceilDiv(request.qLen, side); };
  WorkLine lines(b, problem, [&](const Request &each) { return WorkLine::Work{heightOf(each)}; });
  b.when(number < lines.total(), lines.variables(), [&] {
    lines.skipTo(number);
    const WorkLine::Place place = lines.find(number);
    const Request request = Request::load(b, problem, place.request);
    survey(request, heightOf(request) - place.remaining);
  });
}

} // namespace treadle::templates
