#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/Scoring.h"
#include "templates/attention/parts/UnseenKeys.h"
#include "templates/attention/parts/pipeline/Pipeline.h"

#include <numeric>

namespace treadle::templates {
namespace {

/// Loads K, or V.
class Loader {
public:
  Loader(const Pipeline &pipeline, const Stream &stream, const LoaderShare &share)
      : p_(pipeline), b_(pipeline.b), schedule_(pipeline.schedule), share_(share),
        barrier_(share.count > 1 ? b_.reserveBarriers(1) : 0),
        holdsValues_(!stream.isKeys || pipeline.holdsValuesInKeys()), tensor_(stream.tensor),
        channel_(stream.landed()), rows_(boxRows(pipeline.problem, schedule_)),
        boxes_(schedule_.keys / rows_),
        map_(loadsByTma(pipeline.problem) ? b_.tensorMap(tensor_.boxesOf(rows_)) : Val()),
        cursor_(b_), heldCursor_(b_) {}

  /// The loader of V may do the work of that of `keys` too.
  void run(Loader *keys = nullptr) {
    channel_.open();
    if (keys)
      keys->channel_.open();
    if (loadsByTma(p_.problem))
      loadBoxes(keys);
    else
      loadRows();
    if (keys)
      keys->channel_.close(keys->cursor_);
    channel_.close(cursor_);
  }

private:
  using Slot = Channel<BlockLabel>::Slot;

  void loadBoxes(Loader *keys) {
    const Variables cursors{cursor_.variables(), heldCursor_.variables(),
                            keys ? keys->cursor_.variables() : Variables()};
    b_.doWhile(cursors, [&] {
      const BlockMessage message = p_.receiveBlock(cursor_);
      b_.when(message.block.exists(), cursors, [&] {
        // Each lane has one box's index on the outer axis. A box past the request's end is aimed
        // outside the tensor, and arrives as zeros.
        const Val key = firstKey(message) + b_.lane() % boxes_ * rows_;
        const Val outer =
            select(key < message.kvLen,
                   readsCopy() ? p_.copies->outerOf(b_, message.request, message.kvStart,
                                                    message.block.index())
                               : PageLookup(b_, p_.problem, message.request, key).outer(),
                   -1);
        if (keys)
          keys->loadBlock(message, outer);
        loadBlock(message, outer);
      });
      return message.block.exists();
    });
  }

  void loadBlock(const BlockMessage &message, Val outer) {
    const Val suspect = isSuspect(message);
    const Val steps = readsCopy() && !holdsValues_ ? fetchSteps(message, outer) : Val();
    channel_[cursor_].acquire();
    if (!steps.isAbsent()) {
      b_.store(steps, p_.stepsOf(cursor_));
      b_.syncWarp();
    }
    if (holdsValues_)
      copyValues(message, outer, suspect);
    else
      copy(message, outer, channel_[cursor_], labelOf(message.block));
    cursor_.advance();
  }

  Val fetchSteps(const BlockMessage &message, Val outer) {
    constexpr int columns = QuantizedCopies::stepColumns;
    constexpr Layout layout{tile::warpSize, tile::warpSize, 2};
    const int rows = QuantizedCopies::stepRows(schedule_.keys);
    const Val address = p_.copies->blockStepsAddress(b_, outer, message.kvHead) +
                        b_.rowIndices(0, rows, layout) * (4 * columns);
    return b_.gather({address, outer >= 0, columns}, b_.regs(b_.f32Type(), rows, columns, layout));
  }

  /// Slots past a request's end may hold NaN. In K the mask hides them, but in V 0 x NaN is NaN.
  /// So a block that has some, or may have unseen keys, is held back and cleared before it is
  /// shown.
  void copyValues(const BlockMessage &message, Val outer, Val suspect) {
    const Val live = message.kvLen - firstKey(message);
    // TMA gives zeros for rows past the tensor's end.
    const Val endsEarly = readsCopy() ? b_.boolean(false)
                          : tensor_.isPaged()
                              ? b_.boolean(true)
                              : message.kvStart + message.kvLen < b_.param32(tensor_.rowCount());
    const Val hasTail = live < schedule_.keys && live % rows_ != 0 && endsEarly;
    b_.when(
        hasTail || suspect, heldCursor_.variables(),
        [&] {
          const Slot held = p_.held[heldCursor_];
          copy(message, outer, held, p_.held.filler());
          held.wait();
          b_.when(hasTail, [&] { clearRows(live, ceilDiv(live, rows_) * rows_); });
          b_.when(suspect, [&] { clearUnseen(message); });
          show(channel_[cursor_], message.block);
          heldCursor_.advance();
        },
        [&] { copy(message, outer, channel_[cursor_], labelOf(message.block)); });
  }

