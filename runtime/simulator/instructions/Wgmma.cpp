// wgmma. The four warps meet at each one and it is computed at once, but its registers and the
// shared memory that it read stay in use until a wgmma.wait_group retires it.
#include "runtime/simulator/Block.h"
#include "runtime/simulator/TensorMap.h"
#include "runtime/simulator/instructions/ByteProduct.h"
#include "runtime/simulator/instructions/Collective.h"
#include "runtime/simulator/instructions/FloatLanes.h"
#include "runtime/simulator/instructions/Product.h"

#include <charconv>
#include <cstring>

namespace treadle::runtime::sim {
namespace {

constexpr int maxColumns = 256;
constexpr int pieceElements = 8;
constexpr uint32_t pieceBytes = 2 * pieceElements;

Moment momentOf(const Warp &warp, uint32_t operation) {
  return {warp.block().agent(firstWarpgroupAgent + warp.index() / warpsPerGroup), operation};
}

/// An operand in shared memory. Its "lines" are A's rows or B's columns.
class SharedOperand {
public:
  SharedOperand(Warp &warp, const Operand &operand, bool transposed, const History &history)
      : warp_(warp), descriptor_(warp.get(operand, 0)), transposed_(transposed), history_(history) {
    if ((descriptor_ >> 49 & 7) != 0)
      warp.fault(0, "the simulator does not model the base offset of descriptor {:#018x}",
                 descriptor_);
  }

  /// Calls `body(line, k, value)` for eight 16-bit lines from `first`, counting `line` from there.
  template <typename Body>
  void readLines(int first, const float *values, Body &&body) const {
    for (int half = 0; half < productDepth; half += pieceElements)
      for (int i = 0; i < pieceElements; ++i) {
        const auto piece =
            read(transposed_ ? lineMajor(first, half + i) : depthMajor(first + i, half));
        for (int j = 0; j < pieceElements; ++j)
          body(transposed_ ? j : i, half + (transposed_ ? i : j), values[piece[j]]);
      }
  }

  /// An 8-bit line lies where a 16-bit line of half the depth would.
  void readLines(int first, std::span<ByteLine> lines) const {
    for (size_t i = 0; i < lines.size(); ++i)
      for (const int half : {0, pieceElements})
        std::memcpy(&lines[i][2 * half], read(depthMajor(first + i, half)).data(), pieceBytes);
  }

private:
  uint32_t field(int shift) const { return (descriptor_ >> shift & 0x3fff) << 4; }
  uint32_t leading() const { return field(16); }
  uint32_t stride() const { return field(32); }
  uint32_t rowBytes() const {
    constexpr uint32_t widths[] = {pieceBytes, 128, 64, 32};
    return widths[descriptor_ >> 62];
  }

  uint32_t depthMajor(uint32_t line, uint32_t k) const {
    const uint32_t alongDepth = k / 8 * (rowBytes() == pieceBytes ? leading() : pieceBytes);
    return line / 8 * stride() + line % 8 * rowBytes() + alongDepth;
  }

  uint32_t lineMajor(uint32_t line, uint32_t k) const {
    if (rowBytes() == pieceBytes)
      return line / 8 * stride() + k % 8 * pieceBytes + k / 8 * leading();
    return 2 * line / rowBytes() * leading() + 2 * line % rowBytes() + k % 8 * rowBytes() +
           k / 8 * stride();
  }

  std::array<uint16_t, pieceElements> read(uint32_t offset) const {
    Block &block = warp_.block();
    const uint32_t address = swizzle(field(0) + offset, rowBytes());
    std::array<uint16_t, pieceElements> piece;
    std::memcpy(&piece, block.shared(warp_, 0, address, pieceBytes, pieceBytes), pieceBytes);
    const Access access{AccessKind::MatrixRead, momentOf(warp_, warp_.matrices.issued),
                        warp_.instruction().line};
    block.checkRaces(warp_, 0, address, pieceBytes, access, history_);
    return piece;
  }

  Warp &warp_;
  uint64_t descriptor_;
  bool transposed_;
  const History &history_;
};

class Multiply {
public:
  explicit Multiply(Decoder &decoder) {
    const bool isInteger = decoder.requireOneOf({"f32", "s32"}) == 1;
    takeFormats(decoder, isInteger);
    accumulators_ = takeColumns(decoder, isInteger) / 2;
    leftInRegisters_ = decoder.elementsOf(1) == 4;
    const int signs = isInteger ? 0 : 1;
    const int transposes = values_ ? 1 : 0;
    decoder.expectOperands({accumulators_, leftInRegisters_ ? 4 : 1, 1, 1, signs, signs,
                            leftInRegisters_ ? 0 : transposes, transposes});
    right_ = accumulators_ + decoder.elementsOf(1);
    decoder.expectResults(accumulators_);
    negates_ = signs && (decoder.immediate(right_ + 2) < 0) != (decoder.immediate(right_ + 3) < 0);
    leftTransposed_ = transposes && !leftInRegisters_ && decoder.immediate(right_ + 4) != 0;
    rightTransposed_ = transposes && decoder.immediate(right_ + (leftInRegisters_ ? 4 : 5)) != 0;
    decoder.instruction().tracksRegisters = true;
  }

