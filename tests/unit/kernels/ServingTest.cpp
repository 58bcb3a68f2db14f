// Batches, views and device values as an inference engine produces them, good and bad.
#include "tests/unit/kernels/Harness.h"

#include <sys/mman.h>

namespace treadle::test {
namespace {

const AttentionText paged{.body = "keep k.pos <= q.pos",
                          .qStorage = "ragged",
                          .kvStorage = "paged",
                          .qHeads = 4,
                          .kvHeads = 2};

/// Clamped reads may land on any slot, so none may hold NaN.
void reviveDeadSlots(Inputs &inputs) {
  for (const char *name : {"q", "k", "v"}) {
    const Tensor &tensor = inputs.tensor(name);
    fill(tensor, [&](const Index &at) {
      double value = elementAt(tensor, at);
      return std::isnan(value) ? std::sin(at[0] + 3 * at[1] + 7 * at[2]) : value;
    });
  }
}

class ServingTest : public OnEachTarget {};

TEST_P(ServingTest, PrefillDecodeAndEmptyRequestsMix) {
  for (int sms : {1, 3})
    EXPECT_TRUE(Trial(paged,
                      {.qLengths = {1, 140, 0, 1, 16, 17, 1, 4},
                       .kvLengths = {700, 200, 30, 0, 100, 17, 1, 2}},
                      platform(sms))
                    .matchesReference());
}

TEST_P(ServingTest, MoreRequestsThanLanesMix) {
  Problem problem;
  for (int request = 0; request < 70; ++request) {
    problem.qLengths.push_back(request == 40 ? 33 : request % 5 == 0 ? 0 : 1);
    problem.kvLengths.push_back(request * 7 % 50);
  }
  EXPECT_TRUE(Trial(paged, problem, platform()).matchesReference());
}

TEST_P(ServingTest, LongDecodesAreSplitAndMerged) {
  AttentionText text = paged;
  text.parameters = "window: i32, sinks: f32[HQ]";
  text.body = "keep 0 <= q.pos - k.pos < window or k.pos < 2 weights softmax(sink = sinks[q.head])";
  // The narrow window leaves most splits with no key.
  for (const char *window : {"100000", "300"})
    EXPECT_TRUE(
        Trial(text,
              {.qLengths = {1, 1, 2}, .kvLengths = {5, 6000, 900}, .values = {{"window", window}}},
              platform(12))
            .matchesReference());
}

TEST_P(ServingTest, NoMaskShowsTheSlotsPastARequestsEnd) {
  // Only the first hides them by itself.
  for (const char *keep : {"q.pos > k.pos", "q.pos <= k.pos", "k.pos <= q.pos + 3",
                           "k.pos <= q.pos or k.pos % 2 == 0", "k.pos <= q.row"}) {
    const AttentionText text{
        .body = std::string("keep ") + keep, .qStorage = "ragged", .kvStorage = "paged"};
    EXPECT_TRUE(
        Trial(text, {.qLengths = {50, 3}, .kvLengths = {21, 70}}, platform()).matchesReference());
  }
}

TEST_P(ServingTest, TheSameCallGivesTheSameBits) {
  auto bits = [&](uint64_t seed) {
    Inputs after =
        Trial(paged, {.qLengths = {1, 70, 2}, .kvLengths = {2000, 150, 600}}, {GetParam(), 5, seed})
            .run();
    return bitsOf(after.tensor("out")) + bitsOf(after.tensor("lse"));
  };
  EXPECT_TRUE(bits(1) == bits(2));
}

TEST_P(ServingTest, ARequestIsInvariantToItsBatchMates) {
  for (int64_t queries : {1, 9, 40}) {
    Problem problem{.values = {{"batch_invariant", "true"}}};
    constexpr int64_t chosen = 20;
    for (int64_t request = 0; request < 64; ++request) {
      problem.qLengths.push_back(request == chosen ? queries : request == 3 ? 50 : request % 2);
      problem.kvLengths.push_back(request == chosen ? (queries > 16 ? 300 : 2500) : request);
    }
    Trial trial(paged, problem, platform(4));
    int64_t start = trial.inputs.requests()[chosen].qStart;
    auto bits = [&](const Inputs &after, int64_t first) {
      return bitsOf(narrow(after.tensor("out"), 0, first, queries)) +
             bitsOf(narrow(after.tensor("lse"), 0, first, queries));
    };
    Inputs together = trial.run();
    EXPECT_TRUE(trial.matchesReference(together));

    auto keep = [&](const char *name, int64_t first, int64_t count) {
      trial.inputs[name] = narrow(trial.inputs.tensor(name), 0, first, count);
    };
    for (const char *name : {"q", "out", "lse"})
      keep(name, start, queries);
    keep("kv_lens", chosen, 1);
    keep("page_table", chosen, 1);
    keep("q_starts", 0, 2);
    set(trial.inputs.tensor("q_starts"), {0, queries});
    trial.inputs["max_q_len"] = queries;
    EXPECT_TRUE(bits(trial.run(), 0) == bits(together, start)) << queries << " queries";
  }
}

TEST_P(ServingTest, ARowIsInvariantToHowItsRequestIsCut) {
  constexpr const char *alibi =
      "keep k.pos <= q.pos score dot(q, k) / 8 - s[q.head] * (q.pos - k.pos)";
  constexpr const char *capped = "keep 0 <= q.pos - k.pos < 200 score softcap(dot(q, k) / 8, 30) "
                                 "weights softmax(sink = s[q.head])";
  for (AttentionText text :
       {AttentionText{.body = "keep k.pos <= q.pos", .qHeads = 4},
        {.body = "keep k.pos <= q.pos", .qStorage = "ragged", .qHeads = 4, .dim = 128},
        {.parameters = "s: f32[HQ]", .body = alibi, .qStorage = "ragged"},
        {.parameters = "s: f32[HQ]", .body = capped, .kType = "e4m3"},
        {.body = "keep k.pos <= q.pos", .dim = 320, .vDim = 272, .valuesInKeys = true}}) {
    text.kvStorage = "paged";
    constexpr int64_t queries = 150, history = 190;
    Trial trial(text,
                {.batch = 1,
                 .qLength = queries,
                 .kvLength = history + queries,
                 .values = {{"batch_invariant", "true"}},
                 .logits = Logits::Mixed},
                platform());
    const Inputs whole = trial.run();
    EXPECT_TRUE(trial.matchesReference(whole));

    const bool isRagged = text.qStorage == "ragged";
    const int axis = isRagged ? 0 : 1;
    const auto all = trial.inputs.byName();
    for (const auto &[first, count] : {std::pair{149, 1}, {65, 1}, {100, 4}, {3, 5}, {61, 77}}) {
      for (const char *name : {"q", "out", "lse"})
        trial.inputs[name] = narrow(std::get<Tensor>(all.at(name)), axis, first, count);
      set(trial.inputs.tensor("kv_lens"), {history + first + count});
      if (isRagged) {
        set(trial.inputs.tensor("q_starts"), {0, count});
        trial.inputs["max_q_len"] = int64_t{count};
      }
      const Inputs chunk = trial.run();
      for (const char *name : {"out", "lse"})
        EXPECT_TRUE(bitsOf(chunk.tensor(name)) ==
                    bitsOf(narrow(whole.tensor(name), axis, first, count)))
            << name << ", " << count << " queries from " << first << " of\n"
            << text.str();
    }
  }
}

TEST_P(ServingTest, ViewsMayRepeatOrReverseAnAxis) {
  for (int64_t queries : {1, 40}) {
    Trial trial({.kvHeads = 2}, {.qLength = queries, .kvLength = 150}, platform());
    std::get<Tensor>(trial.inputs["k"]).strides[0] = 0;
    std::get<Tensor>(trial.inputs["v"]).strides[2] = 0;
    EXPECT_TRUE(trial.matchesReference());

    Tensor reversed = narrow(trial.inputs.tensor("v"), 1, 149, 150);
    reversed.strides[1] *= -1;
    trial.inputs["v"] = reversed;
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(ServingTest, AxesOfSizeOneMayHaveAnyStride) {
  Trial trial({.qHeads = 1}, {.batch = 1, .qLength = 40, .kvLength = 50}, platform());
  for (const char *name : {"q", "k", "v", "out"}) {
    std::get<Tensor>(trial.inputs[name]).strides[0] = 3;
    std::get<Tensor>(trial.inputs[name]).strides[2] = -7;
  }
  EXPECT_TRUE(trial.matchesReference());
}

TEST_P(ServingTest, AlignmentMayChangeBetweenCalls) {
  for (Layout layout : {Layout::Padded, Layout::Misaligned, Layout::Padded})
    EXPECT_TRUE(Trial(paged, {.qLength = 20, .kvLength = 40, .layout = layout}, platform())
                    .matchesReference());
}

TEST_P(ServingTest, BadLengthsAndPagesAreClamped) {
  for (int64_t queries : {1, 20})
    for (bool isWide : {false, true}) {
      Trial trial(paged, {.batch = 4, .qLength = queries, .kvLength = 40, .wideIndices = isWide},
                  platform());
      reviveDeadSlots(trial.inputs);
      // These saturate in an i32 tensor.
      int64_t huge = int64_t{1} << 40;
      set(trial.inputs.tensor("kv_lens"), {65, -1, huge, -huge});
      set(trial.inputs.tensor("page_table"), {-1, 3, huge + 2, 14, -huge});
      EXPECT_TRUE(trial.matchesReference());
    }
}

TEST_P(ServingTest, BadStartsAreClamped) {
  for (int64_t queries : {1, 20}) {
    Trial trial({.qStorage = "ragged", .kvStorage = "ragged"},
                {.batch = 4, .qLength = queries, .kvLength = 40}, platform());
    set(trial.inputs.tensor("kv_starts"), {100, 20, INT32_MAX, INT32_MIN, 30});
    EXPECT_TRUE(trial.matchesReference());
    set(trial.inputs.tensor("kv_starts"), {0, 40, 80, 120, 160});
    set(trial.inputs.tensor("q_starts"), {queries, 2 * queries, 1000, -5, -4});
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(ServingTest, OverlappingRequestsStayInsideTheirTensors) {
  for (int64_t queries : {1, 20}) {
    Trial trial(paged, {.batch = 6, .qLength = queries, .kvLength = 600}, platform());
    set(trial.inputs.tensor("q_starts"), {0, INT32_MAX});
    // Which request's result a token keeps is not defined.
    VerifyReport report = compareWithReference(*trial.spec, trial.inputs, trial.run());
    EXPECT_EQ(report.strayWrites, std::vector<std::string>{});
  }
}

TEST_P(ServingTest, ACacheWithNoPagesGivesZeros) {
  for (int64_t queries : {1, 20}) {
    Trial trial(paged, {.qLength = queries, .kvLength = 40}, platform());
    for (const char *name : {"k", "v"})
      trial.inputs[name] = narrow(trial.inputs.tensor(name), 0, 0, 0);
    EXPECT_TRUE(trial.matchesReference());
  }
}

TEST_P(ServingTest, PagesMayLieBeyond32BitOffsets) {
  for (int64_t queries : {1, 20}) {
    Trial trial(paged, {.batch = 1, .qLength = queries, .kvLength = 60}, platform());
    Device &device = trial.device();
    // K and V are views of one buffer, of which only the start of each page is ever touched.
    constexpr int64_t pageStride = int64_t{1} << 30;
    const Tensor &compact = trial.inputs.tensor("k");
    size_t bytes = compact.shape[0] * pageStride * 2;
    std::shared_ptr<void> buffer(
        onGpu() ? device.allocate(bytes)
                : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
        [&](void *memory) { onGpu() ? device.release(memory) : void(munmap(memory, bytes)); });
    ASSERT_NE(buffer.get(), MAP_FAILED);

    DeviceInputs onDevice(trial.inputs, device, onGpu() ? 0 : Tensor::host);
    std::vector<Argument> arguments(onDevice.arguments().begin(), onDevice.arguments().end());
    int64_t pageBytes = compact.strides[0] * 2;
    for (int index : {1, 2}) {
      auto &spread = std::get<Tensor>(arguments[index]);
      spread.data = static_cast<std::byte *>(buffer.get()) + index * pageBytes;
      spread.strides[0] = pageStride;
      for (int64_t page = 0; page < spread.shape[0]; ++page)
        device.upload(addressOf(spread, {page}),
                      addressOf(trial.inputs.tensor(index == 1 ? "k" : "v"), {page}), pageBytes);
    }
    trial.launch(arguments);
    Inputs after = trial.inputs;
    onDevice.download(after);
    EXPECT_TRUE(trial.matchesReference(after));
  }
}

TEST_P(ServingTest, SeventyThousandRequestsFit) {
  if (!onGpu())
    GTEST_SKIP() << "too large for the simulator";
  for (const char *hint : {"1", "1000"})
    EXPECT_TRUE(Trial(paged,
                      {.batch = 70000,
                       .qLength = 1,
                       .kvLength = 5,
                       .pageSize = 8,
                       .values = {{"max_q_len", hint}}},
                      platform())
                    .matchesReference());
}

TEST_P(ServingTest, FullSizeCallsFillTheGpu) {
  if (!onGpu())
    GTEST_SKIP() << "too large for the simulator";
  AttentionText llama = paged;
  llama.qHeads = 32;
  llama.kvHeads = 8;
  llama.dim = 128;
  Problem mixed{.qLengths = std::vector<int64_t>(16, 1),
                .kvLengths = std::vector<int64_t>(16, 1024)};
  mixed.kvLengths[5] = 32768;
  EXPECT_TRUE(Trial(llama, mixed, platform()).matchesReference());
  mixed.qLengths[9] = 1000;
  EXPECT_TRUE(Trial(llama, mixed, platform()).matchesReference());
  llama.qStorage = llama.kvStorage = "dense";
  EXPECT_TRUE(
      Trial(llama, {.batch = 1, .qLength = 4096, .kvLength = 4096}, platform()).matchesReference());
}

TREADLE_ON_EACH_TARGET(ServingTest);

} // namespace
} // namespace treadle::test
