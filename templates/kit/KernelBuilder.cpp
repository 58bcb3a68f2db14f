#include "templates/kit/KernelBuilder.h"

#include "runtime/Fail.h"

using namespace mlir;
using namespace treadle::tile;

namespace treadle::templates {
namespace {

int rowsOf(Val matrix) {
  return matrix.isTile() ? matrix.regs().getRows() : matrix.shared().getRows();
}

Value stepOf(const GlobalRows &rows) { return rows.step ? rows.step->value() : Value(); }

} // namespace

KernelBuilder::KernelBuilder(Plan &plan, StringRef name, int threads, int blocksPerSm,
                             const Formula &blocks)
    : tile::Builder(plan.module().getContext()), plan_(plan), blocks_(blocks) {
  ir().setInsertionPointToEnd(plan.module().getBody());
  kernel_ = create<KernelOp>(name, threads, blocksPerSm, 0, plan.started(blocks).text(), "0", "0",
                             "0", 1);
  ir().createBlock(&kernel_.getBodyRegion());
}

int sharedBytesAfter(MLIRContext *context, int threads,
                     function_ref<void(KernelBuilder &)> allocate) {
  const OwningOpRef<ModuleOp> scratch = ModuleOp::create(UnknownLoc::get(context));
  Plan plan(scratch.get());
  KernelBuilder b(plan, "scratch", threads, 1, 1);
  allocate(b);
  return static_cast<int>(b.kernel().getSharedBytes());
}

Location KernelBuilder::locationOf(Here here) {
  const StringRef path = here.file_name();
  return FileLineColLoc::get(ir().getContext(), path.rsplit("templates/").second, here.line(), 0);
}

SmallVector<Value> KernelBuilder::operands(ArrayRef<Val> values) {
  return llvm::map_to_vector(values, [&](Val value) { return operand(value); });
}

Val KernelBuilder::param(const Formula &formula, Type type) {
  if (int number = 0; !StringRef(formula.text()).getAsInteger(10, number))
    return materialize(number, type);
  return wrap(create<ParamOp>(type, formula.text()));
}

Val KernelBuilder::tensorMap(const TensorMapShape &shape) {
  const auto texts = [&](const std::vector<Formula> &formulas) {
    return ir().getStrArrayAttr(
        llvm::map_to_vector(formulas, [](const Formula &each) { return StringRef(each.text()); }));
  };
  return wrap(create<TensorMapOp>(ir().getType<TensorMapType>(), shape.elementBytes,
                                  shape.address.text(), texts(shape.extents), texts(shape.strides),
                                  shape.box));
}

Val KernelBuilder::threadId() { return wrap(create<ThreadIdOp>(i32Type())); }

Val KernelBuilder::blockId() { return wrap(create<BlockIdOp>(i32Type())); }

Val KernelBuilder::shuffle(Val value, Val lane) {
  if (value.constant())
    return value;
  return wrap(create<ShuffleOp>(value.type(), value.value(), operand(lane)));
}

Val KernelBuilder::swap(Val value, int mask) {
  return wrap(create<SwapOp>(value.type(), value.value(), mask));
}

Val KernelBuilder::ballot(Val value) { return wrap(create<BallotOp>(i32Type(), value.value())); }

Val KernelBuilder::overLanes(Val value, Val (*combine)(Val, Val)) {
  for (int distance = 1; distance < warpSize; distance *= 2)
    value = combine(value, swap(value, distance));
  return value;
}

Val KernelBuilder::runningSum(Val value) {
  const Val own = lane();
  Val ofGroup = value;
  for (int size = 1; size < warpSize; size *= 2) {
    const Val ofNeighbours = swap(ofGroup, size);
    value = value + select((own & size) != 0, ofNeighbours, 0);
    ofGroup = ofGroup + ofNeighbours;
  }
  return value;
}

void KernelBuilder::setRegisters(int count) { create<SetRegistersOp>(count); }

RegsType KernelBuilder::regs(Type element, int rows, int columns, Layout layout) {
  return ir().getType<RegsType>(element, rows, columns, layout.threads, layout.lanes,
                                columns == 1 ? 1 : layout.run);
}

Val KernelBuilder::splat(Val value, int rows, int columns, Layout layout) {
  return broadcast(value, regs(typeOf(value), rows, columns, layout));
}

Val KernelBuilder::rowIndices(Val start, int rows, Layout layout) {
  return wrap(create<IotaOp>(regs(i32Type(), rows, 1, layout), operand(start)));
}

Val KernelBuilder::columnIndices(Val start, int columns, Layout layout) {
  return wrap(create<IotaOp>(regs(i32Type(), 1, columns, layout), operand(start)));
}

Val KernelBuilder::broadcast(Val value, RegsType like) {
  const RegsType type = like.withElement(typeOf(value));
  if (!value.isTile())
    return wrap(create<SplatOp>(type, operand(value)));
  if (value.regs() == type)
    return value;
  return elementwise({value, broadcast(0, like)}, [](ValueRange both) { return both.front(); });
}

Val KernelBuilder::reduce(Reduction kind, Val input) {
  return wrap(create<ReduceOp>(input.regs().withColumns(1, 1), kind, input.value()));
}

Val KernelBuilder::reduceInThread(Reduction kind, Val input) {
  const RegsType type = input.regs();
  return wrap(create<ReduceOp>(type.withColumns(type.getLanes(), 1), kind, input.value()));
}

Val KernelBuilder::sumRows(Val input) {
  return wrap(create<SumRowsOp>(input.regs().withRows(1), input.value()));
}

Val KernelBuilder::sumDiagonals(Val input) {
  const int diagonals = input.regs().getRows() + input.regs().getColumns() - 1;
  return wrap(create<SumDiagonalsOp>(
      regs(f32Type(), 1, roundUp(diagonals, warpSize), columnPerLane), input.value()));
}

std::array<Val, 2> KernelBuilder::unzip(Val input) {
  const RegsType type = input.regs();
  const RegsType half = type.withColumns(type.getColumns() / 2, type.getRun() / 2);
  auto op = create<UnzipOp>(half, half, input.value());
  return {wrap(op.getEven()), wrap(op.getOdd())};
}

Val KernelBuilder::zip(Val even, Val odd) {
  const RegsType half = even.regs();
  return wrap(create<ZipOp>(half.withColumns(2 * half.getColumns(), 2 * half.getRun()),
                            even.value(), odd.value()));
}

Val KernelBuilder::columns(Val input, int first, int count) {
  const RegsType type = input.regs();
  return wrap(create<ColumnsOp>(type.withColumns(count, type.getRun()), input.value(), first));
}

Val KernelBuilder::join(ArrayRef<Val> inputs) {
  int columns = 0;
  for (const Val &input : inputs)
    columns += input.regs().getColumns();
  const RegsType first = inputs.front().regs();
  return wrap(create<JoinOp>(first.withColumns(columns, first.getRun()), operands(inputs)));
}

Val KernelBuilder::regroup(Val input) {
  const RegsType type = input.regs();
  return wrap(create<RegroupOp>(type.withColumns(type.getColumns(), 4), input.value()));
}

Val KernelBuilder::any(Val input) {
  return input.isTile() ? wrap(create<AnyOp>(boolType(), input.value())) : input;
}

Val KernelBuilder::holdsFinite(Val input) {
  return wrap(create<HoldsFiniteOp>(boolType(), input.value()));
}

Val KernelBuilder::unpackBits(Val input, int columns, Layout layout) {
  return wrap(
      create<UnpackBitsOp>(regs(boolType(), rowsOf(input), columns, layout), input.value()));
}

Val KernelBuilder::spread(Val input, int columns, Layout layout) {
  return wrap(create<SpreadOp>(regs(input.element(), 1, columns, layout), input.value()));
}

Val KernelBuilder::element(Val input) {
  return wrap(create<ElementOp>(input.element(), input.value()));
}

Val KernelBuilder::convert(Val input, Type element) {
  if (input.element() == element)
    return input;
  if (!element.isF32() && !widensDirectly(input.regs(), element))
    input = convert(input, f32Type());
  return wrap(create<ConvertOp>(input.regs().withElement(element), input.value()));
}

Val KernelBuilder::convertNibbles(Val input, Type element) {
  const RegsType type = input.regs().withElement(element);
  return wrap(
      create<ConvertOp>(type.withColumns(2 * type.getColumns(), 2 * type.getRun()), input.value()));
}

Val KernelBuilder::mmaTransposed(Val a, Val b, Here here) {
  const RegsType type = regs(f32Type(), rowsOf(a), rowsOf(b), fragment);
  return wrap(createAt<MmaOp>(here, type, a.value(), b.value(), Value(), true));
}

Val KernelBuilder::mma(Val a, Val b, Val addend, Here here) {
  return wrap(createAt<MmaOp>(here, addend.type(), a.value(), b.value(), addend.value(), false));
}

Val KernelBuilder::mmaTransposedNibbles(Val a, Val b, Here here) {
  const RegsType type = regs(f32Type(), rowsOf(a), rowsOf(b), fragment);
  return wrap(createAt<MmaOp>(here, type, a.value(), b.value(), Value(), true, false, true));
}

Val KernelBuilder::mmaNibbles(Val a, Val b, Val addend, Here here) {
  return wrap(createAt<MmaOp>(here, addend.type(), a.value(), b.value(), addend.value(), false,
                              false, true));
}

Val KernelBuilder::mmaOfTransposed(Val a, Val b, Here here) {
  const RegsType type = regs(f32Type(), a.shared().getColumns(), b.shared().getColumns(), fragment);
  return wrap(createAt<MmaOp>(here, type, a.value(), b.value(), Value(), false, true));
}

Val KernelBuilder::mmaAsyncTransposed(Val a, Val b, Here here) {
  const Type sum = b.shared().getElement().isInteger() ? i32Type() : f32Type();
  const auto type = ir().getType<PendingType>(regs(sum, 16, rowsOf(b), fragment));
  return wrap(createAt<MmaAsyncOp>(here, type, a.value(), b.value(), Value(), true));
}

Val KernelBuilder::mmaAsync(Val a, Val b, Val addend, Here here) {
  const auto type = ir().getType<PendingType>(addend.regs());
  return wrap(createAt<MmaAsyncOp>(here, type, a.value(), b.value(), addend.value(), false));
}

Val KernelBuilder::mmaAsyncOfTransposed(Val a, Val b, Here here) {
  const auto type =
      ir().getType<PendingType>(regs(f32Type(), 16, b.shared().getColumns(), fragment));
  return wrap(createAt<MmaAsyncOp>(here, type, a.value(), b.value(), Value(), false, true));
}

Val KernelBuilder::mmaWait(Val pending, Here here) {
  return wrap(createAt<MmaWaitOp>(here, mlir::cast<PendingType>(pending.type()).getTile(),
                                  pending.value()));
}

int KernelBuilder::reserveShared(int bytes, int alignment) {
  const int offset = roundUp(sharedEnd_, alignment);
  sharedEnd_ = offset + bytes;
  kernel_.setSharedBytes(std::max<uint32_t>(kernel_.getSharedBytes(), sharedEnd_));
  return offset;
}

Val KernelBuilder::alloc(Type element, int rows, int columns, int slots, Val shift) {
  const auto type = ir().getType<SharedType>(element, rows, columns, rows);
  return wrap(
      create<AllocOp>(type, shift.value(), reserveShared(type.bytes() * slots, 1024), slots));
}

Val KernelBuilder::view(Val source, Val slot, Val row, Val column, int rows, int columns) {
  const auto type = ir().getType<SharedType>(source.shared().getElement(), rows, columns,
                                             source.shared().getPanelRows());
  return wrap(create<ViewOp>(type, source.value(), operand(slot), operand(row), operand(column)));
}

Val KernelBuilder::slot(Val source, Val index) {
  return view(source, index, 0, 0, rowsOf(source), source.shared().getColumns());
}

Val KernelBuilder::viewRows(Val source, Val first, int rows) {
  return view(source, 0, first, 0, rows, source.shared().getColumns());
}

Val KernelBuilder::viewColumns(Val source, Val first, int columns) {
  return view(source, 0, 0, first, rowsOf(source), columns);
}

Val KernelBuilder::load(Val source, Layout layout, Here here) {
  const SharedType type = source.shared();
  return wrap(createAt<LoadOp>(
      here, regs(type.getElement(), type.getRows(), type.getColumns(), layout), source.value()));
}

void KernelBuilder::store(Val value, Val target, Val valid, Here here) {
  createAt<StoreOp>(here, value.value(), target.value(), valid.value());
}

void KernelBuilder::transposeBytes(Val source, Val target, Val part, int parts, Here here) {
  createAt<TransposeBytesOp>(here, source.value(), target.value(), operand(part), parts);
}

Val KernelBuilder::loadWindows(Val source, Val starts, int columns, Layout layout, Here here) {
  const RegsType type = regs(source.shared().getElement(), rowsOf(starts), columns, layout);
  return wrap(createAt<LoadWindowsOp>(here, type, source.value(), starts.value()));
}

void KernelBuilder::storeWindows(Val value, Val target, Val starts, Here here) {
  createAt<StoreWindowsOp>(here, value.value(), target.value(),
                           broadcast(starts, value.regs().withColumns(1, 1)).value());
}

Val KernelBuilder::read(Val address, Val valid, Type stored, Type result) {
  return elementwise({address, valid}, [&](ValueRange scalars) -> Value {
    return create<ReadOp>(result, scalars[0], scalars[1], stored);
  });
}

void KernelBuilder::prefetch(Val address, Val valid) {
  create<PrefetchOp>(address.value(), valid.value());
}

Val KernelBuilder::gather(const GlobalRows &source, RegsType type, Here here) {
  const RegsType column = type.withColumns(1, 1);
  return wrap(createAt<GatherOp>(here, type, broadcast(source.addresses, column).value(),
                                 broadcast(source.valid, column).value(), stepOf(source),
                                 source.width));
}

void KernelBuilder::scatter(Val value, const GlobalRows &target, Here here) {
  const RegsType column = value.regs().withColumns(1, 1);
  createAt<ScatterOp>(here, value.value(), broadcast(target.addresses, column).value(),
                      broadcast(target.valid, column).value(), stepOf(target), target.width);
}

void KernelBuilder::add(Val value, Val addresses, Val valid, Here here) {
  createAt<AddOp>(here, value.value(), broadcast(addresses, value.regs()).value(),
                  broadcast(valid, value.regs()).value());
}

void KernelBuilder::addFragment(Val value, Val address, Val staging, Here here) {
  createAt<AddFragmentOp>(here, value.value(), operand(address),
                          staging.isAbsent() ? mlir::Value() : staging.value());
}

void KernelBuilder::addWait() { create<AddWaitOp>(); }

Val KernelBuilder::readFragment(Val address, int columns, Here here) {
  return wrap(
      createAt<ReadFragmentOp>(here, regs(f32Type(), 16, columns, fragment), operand(address)));
}

void KernelBuilder::copyRows(const GlobalRows &source, Val target, Val readOnce, Here here) {
  createAt<CopyRowsOp>(here, broadcast(source.addresses, source.valid.regs()).value(),
                       source.valid.value(), target.value(), readOnce.value(), source.width);
}

void KernelBuilder::copyWords(Val addresses, Val valid, Val target, Here here) {
  createAt<CopyWordsOp>(here, broadcast(addresses, valid.regs()).value(), valid.value(),
                        target.value());
}

void KernelBuilder::copyCommit() { create<CopyCommitOp>(); }

void KernelBuilder::copyWait(int pending) { create<CopyWaitOp>(pending); }

void KernelBuilder::copyBox(Val map, ArrayRef<Val> coordinates, Val target, Val ring, Val step,
                            bool readOnce, Here here) {
  createAt<CopyBoxOp>(here, map.value(), target.value(), ring.value(), operand(step),
                      operands(coordinates), readOnce);
}

Val KernelBuilder::count(Val address, Val period, bool ordered, Here here) {
  return wrap(createAt<CountOp>(here, i32Type(), address.value(), operand(period), ordered));
}

Val KernelBuilder::ring(int slots, size_t words, int readers, Here here) {
  const auto type = ir().getType<RingType>(slots, static_cast<int>(words), 1);
  return wrap(createAt<RingOp>(here, type, reserveShared(type.bytes(), 16), readers));
}

void KernelBuilder::acquire(Val ring, Val step, Here here) {
  createAt<AcquireOp>(here, ring.value(), operand(step));
}

void KernelBuilder::commit(Val ring, Val step, int bytes, const Variables &message, Here here) {
  createAt<CommitOp>(here, ring.value(), operand(step), message.values(), bytes);
}

void KernelBuilder::wait(Val ring, Val step, const Variables &message, Here here) {
  const SmallVector<Type> words(message.size(), i32Type());
  message.assign(*this, createAt<WaitOp>(here, words, ring.value(), operand(step)).getResults());
}

void KernelBuilder::release(Val ring, Val step, int threads, Here here) {
  createAt<ReleaseOp>(here, ring.value(), operand(step), threads);
}

void KernelBuilder::fence() { create<FenceOp>(); }

void KernelBuilder::barrier(Val id, int threads, bool arriveOnly, Here here) {
  createAt<BarrierOp>(here, operand(id), threads, arriveOnly);
}

int KernelBuilder::reserveBarriers(int count) {
  constexpr int namedBarriers = 16;
  if (barriers_ + count > namedBarriers)
    fail(ErrorKind::Internal, "a block has only {} named barriers", namedBarriers);
  return std::exchange(barriers_, barriers_ + count);
}

} // namespace treadle::templates