  void operator()(Warp &warp, const Instruction &in, Mask mask) const {
    if (warp.meeting == Warp::Meeting::None)
      arrive(warp, in);
    if (warp.meeting == Warp::Meeting::Waiting)
      return warp.stall(
          mask, {"the rest of warpgroup {}", static_cast<uint32_t>(warp.index() / warpsPerGroup)});
    warp.meeting = Warp::Meeting::None;
  }

private:
  using Group = std::array<Warp *, warpsPerGroup>;

  void takeFormats(Decoder &decoder, bool isInteger) {
    if (!isInteger && (decoder.has("f16") || decoder.has("bf16"))) {
      const bool isHalf = decoder.requireOneOf({"bf16", "f16"}) == 1;
      decoder.require(isHalf ? "f16" : "bf16");
      values_ = valuesOf(isHalf ? DType::F16 : DType::BF16);
      return;
    }
    using enum ByteFormat;
    for (ByteFormat *format : {&leftFormat_, &rightFormat_})
      *format = isInteger ? (decoder.requireFirstOf({"s8", "u8"}) == 0 ? S8 : U8)
                          : (decoder.requireFirstOf({"e4m3", "e5m2"}) == 0 ? E4M3 : E5M2);
  }

  int takeColumns(Decoder &decoder, bool isInteger) const {
    const std::string_view shape = decoder.takePrefixed("m64n").value_or("");
    int columns = 0;
    std::from_chars(shape.data(), shape.data() + shape.size(), columns);
    if (!shape.ends_with(values_ ? "k16" : "k32") || columns <= 0 || columns > maxColumns ||
        columns % 8 != 0)
      decoder.refuse("it knows only the shapes m64nNk16 for 16 bits and m64nNk32 for 8");
    if (isInteger && columns > 32 && columns % 16 != 0)
      decoder.refuse("for integers, an N above 32 must be a multiple of 16");
    return columns;
  }

  void arrive(Warp &warp, const Instruction &in) const {
    requireWholeWarp(warp);
    Block &block = warp.block();
    const int first = warp.index() / warpsPerGroup * warpsPerGroup;
    if (first + warpsPerGroup > static_cast<int>(block.warpCount()))
      warp.fault(0, "wgmma needs a whole warpgroup of 128 threads");
    claimRegisters(warp, in);
    warp.meeting = Warp::Meeting::Waiting;
    Group group;
    for (int i = 0; i < warpsPerGroup; ++i) {
      group[i] = &block.warp(first + i);
      if (group[i]->matrices.issued != warp.matrices.issued)
        return;
    }
    for (const Warp *member : group)
      if (&member->instruction() != &in || member->get(in[right_], 0) != warp.get(in[right_], 0))
        member->fault(0, "the warps of a warpgroup differ in their wgmma or in its B descriptor");
    compute(group, in);
    MatrixQueue::Ending ending{warp.matrices.issued};
    ending.history.seen.advance(momentOf(warp, ending.operation));
    for (Warp *member : group)
      member->release(ending.history);
    for (Warp *member : group) {
      member->matrices.last = ending;
      member->meeting = Warp::Meeting::Released;
    }
    block.signal();
  }

  void claimRegisters(Warp &warp, const Instruction &in) const {
    MatrixQueue &queue = warp.matrices;
    if (queue.fences == 0)
      warp.fault(0, "no wgmma.fence comes before the first wgmma");
    const bool accumulates = warp.predicate(in[right_ + 1]) != 0;
    ++queue.issued;
    for (int i = 0; i < (leftInRegisters_ ? right_ : accumulators_); ++i) {
      if (in[i].constant)
        continue;
      MatrixQueue::Use &use = queue.uses[in[i].row];
      const bool isAccumulator = i < accumulators_;
      if (use.accumulates != isAccumulator)
        warp.requireIdle(in[i]);
      if (use.writtenBeforeFence > queue.fences && (accumulates || !isAccumulator))
        warp.fault(0, "a wgmma.fence is missing: {} register {} was written after the last one",
                   isAccumulator ? "accumulator" : "A", isAccumulator ? i : i - accumulators_);
      use = {queue.issued, in.line, isAccumulator};
    }
  }

