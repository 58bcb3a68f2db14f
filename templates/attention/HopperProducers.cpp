#include "templates/attention/HopperPipeline.h"
#include "templates/attention/PrefillTiles.h"
#include "templates/attention/Templates.h"

#include <numeric>

namespace treadle {
namespace {

TensorMapRecipe queryMap(const HeadsTensor &q, const HopperSchedule &schedule) {
  return {.address = q.address(),
          .extents = {std::to_string(q.dim), std::to_string(q.heads), q.rowCount(), q.outerCount()},
          .strides = {q.headStride(), q.rowStride(), q.outerStride()},
          .box = {panelColumns, schedule.pack, schedule.rows / schedule.pack, 1}};
}

TensorMapRecipe keyMap(const HeadsTensor &tensor, int rows) {
  return {.elementBytes = tensor.elementBytes(),
          .address = tensor.address(),
          .extents = {std::to_string(tensor.dim), tensor.rowCount(), std::to_string(tensor.heads),
                      tensor.outerCount()},
          .strides = {tensor.rowStride(), tensor.headStride(), tensor.outerStride()},
          .box = {tile::panelWidthBytes / tensor.elementBytes(), rows, 1, 1}};
}

/// What the scheduler tells the other producers.
struct BlockMessage {
  KeyBlock block;
  Val request, kvHead, kvStart, kvLen;

  std::vector<Val> words() const { return {block.word, request, kvHead, kvStart, kvLen}; }
  static BlockMessage receive(const HopperPipeline &pipeline, Val step) {
    KernelBuilder &b = pipeline.b;
    // ptxas keeps coordinates in uniform registers only if it knows that these are uniform.
    std::vector<Val> words = b.wait(pipeline.blocks, step);
    for (Val &word : words)
      word = b.shuffle(word, 0);
    b.release(pipeline.blocks, step, tile::warpSize);
    return {{words[0]}, words[1], words[2], words[3], words[4]};
  }
};

/// The warp that loads K, or the one that loads V.
class Loader {
public:
  Loader(const HopperPipeline &pipeline, const Stream &stream)
      : p_(pipeline), b_(pipeline.b), schedule_(pipeline.schedule), stream_(stream),
        tensor_(stream.tensor), buffer_(stream.landing), ring_(stream.landed),
        rows_(boxRows(pipeline.problem, schedule_)),
        boxes_(schedule_.keys / schedule_.cluster / rows_),
        firstOwn_(b_.blockId() % schedule_.cluster * (boxes_ * rows_)),
        map_(b_.tensorMap(keyMap(tensor_, rows_))), step_(b_.i32(0)), tailStep_(b_.i32(0)) {}

  void loadKeys() {
    forEachBlock([&](const BlockMessage &message, Val outer) {
      b_.commit(ring_, step_, buffer_.shared().bytes(), message.block.word);
      copy(message, outer, ring_, step_);
    });
    passEmptySlots();
    finish();
  }

  /// Slots past a request's end may hold NaN. In K the mask hides them, but in V 0 x NaN is NaN.
  /// So a box that has some is loaded on a ring of this warp's own, and cleared before it is shown.
  void loadValues() {
    passEmptySlots();
    forEachBlock([&](const BlockMessage &message, Val outer) {
      const Val live = message.kvLen - message.block.index() * schedule_.keys;
      // TMA gives zeros for rows past the tensor's end.
      const Val endsEarly = tensor_.isPaged()
                                ? b_.boolean(true)
                                : message.kvStart + message.kvLen < b_.param32(tensor_.rowCount());
      const auto load = [&](Val ring, Val step) {
        b_.commit(ring, step, buffer_.shared().bytes(), messageOn(ring, message.block));
        copy(message, outer, ring, step);
      };
      b_.when(
          live < schedule_.keys && live % rows_ != 0 && endsEarly, tailStep_,
          [&] {
            load(p_.tails, tailStep_);
            b_.wait(p_.tails, tailStep_);
            clearRows(live, ceilDiv(live, rows_) * rows_);
            b_.commit(ring_, step_, 0, messageOn(ring_, message.block));
            tailStep_ = tailStep_ + 1;
          },
          [&] { load(ring_, step_); });
    });
    finish();
  }

private:
  /// `fill` gets a free slot, and in each lane one box's index on the outer axis.
  void forEachBlock(llvm::function_ref<void(const BlockMessage &, Val)> fill) {
    const Val firstStep = step_;
    b_.doWhile({step_, tailStep_}, [&] {
      const BlockMessage message = BlockMessage::receive(p_, step_ - firstStep);
      b_.when(message.block.exists(), {step_, tailStep_}, [&] {
        const Val key = firstKey(message) + b_.lane() % boxes_ * rows_;
        // A box past the request's end is aimed outside the tensor, and arrives as zeros.
        const Val outer = select(key < message.kvLen,
                                 PageLookup(b_, p_.problem, message.request, key).outer(), -1);
        b_.acquire(ring_, step_);
        fill(message, outer);
        step_ = step_ + 1;
      });
      return message.block.exists();
    });
  }