  /// By cp.async, which gives zeros past a request's end. A block is shown once the pages of the
  /// next have been asked for.
  void loadRows() {
    const int group = std::gcd(ownRows(), tile::warpSize);
    KeyBlock inFlight{b_.i32(-1)};
    b_.doWhile({cursor_.variables(), inFlight.word}, [&] {
      const BlockMessage message = p_.receiveBlock(cursor_);
      std::vector<Val> pages, positions;
      for (int row = 0; row < ownRows(); row += group) {
        const Val key =
            positionsOf(b_, p_.problem, message.owner.tile, firstOwnKey(message) + row + b_.lane());
        pages.push_back(PageLookup(b_, p_.problem, message.request, key).outer());
        if (p_.problem.listsKeys())
          positions.push_back(key);
      }
      b_.when(inFlight.exists(), [&] {
        b_.copyWait(0);
        show(channel_[cursor_.previous()], inFlight);
      });
      b_.when(message.block.exists(), {cursor_.variables(), pages, positions}, [&] {
        channel_[cursor_].acquire();
        b_.forRange(0, b_.i32(ownRows()), group, {pages, positions}, [&](Val row) {
          copyRows(message, row, group, pages.front(),
                   positions.empty() ? firstOwnKey(message) + row + b_.lane() : positions.front());
          std::shift_left(positions.begin(), positions.end(), 1);
          std::shift_left(pages.begin(), pages.end(), 1);
        });
        b_.keepRolled();
        b_.copyCommit();
        b_.when(isSuspect(message), [&] {
          b_.copyWait(0);
          clearUnseen(message);
        });
        cursor_.advance();
      });
      inFlight = message.block;
      return inFlight.exists();
    });
  }

  /// Lane i has the page and the position of row `first + i`, among the warp's own.
  void copyRows(const BlockMessage &message, Val first, int count, Val page, Val key) {
    const Layout layout = copyLayout(target());
    const int rows = layout.rowStep();
    const Val address =
        tensor_.rowAddress(b_, page, rowOfKey(p_.problem, message.kvStart, key), message.kvHead);
    const Val exist = b_.ballot(inRange(key, message.kvLen));
    for (int row = 0; row < count; row += rows)
      b_.copyRows({b_.shuffle(address, row + b_.lane() / layout.lanes),
                   (exist >> b_.rowIndices(row, rows, layout) & 1) != 0, tensor_.columns()},
                  b_.viewRows(ownTarget(), first + row, rows));
  }

