#include "templates/attention/parts/pipeline/Pipeline.h"

namespace treadle::templates {
namespace {

using QueryParts = std::vector<std::pair<HeadsTensor, int>>;

/// Those that TMA loads.
QueryParts copiedParts(const Pipeline &pipeline) {
  if (pipeline.operands.quantizesQueries)
    return {{pipeline.copies->q, 0}};
  return pipeline.copiesQuery() ? pipeline.problem.queryParts() : QueryParts();
}

std::vector<Val> queryMaps(KernelBuilder &b, const QueryParts &parts, const TileGrid &grid) {
  std::vector<Val> maps;
  for (const auto &[q, firstChannel] : parts)
    maps.push_back(b.tensorMap(
        {.elementBytes = q.elementBytes(),
         .address = q.address(),
         .extents = {q.dim, q.heads, q.rowCount(), q.outerCount()},
         .strides = {q.headStride(), q.rowStride(), q.outerStride()},
         .box = {tile::panelWidthBytes / q.elementBytes(), grid.pack, grid.tokens, 1}}));
  return maps;
}

class Scheduler {
public:
  Scheduler(const Pipeline &pipeline, const TableRanges &tables)
      : p_(pipeline), b_(pipeline.b), problem_(pipeline.problem), schedule_(pipeline.schedule),
        tables_(tables), grid_(problem_, schedule_.rows, schedule_), parts_(copiedParts(p_)),
        maps_(queryMaps(b_, parts_, grid_)),
        pieces_(p_.splits ? p_.splits->pieceCount(b_) : b_.i32(0)),
        tiles_(b_, problem_, schedule_.rows, schedule_), tileCursor_(b_), blockCursor_(b_) {}

  void run() {
    const Val taken = b_.param64(b_.plan().counters("tiles taken", 4));
    Val count = pieces_ + tiles_.count();
    if (p_.copies)
      count = select(p_.copies->areMade(b_) == b_.boolean(p_.operands.quantizesQueries), count, 0);
    Val number = b_.blockId();
    b_.loop(
        {tiles_.variables(), number, cursors()}, [&] { return number < count; },
        [&] {
          if (p_.splits) {
            takePieceOrTile(*p_.splits, number);
          } else {
            const QueryTile tile = tiles_.at(number);
            post({tile, &problem_}, blocksOf(tile, b_.boolean(false)));
          }
          // Every tile counts once, which brings the counter back to 0.
          number = b_.blockCount() + b_.count(taken, count, false);
        });
    p_.blocks.close(blockCursor_);
    p_.queries.close(tileCursor_);
  }

private:
  void takePieceOrTile(const KeySplits &splits, Val number) {
    TileMessage message = p_.queries.filler();
    BlockRange blocks{b_.i32(0), b_.i32(0)};
    Val isUsed = b_.boolean(true);
    b_.when(
        number < pieces_,
        {tiles_.variables(), message.variables(), blocks.first, blocks.end, isUsed},
        [&] {
          const Piece piece = splits.piece(b_, number);
          assign(message, grid_.startingAt(Request::load(b_, problem_, piece.request),
                                           piece.firstHead, piece.firstToken));
          message.destination = piece.destination;
          blocks = piece.blocks;
          isUsed = piece.count != 0;
        },
        [&] {
          const QueryTile tile = tiles_.at(number - pieces_);
          assign(message, tile);
          blocks = blocksOf(tile, splits.cutsSegments(b_));
          isUsed = !splits.isSplit(b_, tile);
        });
    b_.when(isUsed, cursors(), [&] {
      if (splits.canCutSegments())
        postSegments(splits, message, blocks);
      else
        post(message, blocks);
    });
  }

  /// Only what a message sends.
  void assign(TileMessage &message, const QueryTile &tile) {
    TileMessage other{tile, &problem_, message.destination};
    for (const auto [word, value] :
         llvm::zip_equal(message.variables().all(), other.variables().all()))
      *word = *value;
  }

