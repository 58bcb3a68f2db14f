#include "tests/unit/faults/Subject.h"

#include "compiler/Compile.h"
#include "runtime/KernelSource.h"
#include "runtime/Runtime.h"

namespace treadle::test {

/// Compiles once, and hands out edited copies.
class Subject::Source : public KernelSource {
public:
  Source(const SpecSource &source, std::string schedule)
      : spec(Spec::parse(source)), schedule_(std::move(schedule)) {}

  const Interface &interface() const override { return spec->interface(); }
  void runReference(std::span<const Argument>) override {}

  std::shared_ptr<const Variant> variant(const VariantRequest &request) override {
    if (!original_)
      original_ = compile(
          *spec, {.target = request.target, .traits = request.traits, .schedule = schedule_});
    auto copy = std::make_shared<Variant>(*original_);
    if (edit)
      edit(*copy);
    return copy;
  }

  const std::shared_ptr<const Spec> spec;
  Edit edit;

private:
  std::string schedule_;
  std::optional<Variant> original_;
};

Subject::Subject(const SpecSource &source, const Problem &problem, std::string target,
                 std::string schedule)
    : source_(std::make_shared<Source>(source, std::move(schedule))),
      inputs_(*source_->spec, problem), target_(std::move(target)) {}

Inputs Subject::run(const Edit &edit, uint64_t seed) const {
  source_->edit = edit;
  Inputs after = inputs_;
  const Kernel kernel = makeKernel(std::make_shared<Runtime>(Settings{}), source_);
  const CallOptions options{
      .backend = Backend::Simulator, .target = target_, .simulatorSms = 1, .simulatorSeed = seed};
  kernel.call(after.arguments(), options).value();
  return after;
}

VerifyReport Subject::judge(const Inputs &after) const {
  return compareWithReference(*source_->spec, inputs_, after);
}

} // namespace treadle::test
