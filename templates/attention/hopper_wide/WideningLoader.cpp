// An 8-bit cache on its way to the tensor cores. Shared memory has no room for its bytes beside the
// 16-bit tiles, so they pass through the registers of a warpgroup. For each block:
//
//   4 wideners    read bytes and steps    find the next rows    get the slot    store byte * step
//   2 scouts      find the next rows      ask L2 for them       get the slot    copy K's rest
//
// So the reads run while the consumers still use the slot. The scouts wait for the wideners and
// hand it over. The wideners wait for no one, since their conversions set the kernel's speed.
#include "templates/attention/hopper_wide/HopperWide.h"
#include "templates/attention/parts/KeyList.h"
#include "templates/attention/parts/UnseenKeys.h"

namespace treadle::templates {
namespace {

constexpr int scouts = wideningLoaders - warpsPerGroup;

/// A block, and in lane i the place of the warp's row i.
struct Located {
  BlockMessage message;
  Val outer, key;

  Val exists() const { return message.block.exists() && inRange(key, message.kvLen); }
  Variables variables() { return {message.variables(), outer, key}; }
};

/// One of `warps` that share the rows of each block.
class WideningLoader {
public:
  WideningLoader(const Pipeline &pipeline, int firstBarrier, Val warp, int warps)
      : p_(pipeline), b_(pipeline.b), problem_(pipeline.problem), cache_(problem_.kCache),
        warp_(warp), firstBarrier_(firstBarrier), rows_(pipeline.schedule.keys / warps),
        // Either has the columns of one panel, and stores them with no bank conflict.
        layout_(rows_ % 8 == 0 ? Layout{tile::warpSize, 4, 16} : Layout{tile::warpSize, 8, 8}),
        cursor_(b_) {}

  void widen() {
    forEachBlock([&](const Located &block) {
      const std::vector<Val> bytes = readBytes(block), steps = readSteps(block);
      const Located next = locateNext();
      const Val target = acquire();
      store(bytes, steps, target);
      clearUnseen(block.message, target);
      finish(true);
      return next;
    });
  }

  void scout() {
    forEachBlock([&](const Located &block) {
      const Located next = locateNext();
      prefetch(next);
      const Val target = acquire();
      if (cache_.rest)
        copyRest(block, target);
      finish(false);
      b_.when(warp_ == 0, [&] { slot().commit({block.message.block, true}); });
      return next;
    });
  }

private:
  /// `body` gives the next block, and the cursor is at that one meanwhile.
  void forEachBlock(llvm::function_ref<Located(const Located &)> body) {
    Located block = locateNext();
    b_.loop(
        {block.variables(), cursor_.variables()}, [&] { return block.message.block.exists(); },
        [&] {
          cursor_.advance();
          block = body(block);
        });
  }

  Located locateNext() {
    const BlockMessage message = p_.receiveBlock(cursor_);
    const Val key =
        positionsOf(b_, problem_, message.owner.tile, firstKey(message) + b_.lane() % rows_);
    return {message, PageLookup(b_, problem_, message.request, key).outer(), key};
  }

  void prefetch(const Located &block) {
    constexpr int lineBytes = 128;
    const Val valid = block.exists();
    for (const std::optional<HeadsTensor> &tensor : {{cache_.stored}, cache_.steps, cache_.rest}) {
      if (!tensor)
        continue;
      const Val address = addressIn(*tensor, block);
      // Steps may have any strides, so only the first is sure to be there.
      const int bytes = tensor->element.isF32() ? 1 : tensor->dim * tensor->elementBytes();
      for (int byte = 0; byte < bytes - 1; byte += lineBytes)
        b_.prefetch(address + byte, valid);
      b_.prefetch(address + (bytes - 1), valid);
    }
  }

  /// A piece for each pass of the layout over the rows, and each panel.
  std::vector<Val> readBytes(const Located &block) {
    const tile::RegsType type =
        b_.regs(cache_.stored.element, layout_.rowStep(), panelColumns, layout_);
    std::vector<Val> pieces;
    for (const GlobalRows &rows : passesOver(cache_.stored, block, layout_))
      for (int column = 0; column < rows.width; column += panelColumns)
        pieces.push_back(b_.gather(
            {rows.addresses + column, rows.valid, std::min(rows.width - column, panelColumns)},
            type));
    return pieces;
  }

  /// For each group. Those of rows that do not exist are 0, since memory may hold NaN there.
  std::vector<Val> readSteps(const Located &block) {
    std::vector<Val> steps;
    for (int group = 0; cache_.steps && group < cache_.groups(); ++group)
      steps.push_back(b_.read(
          cache_.stepAddress(b_, block.outer, rowOf(block), block.message.kvHead, b_.i32(group)),
          block.exists(), b_.f32Type(), b_.f32Type()));
    return steps;
  }