  void passEmptySlots() {
    if (stream_.isWidened())
      return;
    p_.passEmptySlots(stream_, step_);
    step_ = step_ + p_.emptySteps();
  }

  void finish() {
    // The other blocks' releases land in this block's shared memory, so it has to outlast them.
    if (schedule_.cluster > 1)
      for (int slot = 0; slot < schedule_.stages; ++slot)
        b_.acquire(ring_, step_ + slot);
    if (stream_.isWidened()) {
      b_.acquire(ring_, step_);
      b_.commit(ring_, step_, 0, b_.i32(-1));
    }
  }

  void copy(const BlockMessage &message, Val outer, Val ring, Val step) {
    const auto copyBox = [&](Val box) {
      const Val key = firstKey(message) + box * rows_;
      const Val row = tensor_.isPaged() ? key % p_.problem.pageSize : message.kvStart + key;
      b_.copyBox(map_, {row, message.kvHead, b_.shuffle(outer, box)},
                 b_.viewRows(slot(), firstOwn_ + box * rows_, rows_), ring, step, false);
    };
    if (boxes_ == 1) {
      copyBox(b_.i32(0));
      return;
    }
    // ptxas 13.0 would unroll a counted loop, and run out of uniform registers.
    Val left = b_.ballot(b_.lane() < boxes_);
    b_.doWhile(left, [&] {
      copyBox(31 - leadingZeros(left));
      left = left >> 1;
      return left != 0;
    });
  }

  /// `end` is a multiple of 8.
  void clearRows(Val first, Val end) {
    constexpr Layout layout{tile::warpSize, 8, 8};
    const int columns = roundUp(tensor_.dim, panelColumns);
    const auto clear = [&](Val from, Val to, int rows) {
      const Val zeros = b_.convert(b_.splat(0.0, rows, columns, layout), tensor_.element);
      b_.forRange(from, to, rows, {},
                  [&](Val row) { b_.store(zeros, b_.viewRows(slot(), row, rows)); });
      b_.keepRolled();
    };
    const Val middle = ceilDiv(first, 8) * 8;
    clear(first, middle, 1);
    clear(middle, end, 8);
    b_.fence();
    b_.syncWarp();
  }

  Val firstKey(const BlockMessage &message) const {
    return message.block.index() * schedule_.keys + firstOwn_;
  }
  Val slot() { return b_.slot(buffer_, step_ % schedule_.stages); }

