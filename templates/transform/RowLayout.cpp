#include "templates/transform/RowLayout.h"

#include <bit>
#include <set>

namespace treadle::templates {
namespace {

constexpr int vectorBytes = 16;
/// Beyond this many elements of one row in a thread, registers limit the warps in flight.
constexpr int mostPerThread = 40;

std::vector<Segment> cutIntoSegments(mlir::Operation *assignment) {
  std::set<int64_t> cuts{0, attn::shapeOf(assignment).dim};
  std::set<int64_t> interleaved;
  for (mlir::Operation *op : attn::sliceOf(assignment->getOperands())) {
    auto rotate = llvm::dyn_cast<attn::RotateOp>(op);
    if (!rotate)
      continue;
    const attn::PairingAttr pairing = rotate.getPairing();
    cuts.insert({pairing.getOffset(), pairing.getOffset() + pairing.getDim()});
    if (pairing.getOrder() == attn::PairOrder::Halves)
      cuts.insert(pairing.getOffset() + pairing.getDim() / 2);
    else
      interleaved.insert(pairing.getOffset());
  }
  std::vector<Segment> segments;
  for (const auto [first, end] : llvm::zip(cuts, llvm::drop_begin(cuts)))
    segments.push_back(
        {static_cast<int>(first), static_cast<int>(end - first), interleaved.contains(first)});
  return segments;
}

/// Gives every segment a layout with `lanes` lanes. Both halves of a rope get the same one.
void spread(std::vector<Segment> &segments, int lanes, int longestRun, bool aligned, bool inPairs) {
  for (const Segment &segment : segments)
    longestRun = std::min(
        longestRun, 1 << std::countr_zero(static_cast<unsigned>(segment.first | segment.width)));
  for (Segment &segment : segments) {
    const auto share = static_cast<int>(std::bit_ceil<unsigned>(ceilDiv(segment.width, lanes)));
    const int run =
        std::max(aligned ? std::min(longestRun, share) : 1, segment.interleaved || inPairs ? 2 : 1);
    segment.layout = {tile::warpSize, lanes, run};
    segment.columns = roundUp(segment.width, lanes * run);
  }
}

int elementsPerThread(const std::vector<Segment> &segments) {
  int count = 0;
  for (const Segment &segment : segments)
    count += segment.columns / segment.layout.lanes;
  return count;
}

/// Roughly the instructions for all heads, where an access counts as two elements.
int costOf(const std::vector<Segment> &segments, int lanes, int heads) {
  int accesses = 0;
  for (const Segment &segment : segments)
    accesses += segment.columns / segment.layout.columnStep();
  return ceilDiv(heads, tile::warpSize / lanes) * (elementsPerThread(segments) + 2 * accesses);
}

} // namespace

RowLayout::RowLayout(mlir::Operation *assignment, bool aligned, int elements)
    : assignment(assignment), aligned(aligned),
      heads(static_cast<int>(attn::shapeOf(assignment).heads)),
      segments(cutIntoSegments(assignment)) {
  llvm::SmallVector<attn::ParameterAttr> tensors = attn::inputsOf(assignment);
  llvm::erase_if(tensors, [](attn::ParameterAttr input) { return input.getShape().size() != 2; });
  const int inputs = std::max<int>(static_cast<int>(tensors.size()), 1);
  if (auto store = llvm::dyn_cast<attn::StoreOp>(assignment)) {
    tensors.push_back(attn::findParameter(store->getParentOp(), store.getTensor()));
    storesNibbles = attn::isNibble(tensors.back().getElement());
  }
  int widest = 1;
  for (const attn::ParameterAttr tensor : tensors)
    if (tensor.getShape().size() == 2)
      widest = std::max(widest, tile::bytesOf(tensor.getElement()));
  // A pair that starts on an odd channel straddles pieces.
  for (const Segment &segment : segments)
    this->aligned = this->aligned && (!segment.interleaved || segment.first % 2 == 0);

  if (!segments.empty()) {
    int leastCost = INT32_MAX;
    for (int candidate = tile::warpSize; candidate >= 2; candidate /= 2) {
      spread(segments, candidate, vectorBytes / widest, this->aligned, storesNibbles);
      if (candidate < tile::warpSize && elementsPerThread(segments) > mostPerThread)
        break;
      // The fragment layout is stored in wider pieces, to which a segment need not be aligned.
      if (candidate == fragment.lanes &&
          llvm::any_of(segments, [](const Segment &s) { return s.layout.run == fragment.run; }))
        continue;
      if (const int cost = costOf(segments, candidate, heads); cost < leastCost) {
        leastCost = cost;
        lanes = candidate;
      }
    }
    spread(segments, lanes, vectorBytes / widest, this->aligned, storesNibbles);
  }

  const int steps = ceilDiv(heads, column().rowStep());
  const int stepsPerWarp =
      segments.empty() ? 1 : std::max(elements / (inputs * elementsPerThread(segments)), 1);
  headsPerWarp = ceilDiv(steps, ceilDiv(steps, stepsPerWarp)) * column().rowStep();
}

size_t RowLayout::segmentAt(int64_t channel) const {
  return std::ranges::find(segments, channel, &Segment::first) - segments.begin();
}

} // namespace treadle::templates
