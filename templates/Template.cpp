#include "templates/Template.h"

#include "templates/attention/decode/Decode.h"
#include "templates/attention/hopper/HopperPrefill.h"
#include "templates/attention/hopper_backward/HopperBackward.h"
#include "templates/attention/hopper_wide/HopperWide.h"
#include "templates/attention/portable/PortablePrefill.h"
#include "templates/attention/portable_backward/PortableBackward.h"
#include "templates/transform/RowTransform.h"

#include <fmt/format.h>

namespace treadle::templates {
namespace {

template <typename T>
const TemplateOf<T> instanceOf{};

} // namespace

llvm::ArrayRef<const Template *> allTemplates() {
  static const Template *const all[] = {
      &instanceOf<HopperPrefill>, &instanceOf<HopperWide>,     &instanceOf<PortablePrefill>,
      &instanceOf<Decode>,        &instanceOf<HopperBackward>, &instanceOf<PortableBackward>,
      &instanceOf<RowTransform>,
  };
  return all;
}

bool Rules::require(bool holds, const std::string &rule) {
  if (!holds && broken_.empty())
    broken_ = rule;
  return broken_.empty();
}

bool Rules::requireSharedBytes(int bytes, const Target &target) {
  return require(bytes <= target.sharedBytesPerBlock,
                 fmt::format("it needs {} bytes of shared memory, and {} has {}", bytes,
                             target.name, target.sharedBytesPerBlock));
}

} // namespace treadle::templates