  const HopperPipeline &p_;
  KernelBuilder &b_;
  const HopperSchedule &schedule_;
  const Stream &stream_;
  const HeadsTensor &tensor_;
  Val buffer_, ring_;
  /// A box's rows, and the boxes and first row of this block's part of a slot.
  int rows_, boxes_;
  Val firstOwn_;
  Val map_, step_, tailStep_;
};

} // namespace

int boxRows(const AttentionProblem &problem, const HopperSchedule &schedule) {
  return std::gcd(problem.pageSize, schedule.keys / schedule.cluster);
}

void emitKeyLoader(const HopperPipeline &pipeline) { Loader(pipeline, pipeline.k).loadKeys(); }

void emitValueLoader(const HopperPipeline &pipeline) { Loader(pipeline, pipeline.v).loadValues(); }

void emitTableLoader(const HopperPipeline &pipeline) {
  KernelBuilder &b = pipeline.b;
  Val step = b.i32(0);
  // The last message gets an empty slot, for the step that overlapped tiles end with.
  b.doWhile(step, [&] {
    const BlockMessage message = BlockMessage::receive(pipeline, step);
    b.acquire(pipeline.entries, step);
    b.when(message.block.exists(), [&] {
      Request request = Request::load(b, pipeline.problem, message.request);
      request.kvStart = message.kvStart;
      request.kvLen = message.kvLen;
      Bindings bindings = bindingsOf(request);
      bindings.coordinates[attn::Coordinate::KHead] = message.kvHead;
      pipeline.tables.fill(bindings, message.block.index() * pipeline.schedule.keys, step);
    });
    b.syncWarp();
    b.commit(pipeline.entries, step, 0);
    step = step + 1;
    return message.block.exists();
  });
}

void emitScheduler(const HopperPipeline &pipeline, const TableRanges &tables, int skipTokens) {
  KernelBuilder &b = pipeline.b;
  const AttentionProblem &problem = pipeline.problem;
  const HopperSchedule &schedule = pipeline.schedule;
  const Val map = problem.copiesQuery() ? b.tensorMap(queryMap(problem.q, schedule)) : Val();
  PrefillTiles tiles(b, problem, schedule.clusterRows(), schedule, skipTokens);
  Val number = b.blockId() / schedule.cluster;
  Val tileStep = b.i32(0);
  Val blockStep = b.i32(0);

  const auto post = [&](const BlockMessage &message) {
    b.acquire(pipeline.blocks, blockStep);
    b.commit(pipeline.blocks, blockStep, 0, message.words());
    blockStep = blockStep + 1;
  };
  const auto loadQuery = [&](const QueryTile &tile) {
    b.acquire(pipeline.queries, tileStep);
    if (!problem.copiesQuery()) {
      b.commit(pipeline.queries, tileStep, 0, pipeline.messageOf(tile));
      return;
    }
    b.commit(pipeline.queries, tileStep, pipeline.q.shared().bytes(), pipeline.messageOf(tile));
    b.copyBox(map,
              {tile.firstHead, tile.request.qStart + tile.firstToken,
               problem.q.isRagged() ? 0 : tile.request.index},
              b.slot(pipeline.q, tileStep % schedule.queryBuffers), pipeline.queries, tileStep,
              true);
  };

  b.loop(
      {tiles.variables(), number, tileStep, blockStep}, [&] { return number < tiles.count(); },
      [&] {
        // The blocks of a cluster walk the keys of all their rows, so that they stay in step.
        QueryTile tile = tiles.at(number);
        KeyBlockWalk walk = KeyBlockWalk::whole(
            b, problem, tile.box(problem, schedule.clusterRows()), schedule.keys, tables);
        tile.firstToken =
            tile.firstToken + b.blockId() % schedule.cluster * (schedule.rows / schedule.pack);
        // A block is posted once the next is known, so that the last can be marked.
        KeyBlock held{b.i32(-1)};
        Val posted = b.i32(0);
        b.doWhile({walk.variables(), held.word, posted, blockStep}, [&] {
          const KeyBlock next = walk.next();
          const Val isLast = !next.exists();
          b.when(held.exists() || isLast, {posted, blockStep}, [&] {
            // A tile that sees nothing takes one block, all of it masked.
            const Val nothing = KeyBlock::make(b.i32(0), b.boolean(true)).word;
            post({KeyBlock{select(held.exists(), held.word, nothing)}.markLast(isLast),
                  tile.request.index, tile.kvHead(problem), tile.request.kvStart,
                  tile.request.kvLen});
            // Q comes second, because its buffer may be the later to come free.
            b.when(posted == 0, [&] { loadQuery(tile); });
            posted = b.i32(1);
          });
          held = next;
          return !isLast;
        });
        tileStep = tileStep + 1;
        // Every tile counts once, which brings the counter back to 0. A cluster's blocks have to
        // agree on the next tile, so they take a fixed stride.
        number = schedule.cluster > 1
                     ? number + b.blockCount() / schedule.cluster
                     : b.blockCount() + b.count(b.param64("$counters"), tiles.count(), false);
      });

  post({{-1}, 0, 0, 0, 0});
  b.acquire(pipeline.queries, tileStep);
  b.commit(pipeline.queries, tileStep, 0, pipeline.noTile());
}

} // namespace treadle
