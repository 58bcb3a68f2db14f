#include "tests/unit/kernels/Counting.h"

#include "compiler/Compile.h"
#include "runtime/KernelSource.h"
#include "runtime/Runtime.h"

#include <sstream>

namespace treadle::test {
namespace {

/// Makes each thread count, at `counter`, the lines of the launches from `entry` on that have one
/// of `words`.
class CountingSource : public KernelSource {
public:
  CountingSource(const Trial &trial, std::string entry, std::vector<std::string> words,
                 const void *counter)
      : trial_(trial), entry_(std::move(entry)), words_(std::move(words)), counter_(counter) {}

  const Interface &interface() const override { return trial_.spec->interface(); }
  void runReference(std::span<const Argument> /*arguments*/) override {}

  std::shared_ptr<const Variant> variant(const VariantRequest &request) override {
    auto variant = std::make_shared<Variant>(
        compile(*trial_.spec, {request.target, request.traits, trial_.source.schedule}));
    std::istringstream lines(std::exchange(variant->ptx, {}));
    bool isCounted = false;
    for (std::string line; std::getline(lines, line);) {
      const auto has = [&](const std::string &word) { return line.find(word) != line.npos; };
      isCounted = isCounted || has(".entry " + entry_);
      if (isCounted && std::ranges::any_of(words_, has))
        variant->ptx += fmt::format(
            "{{ .reg .b64 at; mov.b64 at, {}; red.global.add.u32 [at], 1; }}\n", counter_);
      variant->ptx += line + "\n";
    }
    return variant;
  }

private:
  const Trial &trial_;
  std::string entry_;
  std::vector<std::string> words_;
  const void *counter_;
};

} // namespace

double countLines(const Trial &trial, const std::string &target, const std::string &entry,
                  const std::vector<std::string> &words) {
  const Inputs inputs = trial.inputs;
  const Tensor &out = inputs.tensor(trial.source.gradients.empty() ? "out" : "d_q");
  std::byte *counter = addressOf(out, {0, 0, 0, out.shape[3]});
  storeElement(DType::I32, counter, 0);
  makeKernel(std::make_shared<Runtime>(Settings{}),
             std::make_shared<CountingSource>(trial, entry, words, counter))
      .call(inputs.arguments(), {.backend = Backend::Simulator, .target = target})
      .value();
  return loadElement(DType::I32, counter);
}

} // namespace treadle::test
