#include "templates/attention/parts/TileLine.h"

namespace treadle::templates {

TileLine::TileLine(KernelBuilder &b, const AttentionProblem &problem, const Shape &shape)
    : b_(b), problem_(problem), shape_(shape) {
  if (!problem.tensorOf(shape.side).isRagged()) {
    count_ = b.param32(mostTiles(problem, shape));
    return;
  }
  const Val skipped = b.param32(shape.skippedTokens);
  line_.emplace(b, problem, [shape, skipped](const Request &request) {
    const Val length = request.lengthOf(shape.side);
    return WorkLine::Work{select(length > skipped, ceilDiv(length, shape.tokens) * shape.packs, 0)};
  });
  count_ = line_->total();
}

Formula TileLine::mostTiles(const AttentionProblem &problem, const Shape &shape) {
  const HeadsTensor &tensor = problem.tensorOf(shape.side);
  const Formula length = tensor.rowCount();
  if (tensor.isRagged())
    return min(length / shape.tokens + problem.batch(), length) * shape.packs;
  return problem.batch() * ceilDiv(length, shape.tokens) * shape.packs;
}

TileLine::Place TileLine::placeOf(Val number) {
  // A column is the tiles of one pack of heads. Dense requests are alike, so a section may span
  // several; a ragged request has its own sections.
  const int packs = shape_.packs;
  const int tokensPerKey = shape_.side == Side::Keys ? problem_.groupSize() : 1;
  const int cachedTokens = (shape_.cacheMegabytes << 20) / problem_.bytesPerKey() / tokensPerKey;
  const int packsPerKvHead = packs / problem_.k.heads;
  Request request;
  Val columns;
  Val height;
  Val sectionColumns;
  if (line_) {
    const WorkLine::Place place = line_->find(number);
    request = Request::load(b_, problem_, place.request);
    columns = b_.i32(packs);
    height = ceilDiv(request.lengthOf(shape_.side), shape_.tokens);
    number = height * packs - place.remaining;
    sectionColumns =
        clamp(cachedTokens / (request.lengthOf(opposite(shape_.side)) + 1), 1, problem_.k.heads) *
        packsPerKvHead;
  } else {
    const HeadsTensor &other = problem_.tensorOf(opposite(shape_.side));
    const Formula batch = problem_.batch();
    const Formula tokens = other.hasPages()   ? problem_.mostKeys()
                           : other.isRagged() ? other.rowCount() / batch
                                              : other.rowCount();
    const Formula kvHeads = batch * problem_.k.heads;
    const Formula sections = ceilDiv(kvHeads, max(cachedTokens / max(tokens, 1), 1));
    columns = b_.param32(batch * packs);
    height = b_.param32(ceilDiv(problem_.tensorOf(shape_.side).rowCount(), shape_.tokens));
    sectionColumns = b_.param32(ceilDiv(kvHeads, sections) * packsPerKvHead);
  }

  Val firstColumn = number / (sectionColumns * height) * sectionColumns;
  Val width = min(sectionColumns, columns - firstColumn);
  // The last section needs enough tiles to keep the other SMs busy during its longest.
  if (shape_.cacheMegabytes != 0) {
    Val wanted = ceilDiv(b_.param32(2 * Formula::sms()), height);
    // A column's few tiles of queries must stay close, or each would fetch its keys from DRAM.
    if (shape_.side == Side::Queries)
      wanted = min(wanted, 2 * sectionColumns);
    const Val last = max(columns - wanted, 0) / sectionColumns * sectionColumns;
    width = select(firstColumn < last, width, columns - last);
    firstColumn = min(firstColumn, last);
  }
  const Val offset = number - firstColumn * height;
  const Val rank = offset / width;
  const Val column = firstColumn + offset - rank * width;
  if (!line_)
    request = Request::load(b_, problem_, column / packs);
  return {request, column % packs, rank, height};
}

} // namespace treadle::templates
