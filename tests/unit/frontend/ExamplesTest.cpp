#include "compiler/Spec.h"
#include "dialect/attn/Attn.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Parser/Parser.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

namespace treadle {
namespace {

std::string contentsOf(const std::filesystem::path &path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// Compiling starts from the text, so it must parse back to the same IR.
void expectRoundTrip(const SpecSource &source) {
  const std::string text = Spec::parse(source)->text();
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.loadDialect<attn::AttnDialect>();
  auto module = mlir::parseSourceString<mlir::ModuleOp>(text, &context);
  ASSERT_TRUE(module) << text;
  std::string again;
  llvm::raw_string_ostream stream(again);
  module->print(stream);
  EXPECT_EQ(again, text);
}

TEST(Examples, EachParsesAndRoundTrips) {
  int count = 0;
  for (const auto &entry : std::filesystem::directory_iterator("examples"))
    if (entry.path().extension() == ".attn") {
      expectRoundTrip({contentsOf(entry.path()), entry.path().string()});
      ++count;
    }
  EXPECT_GE(count, 30);
}

TEST(Examples, ThoseInTheLanguageReferenceParse) {
  const std::string page = contentsOf("docs/language.md");
  const std::string fence = "```attn\n";
  SpecSource source;
  for (size_t at = page.find(fence); at != std::string::npos; at = page.find(fence, at)) {
    at += fence.size();
    source.text += page.substr(at, page.find("```", at) - at);
  }
  const std::vector<std::string> kernels = Spec::kernelNames(source);
  EXPECT_GE(kernels.size(), 4U);
  for (const std::string &kernel : kernels) {
    source.kernel = kernel;
    expectRoundTrip(source);
  }
}

} // namespace
} // namespace treadle
