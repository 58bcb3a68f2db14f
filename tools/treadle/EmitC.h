// A bundle as C source, with a typed launch function for each kernel.
#pragma once

#include "runtime/artifact/Artifact.h"

namespace treadle::cli {

struct CFiles {
  std::string header;
  std::string source;
};

/// Function names start with `stem`, the files' name less its suffix. Throws an Error unless that
/// can be part of a C name and of an #include.
CFiles generateC(const Artifact &artifact, const std::string &stem);

} // namespace treadle::cli