  /// With `batch_invariant` a whole tile is cut at fixed points. Else this posts it as it is.
  void postSegments(const KeySplits &splits, const TileMessage &message, BlockRange blocks) {
    // A function of the whole row adds its terms in another order when it follows a fold.
    const bool alwaysFolds = !problem_.op.getOutput().getOps<attn::ReduceOp>().empty();
    const int segment = splits.segmentBlocks();
    Val end = blocks.end;
    b_.doWhile({end, cursors()}, [&] {
      const Val isCut = isInvariant() && message.destination.isResult();
      const Val first =
          select(isCut, max(max(end - 1, 0) / segment * segment, blocks.first), blocks.first);
      const Val isFirst = end == blocks.end, isLast = first == blocks.first;
      TileMessage ofSegment = message;
      ofSegment.destination = {select(alwaysFolds ? isCut : !(isFirst && isLast),
                                      splits.ofSegment(b_, isFirst, isLast).word,
                                      message.destination.word)};
      post(ofSegment, {first, end});
      end = first;
      return !isLast;
    });
  }

  void post(const TileMessage &message, BlockRange blocks) {
    const QueryTile &tile = message.tile;
    KeyBlockWalk walk(b_, problem_, tile.box(problem_, schedule_.rows), schedule_.keys, blocks,
                      tables_);
    // A block is posted once the next is known, so that the last can be marked.
    KeyBlock held{b_.i32(-1)};
    Val posted = b_.i32(0);
    b_.doWhile({walk.variables(), held.word, posted, blockCursor_.variables()}, [&] {
      const KeyBlock next = walk.next();
      const Val isLast = !next.exists();
      b_.when(held.exists() || isLast, {posted, blockCursor_.variables()}, [&] {
        // A tile that sees none of its blocks takes one, all of it masked.
        const Val nothing = KeyBlock::make(max(blocks.end - 1, 0), b_.boolean(true)).word;
        postBlock(tile, KeyBlock{select(held.exists(), held.word, nothing)}.markLast(isLast));
        // Q comes second, because its buffer may be the later to come free.
        b_.when(posted == 0, [&] { postTile(message); });
        posted = b_.i32(1);
      });
      held = next;
      return !isLast;
    });
    tileCursor_.advance();
  }

  void postBlock(const QueryTile &tile, KeyBlock block) {
    const Request &request = tile.request;
    const auto slot = p_.blocks[blockCursor_];
    // On a block with no mask, a speculative softmax raises a row's maximum when its neighbours do.
    if (schedule_.speculative)
      block = block.markMasked(isInvariant());
    slot.acquire();
    slot.commit({block,
                 request.index,
                 tile.kvHead(problem_),
                 request.kvStart,
                 request.kvLen,
                 {tile, &problem_},
                 p_.stagesPairs()});
    blockCursor_.advance();
  }

  void postTile(const TileMessage &message) {
    const QueryTile &tile = message.tile;
    const auto slot = p_.queries[tileCursor_];
    slot.acquire();
    const Val target = b_.viewRows(slot.tile(), 0, grid_.tokens * grid_.pack);
    const int bytes = target.shared().getRows() * target.shared().panels() * tile::panelWidthBytes;
    slot.commit(message, p_.copiesQuery() ? bytes : 0);
    for (const auto &[map, part] : llvm::zip_equal(maps_, parts_))
      slot.copyBox(map,
                   {tile.firstHead, tile.request.qStart + tile.firstToken,
                    problem_.q.isRagged() ? 0 : tile.request.index},
                   b_.viewColumns(target, part.second, part.first.paddedDim()), true);
  }

  BlockRange blocksOf(const QueryTile &tile, Val tight) {
    return blocksToWalk(b_, problem_, tile.box(problem_, schedule_.rows), schedule_.keys, tight);
  }
  Val isInvariant() { return b_.param32(AttentionProblem::isBatchInvariant()) != 0; }
  Variables cursors() { return {tileCursor_.variables(), blockCursor_.variables()}; }

  const Pipeline &p_;
  KernelBuilder &b_;
  const AttentionProblem &problem_;
  const HopperSchedule &schedule_;
  const TableRanges &tables_;
  TileGrid grid_;
  QueryParts parts_;
  std::vector<Val> maps_;
  Val pieces_;
  PrefillTiles tiles_;
  Cursor tileCursor_, blockCursor_;
};

} // namespace

void emitScheduler(const Pipeline &pipeline, const TableRanges &tables) {
  Scheduler(pipeline, tables).run();
}

} // namespace treadle::templates
