#include "tests/unit/simulator/Harness.h"

#include "treadle/error.h"

namespace treadle::test {
namespace {

constexpr uint64_t seeds = 24;
constexpr uint64_t quickIdleLimit = 200'000;

constexpr std::string_view prologue = R"(
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry snippet(.param .align 128 .b8 map[128], .param .u64 .ptr .align 1 in, .param .u64 out)
{
.reg .b32 %r<64>, %t, %lane, %warp, %s;
.reg .b64 %d<16>, %in, %out, %map, %mine;
.reg .b16 %h<4>;
.reg .pred %p<8>;
mov.u32 %t, %tid.x; and.b32 %lane, %t, 31; shr.u32 %warp, %t, 5; mov.u32 %s, dynamic;
ld.param.u64 %in, [in]; ld.param.u64 %out, [out]; mov.b64 %map, map; cvta.param.u64 %map, %map;
mad.wide.u32 %mine, %t, 4, %out;
)";

struct Parameters {
  TensorMap map;
  void *in;
  void *out;
};

} // namespace

Variant variantOf(const Snippet &snippet) {
  Variant variant;
  variant.target = "sm_90a";
  variant.ptx = ".version 8.4\n.target sm_90a\n.address_size 64\n" + snippet.declarations +
                std::string(prologue) + snippet.body + "\nret;\n}\n";
  Launch &launch = variant.plan.launches.emplace_back();
  launch.entry = "snippet";
  launch.threads = snippet.threads;
  launch.sharedBytes = snippet.sharedBytes;
  using Type = LaunchArgument::Type;
  launch.arguments = {{Type::TensorMap}, {Type::I64}, {Type::I64}};
  return variant;
}

Words run(Device &device, const Variant &variant, const Snippet &snippet) {
  const auto release = [&](void *memory) { device.release(memory); };
  using Buffer = std::unique_ptr<void, decltype(release)>;
  Words output(snippet.outputWords);
  const size_t inputBytes = std::span(snippet.input).size_bytes();
  const size_t outputBytes = std::span(output).size_bytes();
  const Buffer in(device.allocate(inputBytes), release);
  const Buffer out(device.allocate(outputBytes), release);
  device.upload(in.get(), snippet.input.data(), inputBytes);
  device.clear(out.get(), outputBytes, nullptr);

  Parameters parameters{{}, in.get(), out.get()};
  if (std::optional<TensorMapFields> fields = snippet.map) {
    fields->address += reinterpret_cast<uint64_t>(in.get());
    device.encodeTensorMap(*fields, parameters.map);
  }
  const auto bytes = std::as_bytes(std::span(&parameters, 1));
  const auto module = device.load(variant);
  module->launch(0, {snippet.blocks, bytes.first(offsetof(Parameters, out) + sizeof(void *))});
  device.download(output.data(), out.get(), outputBytes);
  return output;
}

Words simulate(const Snippet &snippet, const SimulatorOptions &options) {
  return run(*makeSimulator(options), variantOf(snippet), snippet);
}

testing::AssertionResult gives(const Snippet &snippet, uint32_t (*expected)(uint32_t)) {
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    const Words output = simulate(snippet, {.seed = seed});
    for (uint32_t i = 0; i < output.size(); ++i)
      if (output[i] != expected(i))
        return testing::AssertionFailure() << "with seed " << seed << ", word " << i << " is "
                                           << output[i] << ", not " << expected(i);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult failsWith(const Snippet &snippet,
                                   const std::vector<std::string> &phrases) {
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    std::string message = "no error";
    try {
      simulate(snippet, {.seed = seed, .idleLimit = quickIdleLimit});
    } catch (const Error &error) {
      message = error.message();
    }
    for (const std::string &phrase : phrases)
      if (message.find(phrase) == std::string::npos)
        return testing::AssertionFailure()
               << "with seed " << seed << ", \"" << phrase << "\" is not in: " << message;
  }
  return testing::AssertionSuccess();
}

Snippet edited(Snippet snippet, std::string_view from, std::string_view to) {
  size_t at = snippet.body.find(from);
  EXPECT_NE(at, std::string::npos) << from;
  for (; at != std::string::npos; at = snippet.body.find(from, at + to.size()))
    snippet.body.replace(at, from.size(), to);
  return snippet;
}

std::string waitFor(const std::string &address, const std::string &parity) {
  return "{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [" + address +
         "], " + parity + "; @!done bra WAIT; }\n";
}

} // namespace treadle::test
