// The CUDA device, against the fake driver.
#include "runtime/Fail.h"
#include "runtime/cuda/Assembler.h"
#include "tests/unit/runtime/Heap.h"
#include "tests/unit/runtime/Toys.h"
#include "tests/unit/runtime/fake/FakeDriver.h"

#include <latch>
#include <mutex>
#include <random>
#include <set>
#include <thread>

namespace treadle::test {
namespace {

/// What a launch of scale's first entry was given.
struct Seen {
  uint64_t workspace;
  uint64_t counters;
  CUstream stream;
  int device;
};

Settings fakeSettings() {
  Settings settings = plainSettings();
  settings.driverLibrary = TREADLE_FAKE_DRIVER;
  return settings;
}

void enter(int device) {
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, device);
  cuCtxPushCurrent(context);
}

CUcontext currentContext() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  return context;
}

class Cuda : public testing::Test {
protected:
  Status run(const CallOptions &options = {}) { return kernel.call(call.arguments, options); }

  Seen watch(const CallOptions &options = {}) {
    Seen seen{};
    driver.onLaunch = [&](const FakeLaunch &launch) {
      if (launch.entry == "stage")
        seen = {launch.parameter<uint64_t>(3), launch.parameter<uint64_t>(5), launch.stream,
                launch.device};
      return CUDA_SUCCESS;
    };
    EXPECT_TRUE(succeeded(run(options)));
    driver.onLaunch = nullptr;
    return seen;
  }

  CUstream newStream() {
    if (!currentContext())
      enter(0);
    CUstream stream = nullptr;
    cuStreamCreate(&stream, 0);
    return streams.emplace_back(stream, cuStreamDestroy).get();
  }

