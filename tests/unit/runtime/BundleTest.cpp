#include "runtime/Fail.h"
#include "runtime/artifact/Manifest.h"
#include "runtime/support/Files.h"
#include "tests/unit/runtime/Toys.h"
#include "tests/unit/runtime/fake/FakeDriver.h"
#include "treadle/c.h"
#include "treadle/runtime.h"

#include <cmath>

namespace treadle::test {
namespace {

/// toyArtifact() as the first release wrote it. Every later release must load it, so never rewrite
/// it.
constexpr const char *versionOne = "tests/unit/runtime/fixtures/version1.bundle";
constexpr CallOptions simulated{.backend = Backend::Simulator};

Artifact toyArtifact() {
  const Toy scale = scaleToy();
  const Toy corner = cornerToy();
  return {{{scale.interface,
            {scale.variant("sm_90a", {{"width", 0}}), scale.variant("sm_80", {{"width", 0}}),
             scale.variant("sm_80", {{"width", 1}})}},
           {corner.interface, {corner.variant("sm_90a", {})}}}};
}

TEST(Bundles, OfVersionOneStillRun) {
  const Bundle bundle = Bundle::load(versionOne).value();
  ASSERT_EQ(bundle.kernels().size(), 2U);
  const Kernel scale = bundle.kernel("scale").value();
  for (const int64_t columns : {5, 50}) {
    const ScaleCall call(2, columns, Tensor::host);
    ASSERT_TRUE(succeeded(scale.call(call.arguments, simulated)));
    EXPECT_EQ(call.out.back(), 2 * call.x.back());
  }
  std::vector<int16_t> from(512, 7);
  std::vector<int16_t> to(512);
  ASSERT_TRUE(succeeded(
      bundle.kernel("corner")->callByName({{"x", tensorAt(from.data(), DType::I16, {8, 64})},
                                           {"out", tensorAt(to.data(), DType::I16, {8, 64})}},
                                          simulated)));
  EXPECT_EQ(to, from);
}

TEST(Bundles, SayWhatTheyLack) {
  const Bundle bundle = Bundle::fromBytes(encodeArtifact(toyArtifact())).value();
  EXPECT_TRUE(failed(bundle.kernel("shift"), ErrorKind::Argument,
                     "no kernel 'shift'; its kernels are scale, corner"));
  EXPECT_TRUE(failed(bundle.kernel(), ErrorKind::Argument, "name one of"));
  const Kernel scale = bundle.kernel("scale").value();
  const ScaleCall wide(2, 50, Tensor::host);
  const Status status =
      scale.call(wide.arguments, {.backend = Backend::Simulator, .target = "sm_90a"});
  EXPECT_TRUE(
      failed(status, ErrorKind::Unsupported, "no variant of 'scale' for sm_90a (width=wide)"));
  EXPECT_TRUE(failed(status, ErrorKind::Unsupported, "\n  sm_80 (width=narrow)"));
  EXPECT_TRUE(failed(scale.call(wide.arguments), ErrorKind::Unsupported, "no reference backend"));
  EXPECT_TRUE(failed(Bundle::load("no/such.bundle"), ErrorKind::File, "'no/such.bundle': No such"));
}

TEST(Bundles, KeepEveryField) {
  Artifact artifact = toyArtifact();
  artifact.kernels[0].interface.parameters[ScaleCall::Factor].fallback = -HUGE_VAL;
  Variant &variant = artifact.kernels[0].variants[1];
  variant.cubin = std::string("\177ELF\0\xff", 6);
  variant.plan.launches[1].startsEarly = true;
  const std::string bytes = encodeArtifact(artifact);
  const Artifact read = decodeArtifact(bytes, "test");
  EXPECT_EQ(encodeArtifact(read), bytes);
  EXPECT_EQ(read.kernels[0].variants[1].cubin, variant.cubin);
  EXPECT_TRUE(read.kernels[0].variants[1].plan.launches[1].startsEarly);
  EXPECT_EQ(std::get<double>(read.kernels[0].interface.parameters[ScaleCall::Factor].fallback),
            -HUGE_VAL);
}

TEST(Bundles, NoticeAnyChangedOrMissingByte) {
  const std::string whole = encodeArtifact(toyArtifact());
  for (size_t i = 0; i < whole.size(); i += i < 64 ? 1 : 37) {
    std::string altered = whole;
    altered[i] ^= 4;
    ASSERT_TRUE(failed(Bundle::fromBytes(altered), ErrorKind::File, "<bundle>")) << i;
    ASSERT_TRUE(failed(Bundle::fromBytes(whole.substr(0, i)), ErrorKind::File,
                       i < 8 ? "not a Treadle bundle" : "cut off"));
  }
  std::string newer = whole;
  newer[8] = 9;
  EXPECT_TRUE(failed(Bundle::fromBytes(newer), ErrorKind::File,
                     "has format version 9, but this Treadle reads version 1"));
}

TEST(Bundles, WithARightChecksumAreStillValidated) {
  std::string blobs;
  const std::string manifest = writeManifest(toyArtifact(), blobs);
  const std::pair<std::string, std::string> edits[] = {
      {R"("threads":32)", R"("threads":4294967328)"},
      {R"("box":[64,8])", R"("box":[64,8,1,1,1,1,1])"},
      {R"("dtypes":["f32"])", R"("dtypes":[])"},
      {R"("cubin_bytes":0)", R"("cubin_bytes":999999)"},
      {R"("blocks":"x.shape[0]")", R"("blocks":"x.shape[7]")"},
      {R"("tensor":"ids")", R"("tensor":"nothing")"},
      {R"("kernels":)", R"("kernels":)" + std::string(100'000, '[')}};
  for (const auto &[from, to] : edits) {
    const std::string edited = std::string(manifest).replace(manifest.find(from), from.size(), to);
    EXPECT_TRUE(failed(Bundle::fromBytes(wrapManifest(edited, blobs)), ErrorKind::File, "damaged"))
        << from;
  }
}

TEST(LaunchPlan, IsVersionedJsonWithoutTheCode) {
  const Toy toy = cornerToy();
  const std::string json = launchPlanJson(toy.interface, toy.variant("sm_90a", {}));
  for (const char *part : {R"("version": 1)", R"("type": "tensor_map")", R"("entry": "corner")"})
    EXPECT_NE(json.find(part), std::string::npos) << part;
  EXPECT_EQ(json.find("ptx"), std::string::npos);
}

TEST(CApi, LoadsAndLaunches) {
  FakeDriver &driver = resetFakeDriver();
  setenv("TREADLE_CUDA_DRIVER", TREADLE_FAKE_DRIVER, 1);
  treadle_bundle *bundle = nullptr;
  ASSERT_EQ(treadle_bundle_load(versionOne, &bundle), TREADLE_OK) << treadle_last_error();
  unsetenv("TREADLE_CUDA_DRIVER");
  const treadle_kernel *kernel = nullptr;
  ASSERT_EQ(treadle_bundle_kernel(bundle, "scale", &kernel), TREADLE_OK);
  EXPECT_EQ(treadle_kernel_parameter_count(kernel), 5U);
  EXPECT_STREQ(treadle_kernel_parameter_name(kernel, 4), "out");
  EXPECT_EQ(treadle_kernel_parameter_name(kernel, 5), nullptr);

  std::array<float, 4> values{1, 2, 3, 4};
  treadle_tensor x{values.data(), TREADLE_F32, 2, {2, 2}, {2, 1}, TREADLE_HOST};
  const treadle_argument arguments[] = {{TREADLE_ARGUMENT_TENSOR, &x},
                                        {.kind = TREADLE_ARGUMENT_FLOAT, .real = 10},
                                        {.kind = TREADLE_ARGUMENT_INTEGER, .integer = 5},
                                        {TREADLE_ARGUMENT_TENSOR, nullptr},
                                        {TREADLE_ARGUMENT_TENSOR, &x}};
  const treadle_call_options options{.backend = TREADLE_BACKEND_SIMULATOR};
  ASSERT_EQ(treadle_kernel_call(kernel, arguments, 5, &options), TREADLE_OK);
  EXPECT_EQ(values, (std::array<float, 4>{15, 25, 35, 45}));

  x.device = 0;
  size_t workspace = 0;
  EXPECT_EQ(treadle_kernel_prepare(kernel, arguments, 1, nullptr, &workspace), TREADLE_OK);
  EXPECT_EQ(workspace, 16U);
  EXPECT_EQ(treadle_kernel_call(kernel, arguments, 5, nullptr), TREADLE_OK);
  EXPECT_EQ(driver.launches, 2);

  x.dtype = 256 + TREADLE_F32;
  EXPECT_EQ(treadle_kernel_call(kernel, arguments, 5, nullptr), TREADLE_ERROR_ARGUMENT);
  EXPECT_TRUE(std::string_view(treadle_last_error()).starts_with("argument 'x' is not a valid"));
  EXPECT_EQ(treadle_kernel_call(nullptr, arguments, 5, nullptr), TREADLE_ERROR_ARGUMENT);
  EXPECT_EQ(treadle_kernel_call(kernel, nullptr, 5, nullptr), TREADLE_ERROR_ARGUMENT);
  treadle_bundle_free(bundle);
  EXPECT_EQ(treadle_bundle_from_bytes("junk", 4, &bundle), TREADLE_ERROR_FILE);
  EXPECT_EQ(bundle, nullptr);
}

} // namespace
} // namespace treadle::test