  /// Starts the copies of a block to `target()`. They end at the barrier of `slot`.
  void copy(const BlockMessage &message, Val outer, const Slot &slot, const BlockLabel &label) {
    slot.commit(label, target().shared().bytes());
    const auto copyBox = [&](Val box) {
      const Val key = firstKey(message) + box * rows_;
      const Val row = readsCopy() ? b_.i32(0) : rowOfKey(p_.problem, message.kvStart, key);
      slot.copyBox(map_, {row, message.kvHead, b_.shuffle(outer, box)},
                   b_.viewRows(target(), box * rows_, rows_));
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
    const int columns = roundUp(tensor_.columns(), panelColumns);
    const auto clear = [&](Val from, Val to, int rows) {
      const Val zeros = b_.convert(b_.splat(0.0, rows, columns, layout), tensor_.element);
      b_.forRange(from, to, rows, {},
                  [&](Val row) { b_.store(zeros, b_.viewRows(target(), row, rows)); });
      b_.keepRolled();
    };
    const Val middle = ceilDiv(first, 8) * 8;
    clear(first, middle, 1);
    clear(middle, end, 8);
  }

  /// Whether this is a block of V that may have keys which no query sees.
  Val isSuspect(const BlockMessage &message) {
    Val suspect = b_.boolean(false);
    if (!holdsValues_ || !mayMeetUnseenKeys(p_.problem))
      return suspect;
    // The proof would wait longer for a mask matrix than the search takes.
    if (!readsOfBits(p_.problem).empty() || p_.problem.listsKeys())
      return message.block.masked();
    b_.when(message.block.masked(), suspect, [&] {
      suspect =
          !nearestQueriesSee(b_, p_.problem, message.owner.tile, firstKey(message), schedule_.keys);
    });
    return suspect;
  }

  void clearUnseen(const BlockMessage &message) {
    clearUnseenKeys(b_, p_.problem, message.owner.tile, schedule_.rows, firstOwnKey(message),
                    tensor_, ownTarget());
  }

  /// Hands over what this warp has written itself.
  void show(const Slot &slot, KeyBlock block) {
    b_.fence();
    b_.barrier(barrier_, share_.count * tile::warpSize);
    b_.when(share_.count == 1 ? b_.boolean(true) : share_.index == 0,
            [&] { slot.commit(labelOf(block)); });
  }

  bool readsCopy() const { return p_.operands.quantizesKeysAndValues; }
  BlockLabel labelOf(KeyBlock block) const { return {block, channel_.filler().isSent}; }
  Val firstKey(const BlockMessage &message) const { return message.block.index() * schedule_.keys; }
  Val target() const { return channel_[cursor_].tile(); }
  int ownRows() const { return schedule_.keys / share_.count; }
  Val firstOwnRow() const { return share_.index * b_.i32(ownRows()); }
  Val firstOwnKey(const BlockMessage &message) const { return firstKey(message) + firstOwnRow(); }
  Val ownTarget() const { return b_.viewRows(target(), firstOwnRow(), ownRows()); }

  const Pipeline &p_;
  KernelBuilder &b_;
  const HopperSchedule &schedule_;
  LoaderShare share_;
  int barrier_;
  bool holdsValues_;
  const HeadsTensor &tensor_;
  const Channel<BlockLabel> &channel_;
  /// A box's rows, and a block's boxes.
  int rows_, boxes_;
  /// Made once, because that also prefetches it.
  Val map_;
  Cursor cursor_, heldCursor_;
};

} // namespace

void emitLoader(const Pipeline &pipeline, const Stream &stream, const LoaderShare &share) {
  Loader(pipeline, stream, share).run();
}

void emitLoaderOfBoth(const Pipeline &pipeline) {
  Loader keys(pipeline, pipeline.k, {});
  Loader(pipeline, pipeline.v, {}).run(&keys);
}

void emitTableLoader(const Pipeline &pipeline) {
  KernelBuilder &b = pipeline.b;
  const std::vector<Val> maps = pipeline.matrices.tensorMaps();
  Cursor cursor(b);
  const auto fillEntries = [&](const Channel<BlockLabel> &entries, const BlockMessage &message) {
    const auto slot = entries[cursor];
    slot.acquire();
    Request request = Request::load(b, pipeline.problem, message.request);
    request.kvStart = message.kvStart;
    request.kvLen = message.kvLen;
    Bindings bindings = bindingsOf(request);
    bindings.coordinates[attn::Coordinate::KHead] = message.kvHead;
    const Val firstKey = message.block.index() * pipeline.schedule.keys;
    pipeline.tables.fill(bindings, firstKey, slot.index());
    pipeline.steps.fill(request, message.kvHead, firstKey, slot.index());
    if (!pipeline.distances.empty())
      pipeline.distances.fill(message.owner.tile, firstKey, slot.index());
    b.syncWarp();
    slot.commit(entries.filler());
  };
  b.doWhile(cursor.variables(), [&] {
    const BlockMessage message = pipeline.receiveBlock(cursor);
    b.when(message.block.exists(), cursor.variables(), [&] {
      if (pipeline.entries)
        fillEntries(*pipeline.entries, message);
      if (!pipeline.matrices.empty())
        pipeline.matrices.copy(maps, message.owner.tile,
                               message.block.index() * pipeline.schedule.keys, cursor);
      cursor.advance();
    });
    return message.block.exists();
  });
  if (pipeline.entries)
    pipeline.entries->close(cursor);
  pipeline.matrices.close(cursor);
}

} // namespace treadle::templates