  std::shared_ptr<CUgraphExec_st> capture(CUstream stream, const std::function<void()> &body) {
    cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    body();
    CUgraph graph = nullptr;
    EXPECT_EQ(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
    CUgraphExec runnable = nullptr;
    cuGraphInstantiate(&runnable, graph, 0);
    cuGraphDestroy(graph);
    return {runnable, cuGraphExecDestroy};
  }

  void restart(const Settings &settings, const Toy &toy = scaleToy()) {
    runtime = std::make_shared<Runtime>(settings);
    kernel = kernelOf(runtime, toy);
  }

  FakeDriver &driver = resetFakeDriver();
  std::vector<std::shared_ptr<CUstream_st>> streams;
  std::shared_ptr<Runtime> runtime = std::make_shared<Runtime>(fakeSettings());
  Kernel kernel = kernelOf(runtime, scaleToy());
  ScaleCall call{3, 5, 0};
};

TEST_F(Cuda, SaysWhatIsWrongWithTheDriver) {
  driver.version = 11080;
  EXPECT_TRUE(failed(run(), ErrorKind::Device, "supports CUDA 11.8, but Treadle needs CUDA 12.0"));
  driver.version = 13000;
  driver.initResult = CUDA_ERROR_STUB_LIBRARY;
  EXPECT_TRUE(failed(run(), ErrorKind::Device, "no CUDA driver was found"));
  driver.initResult = CUDA_ERROR_NO_DEVICE;
  EXPECT_TRUE(failed(run(), ErrorKind::Device, "cannot start CUDA: no CUDA-capable device"));
  driver.initResult = CUDA_SUCCESS;
  EXPECT_TRUE(succeeded(run()));

  Settings missing = fakeSettings();
  missing.driverLibrary = "libnothing.so.1";
  restart(missing);
  EXPECT_TRUE(failed(run(), ErrorKind::Device, "no CUDA driver was found (libnothing.so.1"));
  EXPECT_TRUE(failed(run(), ErrorKind::Device, "needs NVIDIA driver 525 or later"));
}

TEST_F(Cuda, SaysWhenThePtxIsNewerThanTheDriver) {
  driver.version = 12060;
  Variant variant = scaleToy().variant("sm_90a", {});
  variant.ptx.replace(0, 12, ".version 8.6");
  EXPECT_TRUE(failed(guarded([&] { runtime->gpus().get(0).load(variant); }), ErrorKind::Device,
                     "supports CUDA 12.6, but this kernel is PTX 8.6, which needs CUDA 12.7"));
}

TEST_F(Cuda, SaysWhatIsWrongWithTheGpu) {
  driver.gpus = {{"Fake T4", 75}, {"Fake L4", 89, 99 * 1024}};
  EXPECT_TRUE(failed(run(), ErrorKind::Unsupported,
                     "GPU 0 (Fake T4) has compute capability 7.5, but Treadle needs 8.0"));
  EXPECT_TRUE(failed(kernel.call(ScaleCall(3, 5, 2).arguments), ErrorKind::Device,
                     "there is no GPU 2: CUDA sees 2"));
  const ScaleCall onL4(3, 5, 1);
  EXPECT_TRUE(failed(kernel.call(onL4.arguments, {.target = "sm_90a"}), ErrorKind::Unsupported,
                     "target sm_90a does not run on Fake L4"));
  Toy greedy = scaleToy();
  greedy.plan.launches[0].sharedBytes = 150000;
  restart(fakeSettings(), greedy);
  EXPECT_TRUE(failed(kernel.call(onL4.arguments, {.target = "sm_80"}), ErrorKind::Unsupported,
                     "needs 150000 bytes of shared memory, but Fake L4 has 101376"));
}

TEST_F(Cuda, PicksTheTargetFromTheGpu) {
  const std::map<int, std::string> targets{{80, "sm_80"},   {86, "sm_86"},   {87, "sm_86"},
                                           {89, "sm_89"},   {90, "sm_90a"},  {100, "sm_100"},
                                           {103, "sm_100"}, {120, "sm_120"}, {121, "sm_120"}};
  for (const auto &[capability, target] : targets) {
    driver.gpus[0].capability = capability;
    restart(fakeSettings());
    EXPECT_EQ(runtime->gpus().get(0).target(), target);
  }
}

TEST_F(Cuda, AssemblesAnOlderTargetForTheGpuAtHand) {
  const TemporaryFolder folder;
  Settings settings = fakeSettings();
  settings.assembler = AssemblerChoice::Ptxas;
  settings.cacheDirectory = folder.path();
  restart(settings);
  ASSERT_TRUE(succeeded(run({.target = "sm_80"})));
  EXPECT_EQ(driver.cubinLoads, 1);
  const Variant variant = *sourceOf(kernel).variant(
      {"sm_80", {{"width", 0}}, runtime->gpus().get(0).assemblerFor("sm_80").get()});
  EXPECT_EQ(variant.architecture, "sm_90");

  driver.cubinResult = CUDA_ERROR_NO_BINARY_FOR_GPU;
  restart(settings);
  ASSERT_TRUE(succeeded(run({.target = "sm_80"})));
  EXPECT_EQ(runtime->cache().stats().diskHits, 1U);
  EXPECT_EQ(driver.ptxLoads, 1);
}

TEST_F(Cuda, UsesTheTensorsDeviceAndLeavesTheContextAsItWas) {
  EXPECT_EQ(watch().device, 0);
  EXPECT_EQ(currentContext(), nullptr);
  enter(1);
  auto *const before = currentContext();
  EXPECT_EQ(watch().device, 0);
  EXPECT_EQ(currentContext(), before);
  call.tensor(ScaleCall::X).device = call.tensor(ScaleCall::Out).device = 1;
  EXPECT_EQ(watch().device, 1);
  EXPECT_EQ(driver.ptxLoads, 2);
}

TEST_F(Cuda, LoadsAgainAfterTheDeviceIsReset) {
  ASSERT_TRUE(succeeded(run()));
  cuDevicePrimaryCtxReset(0);
  EXPECT_TRUE(succeeded(run()));
  EXPECT_EQ(driver.ptxLoads, 2);
}

TEST_F(Cuda, PassesParametersAndAttributesOnTheCallersStream) {
  Toy toy = scaleToy();
  toy.plan.launches[1].clusterSize = 3;
  toy.plan.launches[1].startsEarly = true;
  restart(fakeSettings(), toy);
  call.arguments[ScaleCall::Bias] = int64_t{-7};
  call.arguments[ScaleCall::Factor] = 0.5;
  CUstream stream = newStream();
  driver.onLaunch = [&](const FakeLaunch &launch) {
    const bool isSecond = launch.entry == "finish";
    EXPECT_EQ(launch.stream, stream);
    EXPECT_EQ(launch.blocks, 3U);
    EXPECT_EQ(launch.clusterSize, isSecond ? 3U : 1U);
    EXPECT_EQ(launch.startsEarly, isSecond);
    EXPECT_EQ(launch.parameter<float *>(isSecond ? 3 : 0), (isSecond ? call.out : call.x).data());
    EXPECT_EQ(launch.parameter<int32_t>(1), 5);
    EXPECT_EQ(launch.parameter<float>(6), 0.5F);
    EXPECT_EQ(launch.parameter<int32_t>(7), isSecond ? -7 : 0);
    return CUDA_SUCCESS;
  };
  ASSERT_TRUE(succeeded(run({.stream = stream})));
  EXPECT_TRUE(succeeded(kernel.call(ScaleCall(0, 5, 0).arguments)));
  EXPECT_TRUE(succeeded(kernel.prepare(call.arguments)));
  EXPECT_EQ(driver.launches, 2);
}

TEST_F(Cuda, LaunchesNothingIfALaterLaunchIsOutOfRange) {
  Toy toy = scaleToy();
  toy.plan.launches[1].arguments[1].value = "x.shape[1] * 1000000000";
  restart(fakeSettings(), toy);
  EXPECT_TRUE(failed(run(), ErrorKind::Argument, "a size or stride of 'x' is 5000000000"));
  EXPECT_EQ(driver.launches, 0);
}

TEST_F(Cuda, NoParameterIsLeftFromAnEarlierCall) {
  Toy toy = scaleToy();
  toy.plan.launches[1].arguments[1].value = "x.shape[1] * 500000000";
  restart(fakeSettings(), toy);
  std::tuple<uint32_t, float *, float, int32_t> seen;
  driver.onLaunch = [&](const FakeLaunch &launch) {
    seen = {launch.parameter<uint32_t>(1), launch.parameter<float *>(3), launch.parameter<float>(6),
            launch.parameter<int32_t>(7)};
    return CUDA_SUCCESS;
  };
  // Calls that launch nothing, and calls that fail half-way, come between the others.
  std::mt19937 random(0);
  for (int i = 0; i < 300; ++i) {
    const int rows = random() % 2;
    const uint32_t columns = 7 + (random() % 3);
    const int32_t bias = random() % 2;
    ScaleCall next(rows, columns, 0);
    next.arguments[ScaleCall::Factor] = static_cast<double>(i);
    next.arguments[ScaleCall::Bias] = int64_t{bias};
    const bool fits = rows == 0 || columns < 9;
    ASSERT_EQ(kernel.call(next.arguments).ok(), fits);
    if (rows > 0 && fits)
      ASSERT_EQ(seen,
                std::tuple(columns * 500000000, next.out.data(), static_cast<float>(i), bias));
  }
}

TEST_F(Cuda, ReportsAFailedLaunchAndRestoresTheCounters) {
  int32_t *counters = nullptr;
  driver.onLaunch = [&](const FakeLaunch &launch) {
    counters = launch.parameter<int32_t *>(5);
    counters[2] = 1;
    return launch.entry == "finish" ? CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES : CUDA_SUCCESS;
  };
  EXPECT_TRUE(failed(run(), ErrorKind::Device, "cannot launch 'finish' with 3 blocks on GPU 0"));
  EXPECT_EQ(counters[2], 0);
}

TEST_F(Cuda, EncodesATensorMapOnlyWhenItChanges) {
  restart(fakeSettings(), cornerToy());
  std::vector<int16_t> memory(2048);
  FakeTensorMap map{};
  driver.onLaunch = [&](const FakeLaunch &launch) {
    map = launch.parameter<FakeTensorMap>(1);
    return CUDA_SUCCESS;
  };
  const auto copy = [&](size_t offset, int64_t rows) {
    return kernel.callByName({{"x", tensorAt(&memory[offset], DType::I16, {rows, 64}, 0)},
                              {"out", tensorAt(&memory[1024], DType::I16, {8, 64}, 0)}});
  };
  ASSERT_TRUE(copy(0, 9) && copy(0, 9));
  EXPECT_EQ(driver.encodings, 1);
  EXPECT_EQ(std::tuple(map.rank, map.extents[1], map.strides[0], map.box[1]),
            std::tuple(2U, 9U, 128U, 8U));
  EXPECT_TRUE(failed(copy(1, 9), ErrorKind::Device, "cannot encode a tensor map"));
  ASSERT_TRUE(succeeded(copy(0, 9)));
  EXPECT_EQ(map.address, reinterpret_cast<uint64_t>(memory.data()));
  const int waits = driver.streamWaits;
  ASSERT_TRUE(succeeded(copy(0, 0)));
  EXPECT_EQ(driver.streamWaits, waits);
  EXPECT_EQ(map.extents[1], 1U);
  EXPECT_EQ(std::memcmp(reinterpret_cast<void *>(map.address), memory.data(), 128), 0);
}

TEST_F(Cuda, AHundredThousandWarmCallsAllocateNothing) {
  const ScaleCall calls[] = {{9, 30, 0}, {2, 7, 0}, {5, 100, 0}};
  for (const ScaleCall &next : calls)
    ASSERT_TRUE(succeeded(kernel.call(next.arguments)));
  const auto before = std::tuple(heapAllocations(), +driver.allocations, +driver.memsets);
  bool allSucceeded = true;
  for (int i = 0; i < 100'000; ++i)
    allSucceeded &= kernel.call(calls[i % 3].arguments).ok();
  EXPECT_EQ(std::tuple(heapAllocations(), +driver.allocations, +driver.memsets), before);
  EXPECT_TRUE(allSucceeded);
  EXPECT_EQ(runtime->cache().stats().compiles, 2U);
  EXPECT_EQ(runtime->cache().stats().memoryHits, 100'001U);
}

TEST_F(Cuda, MemoryIsBoundedOverAThousandKernels) {
  Settings settings = fakeSettings();
  settings.memoryCacheBytes = 1 << 20;
  restart(settings);
  int64_t afterWarmUp = 0;
  for (int i = 0; i < 1000; ++i) {
    ASSERT_TRUE(succeeded(kernelOf(runtime, scaleToy(), std::to_string(i)).call(call.arguments)));
    ASSERT_LT(driver.liveModules, 100);
    if (i == 200)
      afterWarmUp = heapBytesInUse();
  }
  EXPECT_LT(heapBytesInUse() - afterWarmUp, 256 << 10);
  restart(settings);
  EXPECT_EQ(driver.liveModules, 0);
  EXPECT_EQ(driver.liveAllocations, 0);
}

TEST_F(Cuda, EachStreamHasItsOwnScratch) {
  const CallOptions first{.stream = newStream()};
  const Seen a = watch(first);
  const Seen b = watch({.stream = newStream()});
  EXPECT_NE(a.workspace, b.workspace);
  EXPECT_NE(a.counters, b.counters);
  EXPECT_EQ(watch(first).workspace, a.workspace);
  EXPECT_EQ(reinterpret_cast<int32_t *>(b.counters)[2], 0);

  alignas(16) std::array<float, 15> own{};
  const Seen supplied = watch({first.stream, own.data(), sizeof own});
  EXPECT_EQ(supplied.workspace, reinterpret_cast<uint64_t>(own.data()));
  EXPECT_EQ(supplied.counters, a.counters);
}

TEST_F(Cuda, NewScratchIsClearedWithoutWaiting) {
  ASSERT_TRUE(succeeded(run()));
  ASSERT_TRUE(succeeded(run({.stream = newStream()})));
  ASSERT_TRUE(succeeded(kernel.call(ScaleCall(5000, 5, 0).arguments)));
  EXPECT_EQ(driver.memsets, 3);
  EXPECT_EQ(driver.streamWaits, 0);
}

TEST_F(Cuda, ScratchIsBoundedOverManyStreams) {
  driver.onLaunch = [](const FakeLaunch &launch) {
    return launch.parameter<int32_t *>(5)[2] == 0 ? CUDA_SUCCESS : CUDA_ERROR_ASSERT;
  };
  for (int i = 0; i < 500; ++i)
    ASSERT_TRUE(succeeded(run({.stream = newStream()})));
  EXPECT_EQ(driver.liveAllocations, 2 * 128);
}

TEST_F(Cuda, TheFirstCallMayBeCapturedAndEachGraphOwnsItsScratch) {
  CUstream stream = newStream();
  Seen first{};
  Seen second{};
  auto graph = capture(stream, [&] {
    first = watch({.stream = stream});
    EXPECT_EQ(watch({.stream = stream}).workspace, first.workspace);
  });
  EXPECT_EQ(reinterpret_cast<int32_t *>(first.counters)[2], 0);
  const auto other = capture(stream, [&] { second = watch({.stream = stream}); });
  const Seen eager = watch({.stream = stream});
  EXPECT_EQ((std::set{first.workspace, second.workspace, eager.workspace, first.counters,
                      second.counters, eager.counters})
                .size(),
            6U);

  graph.reset();
  const auto third =
      capture(stream, [&] { EXPECT_EQ(watch({.stream = stream}).workspace, first.workspace); });
  restart(fakeSettings());
  EXPECT_EQ(driver.liveModules, 1) << "graphs outlive the kernel that they captured";
  EXPECT_EQ(driver.liveAllocations, 4);
}

TEST_F(Cuda, AGraphWithTheCallersWorkspaceKeepsItsCountersForGood) {
  CUstream stream = newStream();
  alignas(16) std::array<std::byte, 4096> memory{};
  const CallOptions options{
      .stream = stream, .workspace = memory.data(), .workspaceBytes = memory.size()};
  constexpr size_t mostKept = 1024;
  std::set<uint64_t> counters;
  for (size_t i = 0; i < mostKept + 3; ++i)
    capture(stream, [&] {
      counters.insert(watch(options).counters);
      counters.insert(watch(options).counters);
    });
  EXPECT_EQ(counters.size(), mostKept + 1) << "later graphs give theirs back";
}

TEST_F(Cuda, NothingBreaksACapture) {
  std::vector<Kernel> old;
  for (int i = 0; i < 100; ++i)
    ASSERT_TRUE(old.emplace_back(kernelOf(runtime, scaleToy())).call(call.arguments));
  CUstream stream = newStream();
  capture(stream, [&] {
    old.clear();
    EXPECT_TRUE(succeeded(run({.stream = stream})));
    EXPECT_TRUE(failed(run({.stream = stream, .checkValues = true}), ErrorKind::Unsupported,
                       "being captured"));
  });
}

TEST_F(Cuda, TheCheckingModeReadsValuesBack) {
  std::array<int32_t, 3> ids{0, 9, 1};
  call.arguments[ScaleCall::Ids] = tensorAt(ids.data(), DType::I32, {3}, 0);
  EXPECT_TRUE(failed(run({.checkValues = true}), ErrorKind::Argument, "ids[1] is 9, but x has 5"));
  EXPECT_EQ(driver.launches, 0);
}

TEST_F(Cuda, ThreadsShareAKernelAndAStream) {
  // Whoever launches "stage" on a stream must launch "finish" before anyone else uses its scratch.
  std::atomic<int> inProgress = 0;
  thread_local const ScaleCall *mine = nullptr;
  driver.onLaunch = [&](const FakeLaunch &launch) {
    const bool isFirst = launch.entry == "stage";
    const bool isAlone = isFirst ? ++inProgress == 1 : --inProgress == 0;
    std::this_thread::yield();
    const bool isMine =
        launch.parameter<const float *>(isFirst ? 0 : 3) == (isFirst ? mine->x : mine->out).data();
    return isAlone && isMine ? CUDA_SUCCESS : CUDA_ERROR_ASSERT;
  };
  constexpr int count = 40;
  std::latch start(count);
  std::vector<std::jthread> threads;
  for (int i = 0; i < count; ++i)
    threads.emplace_back([&, i] {
      const ScaleCall own(1 + (3 * i), 10 + i, 0);
      mine = &own;
      start.arrive_and_wait();
      for (int round = 0; round < 20; ++round)
        ASSERT_TRUE(succeeded(kernel.call(own.arguments)));
    });
  threads.clear();
  EXPECT_EQ(runtime->cache().stats().compiles, 2U);
}

TEST_F(Cuda, AForkedChildIsToldThatItCannotUseTheGpu) {
  ASSERT_TRUE(succeeded(run()));
  EXPECT_TRUE(childSucceeded(forkChild([&] {
    return failed(run(), ErrorKind::Device, "forked") &&
           kernel.call(ScaleCall(3, 5, Tensor::host).arguments, {.backend = Backend::Simulator});
  })));
}

TEST_F(Cuda, TimesEachReplayOfAGraph) {
  int flushes = 0;
  const auto times = runtime->gpus().get(0).timeGraph(
      [&](void *stream) { run({.stream = stream}).value(); }, 3, [&](void *) { ++flushes; });
  EXPECT_EQ(times, std::vector<double>(3, 250));
  EXPECT_EQ(flushes, 3);
}

} // namespace
} // namespace treadle::test
