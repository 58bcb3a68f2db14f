#include "templates/attention/WarpAttention.h"

#include "templates/attention/Templates.h"

#include <numeric>

namespace treadle {
namespace {

/// Eight lanes move the 128 bytes of a panel's row.
constexpr int copyLanes = 8;

int valueColumns(const AttentionProblem &problem, const WarpTiling &schedule) {
  return channelsPerWarp(problem, schedule) * schedule.valueWarps;
}

int keyColumns(const AttentionProblem &problem, const WarpTiling &schedule) {
  return std::max(problem.k.paddedDim(),
                  problem.valuesInKeys() ? valueColumns(problem, schedule) : 0);
}

/// The layout in which tile.mma reads or writes beside an operand of this type.
Layout fragmentBeside(const HeadsTensor &operand) {
  return {fragment.threads, fragment.lanes, operand.elementBytes() == 1 ? 4 : 2};
}

} // namespace

int channelsPerWarp(const AttentionProblem &problem, const WarpTiling &schedule) {
  if (schedule.valueWarps == 1)
    return problem.v.paddedDim();
  return roundUp(ceilDiv(problem.v.dim, schedule.valueWarps),
                 tile::panelWidthBytes / problem.v.elementBytes());
}

int sharedBytes(const AttentionProblem &problem, const WarpTiling &schedule) {
  int stage = sharedBytesOf(schedule.keys, keyColumns(problem, schedule), problem.k.elementBytes());
  if (!problem.valuesInKeys())
    stage +=
        sharedBytesOf(schedule.keys, valueColumns(problem, schedule), problem.v.elementBytes());
  return sharedBytesOf(schedule.rows, problem.q.dim, 2) + schedule.stages * stage;
}

WarpAttention::WarpAttention(KernelBuilder &b, const AttentionProblem &problem,
                             const WarpTiling &schedule)
    : b_(b), problem_(problem), schedule_(schedule), warpRows_(schedule.rows / schedule.rowWarps),
      q_(b.alloc(problem.operandType, schedule.rows, problem.q.paddedDim())),
      k_(b.alloc(problem.k.element, schedule.keys, keyColumns(problem, schedule), schedule.stages)),
      v_(problem.valuesInKeys() ? k_
                                : b.alloc(problem.v.element, schedule.keys,
                                          valueColumns(problem, schedule), schedule.stages)) {
  const Val warp = b.warp();
  firstRow_ = warp % schedule.rowWarps * warpRows_;
  keyWarp_ = warp / schedule.rowWarps % schedule.keyWarps;
  firstChannel_ = warp / (schedule.rowWarps * schedule.keyWarps) % schedule.valueWarps *
                  channelsPerWarp(problem, schedule);
}

QueryRows WarpAttention::rowsOf(const QueryTile &tile) {
  return tile.rows(problem_, b_.rowIndices(firstRow_, warpRows_, fragment));
}

Layout WarpAttention::copyLayout(Val target) {
  return {std::gcd(b_.threads(), target.shared().getRows() * copyLanes), copyLanes,
          16 / tile::bytesOf(target.shared().getElement())};
}

void WarpAttention::asTeam(Layout layout, KernelBuilder::Body body) {
  b_.when(layout.threads == b_.threads() ? b_.boolean(true) : b_.threadId() < layout.threads, body);
}

/// Fills `target` through registers, a few rows at a time so that the code stays small. `pass` gets
/// their indices, their part of the target, and the layout.
void WarpAttention::forEachPass(Val target, llvm::function_ref<void(Val, Val, Layout)> pass) {
  const Layout layout = copyLayout(target);
  asTeam(layout, [&] {
    b_.forRange(0, b_.i32(target.shared().getRows()), layout.rowStep(), {}, [&](Val first) {
      pass(b_.rowIndices(first, layout.rowStep(), layout),
           b_.viewRows(target, first, layout.rowStep()), layout);
    });
  });
}

void WarpAttention::loadQuery(const QueryTile &tile) {
  if (!problem_.copiesQuery()) {
    computeQuery(tile);
    return;
  }
  const Layout layout = copyLayout(q_);
  asTeam(layout, [&] {
    const QueryRows rows = tile.rows(problem_, b_.rowIndices(0, schedule_.rows, layout));
    b_.copyRows(tile.in(b_, problem_, problem_.q, rows), q_);
  });
}

void WarpAttention::computeQuery(const QueryTile &tile) {
  const HeadsTensor &q = problem_.q;
  const Expression query(b_, problem_.op.getQuery());
  forEachPass(q_, [&](Val indices, Val target, Layout layout) {
    const QueryRows rows = tile.rows(problem_, indices);
    const GlobalRows source = tile.in(b_, problem_, q, rows);
    const int columns = roundUp(q.dim, layout.columnStep());
    const tile::RegsType type = b_.regs(q.element, layout.rowStep(), columns, layout);
    if (query.empty()) {
      b_.store(b_.convert(b_.gather(source, type), problem_.operandType), target);
      return;
    }
    Bindings bindings = rows.bindings;
    bindings.queryElement = [&](Val channel) {
      return b_.read(source.addresses + channel * source.step.value_or(q.elementBytes()),
                     source.valid && inRange(channel, q.dim), q.element, b_.f32Type());
    };
    b_.forRange(0, b_.i32(columns), layout.columnStep(), {}, [&](Val first) {
      const Val channels = b_.columnIndices(first, layout.columnStep(), layout);
      bindings.coordinates[attn::Coordinate::Channel] = channels;
      const Val elements = b_.map(
          [&] { return select(source.valid && channels < q.dim, query.evaluate(bindings), 0); });
      b_.store(b_.convert(elements, problem_.operandType),
               b_.viewColumns(target, first, layout.columnStep()));
    });
  });
}

std::function<void(Val)> WarpAttention::prepareKeys(const QueryTile &tile, KeyBlock block) {
  const Request &request = tile.request;
  const Val firstKey = select(block.exists(), block.index() * schedule_.keys, request.kvLen);
  const auto locate = [=, this](const HeadsTensor &tensor, Val key, Val outer) {
    const Val row = tensor.isPaged() ? key % problem_.pageSize : request.kvStart + key;
    return problem_.rows(b_, tensor, outer, row, tile.kvHead(problem_), key < request.kvLen);
  };
  std::vector<std::pair<const HeadsTensor *, Val>> buffers{{&problem_.k, k_}};
  if (!problem_.valuesInKeys())
    buffers.emplace_back(&problem_.v, v_);

  if (!problem_.aligned)
    return [=, this](Val slot) {
      for (const auto &[tensor, buffer] : buffers)
        forEachPass(b_.slot(buffer, slot), [&](Val indices, Val target, Layout layout) {
          const Val key = firstKey + indices;
          const int columns = roundUp(target.shared().getColumns(), layout.columnStep());
          b_.store(
              b_.gather(locate(*tensor, key, outerIndexOfKey(b_, problem_, request.index, key)),
                        b_.regs(tensor->element, layout.rowStep(), columns, layout)),
              target);
        });
    };

  const Layout layout = copyLayout(k_);
  const Val key = b_.rowIndices(firstKey, schedule_.keys, layout);
  const Val outer = outerIndexOfKey(b_, problem_, request.index, key);
  return [=, this](Val slot) {
    asTeam(layout, [&] {
      for (const auto &[tensor, buffer] : buffers)
        b_.copyRows(locate(*tensor, key, outer), b_.slot(buffer, slot));
    });
  };
}

Partial WarpAttention::attend(const QueryTile &tile, KeyBlockWalk &walk) {
  const int stages = schedule_.stages;
  const int warpKeys = schedule_.keys / schedule_.keyWarps;
  const int channels = channelsPerWarp(problem_, schedule_);
  loadQuery(tile);
  const Scoring scoring(b_, problem_, rowsOf(tile));
  Softmax softmax(b_, warpRows_, schedule_.slack);
  Val values = b_.splat(0.0, warpRows_, channels, fragmentBeside(problem_.v));

  const auto attendBlock = [&](KeyBlock block, Val slot) {
    const auto share = [&](Val buffer, Val first, int columns) {
      return b_.viewColumns(b_.viewRows(b_.slot(buffer, slot), keyWarp_ * warpKeys, warpKeys),
                            first, columns);
    };
    const Val query = b_.load(b_.viewRows(q_, firstRow_, warpRows_), fragmentBeside(problem_.k));
    const Val dots = b_.mmaTransposed(query, share(k_, 0, problem_.k.paddedDim()));
    const Val firstKey = block.index() * schedule_.keys + keyWarp_ * warpKeys;
    const Val weights = softmax.weigh(scoring.scores(dots, firstKey, block.masked()), scoring);
    values = softmax.rescale(values);
    values = b_.mma(b_.convert(weights, problem_.operandType), share(v_, firstChannel_, channels),
                    values);
  };

  // Each round starts to load one block and works on the oldest in flight, if there is one yet.
  std::vector<Val> inFlight(stages - 1, b_.i32(-1));
  Val slot = b_.i32(0);
  b_.doWhile({walk.variables(), inFlight, slot, softmax.variables(), values}, [&] {
    const KeyBlock next = walk.next();
    const auto copyKeys = prepareKeys(tile, next);
    b_.copyWait(stages - 2);
    b_.syncBlock();
    copyKeys(slot);
    b_.copyCommit();
    slot = select(slot == stages - 1, 0, slot + 1);

    const KeyBlock oldest{inFlight.front()};
    b_.when(oldest.exists(), {softmax.variables(), values}, [&] { attendBlock(oldest, slot); });
    std::shift_left(inFlight.begin(), inFlight.end(), 1);
    inFlight.back() = next.word;
    Val more = b_.boolean(false);
    for (const Val word : inFlight)
      more = more || KeyBlock{word}.exists();
    return more;
  });
  b_.copyWait(0);
  b_.syncBlock();
  return softmax.finish(values, scoring);
}

} // namespace treadle