  void compute(const Group &group, const Instruction &in) const {
    // Each warp reads all of B, so what only some of them have waited for does not count.
    History common = group[0]->history;
    for (const Warp *member : group)
      common.meet(member->history);
    const SharedOperand right(*group[0], in[right_], rightTransposed_, common);
    if (values_)
      multiplyHalves(group, in, right);
    else
      multiplyBytes(group, in, right);
    group[0]->block().charge(*group[0], uint64_t{8} * accumulators_);
  }

  void multiplyBytes(const Group &group, const Instruction &in, const SharedOperand &right) const {
    std::array<ByteLine, maxColumns> lines;
    const auto columns = std::span(lines).first(size_t{2} * accumulators_);
    right.readLines(0, columns);
    const ByteProduct product(leftFormat_, rightFormat_, negates_, columns);
    for (Warp *warp : group) {
      ByteRows left;
      if (leftInRegisters_)
        left = readByteRows(*warp, &in[accumulators_]);
      else
        sharedLeft(*warp, in).readLines(firstRow(*warp), left);
      product.multiplyAdd(*warp, left, warp->predicate(in[right_ + 1]) != 0, &in[0]);
    }
  }

  void multiplyHalves(const Group &group, const Instruction &in, const SharedOperand &right) const {
    std::array<RightPanel, maxColumns / panelColumns> panels;
    const int panelCount = accumulators_ / 4;
    for (int panel = 0; panel < panelCount; ++panel)
      right.readLines(panelColumns * panel, values_,
                      [&](int column, int k, float value) { panels[panel][k][column] = value; });

    for (Warp *warp : group) {
      LeftTile left = leftInRegisters_ ? readLeftTile(*warp, &in[accumulators_], values_)
                                       : readSharedLeft(*warp, in);
      if (negates_)
        for (auto &row : left)
          for (float &value : row)
            value = -value;
      const bool accumulates = warp->predicate(in[right_ + 1]) != 0;
      multiplyAdd(*warp, left, panels.data(), panelCount, accumulates ? &in[0] : nullptr, &in[0]);
    }
  }

  static int firstRow(const Warp &warp) { return warp.index() % warpsPerGroup * productRows; }

  SharedOperand sharedLeft(Warp &warp, const Instruction &in) const {
    return {warp, in[accumulators_], leftTransposed_, warp.history};
  }

  LeftTile readSharedLeft(Warp &warp, const Instruction &in) const {
    const SharedOperand operand = sharedLeft(warp, in);
    LeftTile left;
    for (const int half : {0, pieceElements})
      operand.readLines(firstRow(warp) + half, values_,
                        [&](int row, int k, float value) { left[half + row][k] = value; });
    return left;
  }

  /// Null for the 8-bit forms, which have the two formats instead.
  const float *values_ = nullptr;
  ByteFormat leftFormat_{};
  ByteFormat rightFormat_{};
  int accumulators_;
  /// The index of B's descriptor. Scale-d follows it.
  int right_;
  bool leftInRegisters_;
  bool leftTransposed_;
  bool rightTransposed_;
  bool negates_;
};

void fence(Warp &warp, const Instruction &, Mask) {
  warp.matrices.uses.resize(warp.block().grid().kernel.registerRows);
  ++warp.matrices.fences;
}

void commit(Warp &warp, const Instruction &, Mask) {
  warp.matrices.groups.push_back(warp.matrices.last);
}

void retire(Warp &warp, size_t leftPending) {
  MatrixQueue &queue = warp.matrices;
  if (queue.groups.size() <= leftPending)
    return;
  const auto firstPending = queue.groups.end() - static_cast<ptrdiff_t>(leftPending);
  queue.retired = firstPending[-1].operation;
  warp.history.join(firstPending[-1].history);
  queue.groups.erase(queue.groups.begin(), firstPending);
}

} // namespace

Action decodeWgmma(Decoder &decoder) {
  if (decoder.opcode() != "wgmma")
    return {};
  decoder.ignore({"sync", "aligned"});
  decoder.instruction().aligned = true;
  switch (decoder.requireOneOf({"mma_async", "fence", "commit_group", "wait_group"})) {
  case 0:
    return Multiply(decoder);
  case 1:
    return fence;
  case 2:
    return commit;
  default:
    return [left = static_cast<size_t>(decoder.immediate(0))](Warp &warp, const Instruction &,
                                                              Mask) { retire(warp, left); };
  }
}

} // namespace treadle::runtime::sim
