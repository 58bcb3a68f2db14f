// Spec text for tests, from its parts.
#pragma once

#include "compiler/Spec.h"

#include <fmt/format.h>

namespace treadle::test {

struct AttentionText {
  /// Further parameters, and the clauses.
  std::string parameters;
  std::string body;
  std::string qStorage = "dense";
  std::string kvStorage = "dense";
  std::string qType = "bf16";
  /// Those left empty, or 0, follow the one before; the output is `qType`.
  std::string kType;
  std::string vType;
  std::string outType;
  int qHeads = 2;
  int kvHeads = 1;
  int dim = 64;
  int vDim = 0;
  bool valuesInKeys = false;

  std::string str() const {
    const std::string &k = kType.empty() ? qType : kType;
    int dv = vDim > 0 ? vDim : dim;
    std::string v = valuesInKeys
                        ? fmt::format("k[:{}]", dv)
                        : fmt::format("{} {}[HK, {}]", kvStorage, vType.empty() ? k : vType, dv);
    return fmt::format("attention test<D = {}, HQ = {}, HK = {}>(\n"
                       "    q: {} {}[HQ, D], k: {} {}[HK, D], v: {},\n    {}) -> {} {{\n  {}\n}}\n",
                       dim, qHeads, kvHeads, qStorage, qType, kvStorage, k, v, parameters,
                       outType.empty() ? qType : outType, body);
  }

  std::shared_ptr<const Spec> parse() const { return Spec::parse({.text = str()}); }
};

} // namespace treadle::test
