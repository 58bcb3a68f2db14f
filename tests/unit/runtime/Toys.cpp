#include "tests/unit/runtime/Toys.h"

#include "runtime/Fail.h"

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <numeric>

namespace treadle::test {
namespace {

using Type = LaunchArgument::Type;

/// One block per row: `to = from * factor [* count + bias]`, with the counter's own steps round it.
std::string rowEntry(std::string_view name, std::string_view before, std::string_view after) {
  return fmt::format(R"(
.visible .entry {}(.param .u64 from, .param .u32 columns, .param .u64 fromStride, .param .u64 to,
    .param .u64 toStride, .param .u64 counters, .param .f32 factor, .param .u32 bias) {{
  .reg .pred %p<2>;
  .reg .b32 %r<8>;
  .reg .b64 %rd<10>;
  ld.param.u64 %rd0, [from];
  ld.param.u64 %rd1, [fromStride];
  ld.param.u64 %rd2, [to];
  ld.param.u64 %rd3, [toStride];
  ld.param.u64 %rd4, [counters];
  ld.param.u32 %r0, [columns];
  ld.param.f32 %r1, [factor];
  ld.param.u32 %r2, [bias];
  cvt.rn.f32.s32 %r2, %r2;
  mov.u32 %r3, %ctaid.x;
  cvt.u64.u32 %rd5, %r3;
  mad.lo.s64 %rd0, %rd5, %rd1, %rd0;
  mad.lo.s64 %rd2, %rd5, %rd3, %rd2;
  mad.lo.s64 %rd4, %rd5, 4, %rd4;
  mov.u32 %r4, %tid.x;
  setp.eq.u32 %p0, %r4, 0;
  {}
NEXT:
  setp.ge.u32 %p1, %r4, %r0;
  @%p1 bra DONE;
  mul.wide.u32 %rd6, %r4, 4;
  add.s64 %rd7, %rd0, %rd6;
  add.s64 %rd8, %rd2, %rd6;
  ld.global.f32 %r5, [%rd7];
  fma.rn.f32 %r5, %r5, %r1, %r2;
  st.global.f32 [%rd8], %r5;
  add.s32 %r4, %r4, 32;
  bra NEXT;
DONE:
  bar.sync 0;
  {}
  ret;
}}
)",
                     name, before, after);
}

Launch rowLaunch(std::string entry, const std::array<Formula, 5> &fromToAndBias) {
  return {.entry = std::move(entry),
          .blocks = "x.shape[0]",
          .threads = 32,
          .arguments = {{Type::I64, fromToAndBias[0]},
                        {Type::I32, "x.shape[1]"},
                        {Type::I64, fromToAndBias[1]},
                        {Type::I64, fromToAndBias[2]},
                        {Type::I64, fromToAndBias[3]},
                        {Type::I64, "$counters"},
                        {Type::F32, "factor"},
                        {Type::I32, fromToAndBias[4]}}};
}

class ToySource final : public KernelSource {
public:
  ToySource(Runtime &runtime, Toy toy, std::string content)
      : runtime_(runtime), toy_(std::move(toy)), content_(std::move(content)) {}

  const Interface &interface() const override { return toy_.interface; }

  std::shared_ptr<const Variant> variant(const VariantRequest &request) override {
    return runtime_.cache().get(toy_.interface, {content_}, request,
                                [&] { return toy_.variant(request.target, request.traits); });
  }

  /// Only shows what it was given: out[0] = factor.
  void runReference(std::span<const Argument> arguments) override {
    const auto &out = std::get<Tensor>(arguments[ScaleCall::Out]);
    if (out.dtype == DType::F32)
      *static_cast<float *>(out.data) =
          static_cast<float>(std::get<double>(arguments[ScaleCall::Factor]));
  }

private:
  Runtime &runtime_;
  Toy toy_;
  std::string content_;
};

} // namespace

Variant Toy::variant(const std::string &target, const TraitValues &traits) const {
  const std::string header = target == "sm_90a" ? "8.0\n.target sm_90a" : "7.0\n.target sm_80";
  return {target, traits, "toy", plan, ".version " + header + "\n.address_size 64\n" + entries};
}