  /// The product is in f32, so that each element is rounded only once.
  void store(std::vector<Val> pieces, llvm::ArrayRef<Val> steps, Val target) {
    const int panels = ceilDiv(cache_.stored.dim, panelColumns);
    b_.forRange(0, b_.i32(rows_), layout_.rowStep(), pieces, [&](Val row) {
      const Val rows = b_.viewRows(target, row, layout_.rowStep());
      for (int panel = 0; panel < panels; ++panel) {
        const int column = panel * panelColumns;
        Val piece = pieces[panel];
        if (!steps.empty())
          piece = b_.convert(piece, b_.f32Type()) *
                  b_.shuffle(steps[column / cache_.groupDim], row + b_.lane() / layout_.lanes);
        b_.store(b_.convert(piece, problem_.operandType),
                 b_.viewColumns(rows, column, panelColumns));
      }
      std::shift_left(pieces.begin(), pieces.end(), panels);
    });
    // In one run of code, ptxas 13.0 would start on so many pieces that it spills.
    b_.keepRolled();
  }

  void copyRest(const Located &block, Val target) {
    const HeadsTensor &tensor = cache_.rest.value();
    const Val rest = b_.viewColumns(target, cache_.stored.dim, tensor.paddedDim());
    const Layout layout = copyLayout(rest);
    int first = 0;
    for (const GlobalRows &rows : passesOver(tensor, block, layout)) {
      b_.copyRows(rows, b_.viewRows(rest, first, layout.rowStep()));
      first += layout.rowStep();
    }
    b_.copyCommit();
    b_.copyWait(0);
  }

  /// V ends before K's rest.
  void clearUnseen(const BlockMessage &message, Val target) {
    if (!mayMeetUnseenKeys(problem_))
      return;
    HeadsTensor widened = cache_.stored;
    widened.element = problem_.operandType;
    b_.when(message.block.masked(), [&] {
      clearUnseenKeys(b_, problem_, message.owner.tile, p_.schedule.rows, firstKey(message),
                      widened, target);
    });
  }

  /// Gives the warp's rows of the slot.
  Val acquire() {
    slot().acquire();
    return b_.viewRows(slot().tile(), warp_ * rows_, rows_);
  }
  /// Each slot has a named barrier, so a warp that goes on cannot arrive twice at one.
  void finish(bool goesOn) {
    b_.fence();
    b_.barrier(firstBarrier_ + slot().index(), wideningLoaders * tile::warpSize, goesOn);
  }

  /// The warp's rows, as many at a time as `layout` has.
  std::vector<GlobalRows> passesOver(const HeadsTensor &tensor, const Located &block,
                                     Layout layout) {
    const Val address = addressIn(tensor, block), exist = b_.ballot(block.exists());
    std::vector<GlobalRows> passes;
    for (int first = 0; first < rows_; first += layout.rowStep())
      passes.push_back({b_.shuffle(address, first + b_.lane() / layout.lanes),
                        (exist >> b_.rowIndices(first, layout.rowStep(), layout) & 1) != 0,
                        tensor.dim});
    return passes;
  }
  Channel<BlockLabel>::Slot slot() const { return p_.k.ready[cursor_.previous()]; }
  Val firstKey(const BlockMessage &message) const {
    return message.block.index() * p_.schedule.keys + warp_ * rows_;
  }
  Val rowOf(const Located &block) const {
    return rowOfKey(problem_, block.message.kvStart, block.key);
  }
  Val addressIn(const HeadsTensor &tensor, const Located &block) const {
    return tensor.rowAddress(b_, block.outer, rowOf(block), block.message.kvHead);
  }

  const Pipeline &p_;
  KernelBuilder &b_;
  const AttentionProblem &problem_;
  const CacheTensors &cache_;
  Val warp_;
  int firstBarrier_, rows_;
  Layout layout_;
  Cursor cursor_;
};

} // namespace

void addWideningLoaders(const Pipeline &pipeline, std::vector<Role> &roles) {
  const int barrier = pipeline.b.reserveBarriers(pipeline.schedule.stages);
  roles[0].body = [&pipeline, barrier, scheduler = roles[0].body](Val warp) {
    pipeline.b.when(
        inRange(warp - 1, scouts),
        [&] { WideningLoader(pipeline, barrier, warp - 1, scouts).scout(); },
        [&] { scheduler(warp); });
  };
  roles[1].body = [&pipeline, barrier](Val warp) {
    WideningLoader(pipeline, barrier, warp, warpsPerGroup).widen();
  };
}

} // namespace treadle::templates
