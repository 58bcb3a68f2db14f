// The CUDA device on real hardware. Skipped where there is none.
#include "runtime/Fail.h"
#include "runtime/cuda/CudaGpu.h"
#include "tests/unit/runtime/Toys.h"

#include <numeric>
#include <thread>

namespace treadle::test {
namespace {

class RealGpu : public testing::TestWithParam<AssemblerChoice> {
protected:
  void SetUp() override {
    Settings settings;
    settings.assembler = GetParam();
    runtime = std::make_shared<Runtime>(settings);
    const Status found = guarded([&] { gpu = &static_cast<CudaGpu &>(runtime->gpus().get(0)); });
    if (!found)
      GTEST_SKIP() << found.error().message();
  }

  template <typename T>
  Tensor upload(const std::vector<T> &values, DType dtype, std::initializer_list<int64_t> shape) {
    void *memory = gpu->allocate(sizeof(T) * values.size());
    owned.emplace_back(memory, [this](void *last) { gpu->release(last); });
    gpu->upload(memory, values.data(), sizeof(T) * values.size());
    return tensorAt(memory, dtype, shape, 0);
  }

  template <typename T>
  std::vector<T> download(const Tensor &tensor) {
    std::vector<T> values(tensor.shape[0] * tensor.shape[1]);
    gpu->download(values.data(), tensor.data, sizeof(T) * values.size());
    return values;
  }

  std::shared_ptr<Runtime> runtime;
  CudaGpu *gpu = nullptr;
  std::vector<std::shared_ptr<void>> owned;
};

TEST_P(RealGpu, ScalesFromAThreadWithNoContextOnEachTarget) {
  const Kernel kernel = kernelOf(runtime, scaleToy());
  const Tensor x = upload(std::vector<float>(70'000 * 40, 1), DType::F32, {70'000, 40});
  std::jthread([&] {
    for (const std::string_view target : {"", "sm_80", ""})
      EXPECT_TRUE(succeeded(
          kernel.callByName({{"x", x}, {"bias", int64_t{1}}, {"out", x}}, {.target = target})));
  }).join();
  EXPECT_TRUE(download<float>(x) == std::vector<float>(70'000 * 40, 15));
}

TEST_P(RealGpu, CopiesThroughTensorMapsEvenOfEmptyTensors) {
  if (gpu->target() != "sm_90a")
    GTEST_SKIP() << "tensor maps need Hopper";
  const Kernel corner = kernelOf(runtime, cornerToy());
  std::vector<int16_t> from(64);
  std::iota(from.begin(), from.end(), 1);
  for (const int64_t rows : {1, 0}) {
    const Tensor out = upload(std::vector<int16_t>(512, -1), DType::I16, {8, 64});
    ASSERT_TRUE(
        succeeded(corner.callByName({{"x", upload(from, DType::I16, {rows, 64})}, {"out", out}})));
    std::vector<int16_t> expected(from.begin(), from.begin() + (64 * rows));
    expected.resize(512);
    EXPECT_EQ(download<int16_t>(out), expected);
  }
}

TEST_P(RealGpu, GraphsCapturedFromColdReplaySideBySide) {
  constexpr int replays = 200;
  constexpr size_t elements = size_t{512} * 1000;
  const Driver &cuda = gpu->driver();
  const auto check = [&](CUresult result) { cuda.check(result, "test graphs"); };
  CUcontext popped = nullptr;
  check(cuda.cuCtxPushCurrent_v2(gpu->context().handle));
  std::array<Tensor, 2> tensors;
  std::array<CUstream, 2> streams{};
  std::array<CUgraphExec, 2> graphs{};
  for (size_t i = 0; i < graphs.size(); ++i) {
    tensors[i] = upload(std::vector<float>(elements, 1000 * i), DType::F32, {512, 1000});
    check(cuda.cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING));
    check(cuda.cuStreamBeginCapture_v2(streams[0], CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_TRUE(succeeded(
        kernelOf(runtime, scaleToy())
            .callByName(
                {{"x", tensors[i]}, {"factor", 1.0}, {"bias", int64_t{1}}, {"out", tensors[i]}},
                {.stream = streams[0]})));
    CUgraph graph = nullptr;
    check(cuda.cuStreamEndCapture(streams[0], &graph));
    check(cuda.cuGraphInstantiateWithFlags(&graphs[i], graph, 0));
    check(cuda.cuGraphDestroy(graph));
  }
  for (int i = 0; i < 2 * replays; ++i)
    check(cuda.cuGraphLaunch(graphs[i % 2], streams[i % 2]));
  for (size_t i = 0; i < graphs.size(); ++i) {
    EXPECT_TRUE(download<float>(tensors[i]) == std::vector<float>(elements, (1000 * i) + replays));
    check(cuda.cuGraphExecDestroy(graphs[i]));
    check(cuda.cuStreamDestroy_v2(streams[i]));
  }
  check(cuda.cuCtxPopCurrent_v2(&popped));
}

INSTANTIATE_TEST_SUITE_P(Assemblers, RealGpu,
                         testing::Values(AssemblerChoice::Automatic, AssemblerChoice::NvJitLink,
                                         AssemblerChoice::Driver));

} // namespace
} // namespace treadle::test