Toy scaleToy() {
  Toy toy;
  toy.interface = {"scale",
                   {{.name = "x", .isTensor = true, .dtypes = {DType::F32}, .shape = {"", ""}},
                    {.name = "factor", .dtypes = {DType::F32}, .optional = true, .fallback = 2.0},
                    {.name = "bias", .dtypes = {DType::I32}, .optional = true},
                    {.name = "ids",
                     .isTensor = true,
                     .dtypes = {DType::I32, DType::I64},
                     .shape = {"x.shape[0]"},
                     .optional = true},
                    {.name = "out",
                     .isTensor = true,
                     .dtypes = {DType::F32},
                     .shape = {"x.shape[0]", "x.shape[1]"},
                     .written = true,
                     .result = true,
                     .mayEqual = {"x"}}},
                   {{"x.shape[1] <= 1024", "x has {x.shape[1]} columns, but the limit is 1024"}},
                   {{"width", "x.shape[1] > 32", {0, 1}, {"narrow", "wide"}}},
                   {{"ids", "$value >= 0 && $value < x.shape[1]", "x has {x.shape[1]} columns"},
                    {"ids", "$value >= ids[$i - 1]", "the one before is {ids[$i - 1]}"}}};
  const Formula row = "4 * x.shape[1]";
  toy.plan = {{rowLaunch("stage", {"x.address", "x.stride[0]", "$workspace", row, "0"}),
               rowLaunch("finish", {"$workspace", row, "out.address", "out.stride[0]", "bias"})},
              "x.shape[0] * " + row,
              "4 * x.shape[0]"};
  toy.entries = rowEntry("stage", "", "@%p0 atom.global.add.u32 %r6, [%rd4], 1;") +
                rowEntry("finish", "ld.global.u32 %r6, [%rd4];\n  cvt.rn.f32.s32 %r1, %r6;",
                         "mov.u32 %r6, 0;\n  @%p0 st.global.u32 [%rd4], %r6;");
  return toy;
}

Toy cornerToy() {
  Toy toy;
  toy.interface = {"corner",
                   {{.name = "x", .isTensor = true, .dtypes = {DType::I16}, .shape = {"", "64"}},
                    {.name = "out",
                     .isTensor = true,
                     .dtypes = {DType::I16},
                     .shape = {"8", "64"},
                     .written = true,
                     .result = true}}};
  const TensorMapRecipe rows{2, "x.address", {"64", "x.shape[0]"}, {"x.stride[0]"}, {64, 8}};
  toy.plan.launches = {
      {.entry = "corner",
       .blocks = "1",
       .threads = 256,
       .sharedBytes = 64 * 1024,
       .arguments = {{Type::I32, "0"}, {Type::TensorMap, "", rows}, {Type::I64, "out.address"}}}};
  toy.entries = R"(
.extern .shared .align 1024 .b8 shared[];
.visible .entry corner(.param .u32 first, .param .align 128 .b8 map[128], .param .u64 out) {
  .reg .pred %p<2>;
  .reg .b32 %r<6>;
  .reg .b64 %rd<4>;
  ld.param.u32 %r0, [first];
  mov.b64 %rd0, map;
  cvta.param.u64 %rd0, %rd0;
  ld.param.u64 %rd1, [out];
  mov.u32 %r1, %tid.x;
  setp.eq.u32 %p0, %r1, 0;
  mov.u32 %r2, shared;
  add.s32 %r3, %r2, 1024;
  @%p0 mbarrier.init.shared.b64 [%r3], 1;
  fence.proxy.async;
  bar.sync 0;
  @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r3], 1024;
  @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
      [%r2], [%rd0, {%r0, %r0}], [%r3];
WAIT:
  mbarrier.try_wait.parity.shared.b64 %p1, [%r3], 0;
  @!%p1 bra WAIT;
  mad.lo.s32 %r4, %r1, 4, %r2;
  ld.shared.u32 %r5, [%r4];
  mul.wide.u32 %rd2, %r1, 4;
  add.s64 %rd3, %rd1, %rd2;
  st.global.u32 [%rd3], %r5;
  ret;
}
)";
  return toy;
}

Kernel kernelOf(const std::shared_ptr<Runtime> &runtime, Toy toy, std::string content) {
  return makeKernel(runtime,
                    std::make_shared<ToySource>(*runtime, std::move(toy), std::move(content)));
}

Settings plainSettings() {
  Settings settings;
  settings.assembler = AssemblerChoice::Driver;
  return settings;
}

Tensor tensorAt(void *data, DType dtype, std::initializer_list<int64_t> shape, int device) {
  Tensor tensor{data, dtype, static_cast<int>(shape.size()), {}, {}, device};
  std::ranges::copy(shape, tensor.shape.begin());
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; stride *= tensor.shape[axis--])
    tensor.strides[axis] = stride;
  return tensor;
}

ScaleCall::ScaleCall(int64_t rows, int64_t columns, int device)
    : x(rows * columns), out(x.size(), -1), arguments(Out + 1) {
  std::iota(x.begin(), x.end(), 0);
  arguments[X] = tensorAt(x.data(), DType::F32, {rows, columns}, device);
  arguments[Out] = tensorAt(out.data(), DType::F32, {rows, columns}, device);
}

TemporaryFolder::TemporaryFolder() : path_(testing::TempDir() + "treadle test é XXXXXX") {
  if (!mkdtemp(path_.data()))
    fail(ErrorKind::File, "cannot make '{}'", path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

testing::AssertionResult succeeded(const Status &status) {
  return status ? testing::AssertionSuccess()
                : testing::AssertionFailure() << status.error().message();
}

pid_t forkChild(const std::function<bool()> &body) {
  const pid_t child = fork();
  if (child != 0)
    return child;
  constexpr int patienceSeconds = 60;
  alarm(patienceSeconds);
  Result<bool> outcome = guarded(body);
  _exit(outcome && *outcome ? 0 : 1);
}

bool childSucceeded(pid_t child) {
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

} // namespace treadle::test
