// Each instruction is applied to edge values and random ones, a thread for each.
#include "tests/unit/simulator/RecordedCases.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

namespace treadle::test {
namespace {

constexpr int threads = 64;

/// `kinds` has a letter for the result and for each source; see `sample`. Each of the
/// space-separated `variants` is put in place of the `*` in `text`, whose operands are d, a, b, c,
/// e in that order if it ends without any.
struct Form {
  std::string_view text;
  std::string_view kinds;
  std::string_view variants = "";
};

constexpr Form integerForms[] = {
    {"*.s32", "iii", "add.sat sub.sat mul.lo mul.hi div rem min max min.relu"},
    {"*.u32", "iii", "sub mul.hi div rem min"},
    {"*.s64", "lll", "add mul.hi div rem max"},
    {"*.u64", "lll", "mul.hi div"},
    {"*.s16", "sss", "add mul.hi min"},
    {"mul.wide.*", "lii", "s32 u32"},
    {"mul.wide.*", "iss", "s16 u16"},
    {"*", "iiii", "mad.lo.s32 mad.hi.u32 sad.s32 prmt.b32"},
    {"mad.wide.s32", "liil"},
    {"*", "ii",
     "abs.s32 neg.s32 not.b32 cnot.b32 popc.b32 clz.b32 brev.b32 bfind.u32 bfind.s32 "
     "bfind.shiftamt.u32"},
    {"*", "il", "popc.b64 clz.b64 bfind.s64"},
    {"*", "iin", "shl.b32 shr.u32 shr.s32 szext.wrap.s32 szext.clamp.u32"},
    {"*", "lln", "shl.b64 shr.s64"},
    {"*", "ssn", "shr.s16 shr.u16"},
    {"shf.*.b32", "iiin", "l.wrap l.clamp r.wrap r.clamp"},
    {"bfe.*", "iinn", "u32 s32"},
    {"bfe.s64", "llnn"},
    {"bfi.b32", "iiinn"},
    {"bmsk.*.b32", "inn", "wrap clamp"},
    {"lop3.b32 d, a, b, c, *", "iiii", "0xea 0x1b"},
    {"selp.b64", "lllp"},
    {"*.pred", "ppp", "and xor"},
    {"setp.*", "pii", "lt.s32 ge.u32 ne.b32 ls.u32"},
    {"setp.*", "pll", "gt.s64 lt.u64"},
    {"setp.le.*.s32 d, a, b, !c", "piip", "and or xor"},
    {"set.lt.u32.s32", "iii"},
    {"mov.b32 d, {a, b}", "iss"},
    {"mov.b64 {_, d}, a", "il"},
};

constexpr Form floatForms[] = {
    {"*.f32", "fff",
     "add.rn add.rm add.ftz.sat sub.rz mul.rn mul.rp mul.ftz div.rn min max max.NaN max.ftz"},
    {"fma.*.f32", "ffff", "rn rm rn.ftz"},
    {"*.f32", "ff", "sqrt.rn rcp.rn abs neg"},
    {"copysign.f32", "fff"},
    {"*.f64", "ddd", "add.rn mul.rz div.rn min"},
    {"fma.rn.f64", "dddd"},
    {"*.f16x2", "HHH", "add.rn sub mul.rn mul.ftz max"},
    {"*.bf16x2", "BBB", "add.rn mul.rn min.NaN"},
    {"fma.*.f16x2", "HHHH", "rn rn.relu"},
    {"fma.rn.bf16x2", "BBBB"},
    {"add.rn.f16", "hhh"},
    {"setp.*.f32", "pff", "eq ne lt ge neu ltu num nan eq.ftz"},
    {"set.gt.f32.f32", "fff"},
    {"testp.*.f32", "pf", "finite infinite number notanumber normal subnormal"},
};

constexpr Form conversionForms[] = {
    {"cvt.*.f16.f32", "hf", "rn rz rm rp rn.sat"},
    {"cvt.*.bf16.f32", "bf", "rn rz"},
    {"cvt.*.f16x2.f32", "Hff", "rn rn.relu"},
    {"cvt.rn.bf16x2.f32", "Bff"},
    {"cvt.rn.satfinite.*.f32", "sff", "e4m3x2 e5m2x2"},
    {"cvt.rn.satfinite.*.f16x2", "sH", "e4m3x2 e5m2x2"},
    {"cvt.rn.f16x2.*", "Hs", "e4m3x2 e5m2x2"},
    {"cvt.f32.f16", "fh"},
    {"cvt.f32.bf16", "fb"},
    {"cvt.f64.f32", "df"},
    {"cvt.*.f32.f64", "fd", "rn rz"},
    {"cvt.*.f32.f32", "ff", "rni rzi rmi rpi sat ftz"},
    {"cvt.*.f32", "if", "rni.s32 rzi.s32 rmi.s32 rpi.u32 rni.sat.s8 rzi.sat.u8"},
    {"cvt.*.f32", "lf", "rzi.s64 rni.u64"},
    {"cvt.rni.s32.f64", "id"},
    {"cvt.rni.s64.f64", "ld"},
    {"cvt.*", "fi", "rn.f32.s32 rz.f32.u32 rn.f32.s16 rn.f32.s8"},
    {"cvt.*", "fl", "rn.f32.s64 rp.f32.u64"},
    {"cvt.rn.f64.u64", "dl"},
    {"cvt.rn.f16.s32", "hi"},
    {"cvt.*", "ii", "s32.s8 u32.u16 sat.s8.s32 sat.u8.s32 sat.s32.u32 s16.u32"},
    {"cvt.*", "li", "s64.s32 u64.u32 u64.s32"},
    {"cvt.*", "il", "u32.u64 sat.s32.s64"},
    {"cvt.pack.sat.*.s32.b32", "iiii", "s8 u8"},
    {"cvt.pack.sat.s16.s32", "iii"},
};

constexpr Form collectiveForms[] = {
    {"shfl.sync.*.b32 d, a, b, 31, -1", "iin", "idx bfly down"},
    {"shfl.sync.up.b32 d, a, b, 0, -1", "iin"},
    {"shfl.sync.*.b32 d, a, b, 0x181f, -1", "iin", "idx bfly down"},
    {"shfl.sync.up.b32 %r0|d, a, 3, 0x1800, -1", "pi"},
    {"vote.sync.ballot.b32 d, !a, -1", "ip"},
    {"vote.sync.*.pred d, a, -1", "pp", "all any uni"},
    {"redux.sync.* d, a, -1", "ii", "add.s32 min.s32 max.u32 xor.b32"},
    {"elect.sync _|d, -1", "p"},
    {"bar.red.popc.u32 d, 1, a", "ip"},
};

int bitsOf(char kind) {
  if (kind == 'l' || kind == 'd')
    return 64;
  return kind == 's' || kind == 'h' || kind == 'b' ? 16 : 32;
}

double sampleFloat(size_t edge, uint64_t random) {
  constexpr double edges[] = {0.0,    -0.0,      INFINITY, -INFINITY, NAN,     1.0,     -1.0,
                              0.5,    2.5,       -3.5,     127.5,     -128.5,  448,     464,
                              57344,  61440,     65519.9,  65520,     3e9,     -1e19,   3.4e38,
                              1e-40,  -1e-40,    0x1p-25,  0x3p-25,   0x1p-10, 0x3p-10, 0x1p-17,
                              1.0625, 0x1.002p0, 0x1.01p0, 0x1.03p0};
  if (edge < std::size(edges))
    return edges[edge];
  return std::ldexp(static_cast<double>(static_cast<int64_t>(random)),
                    static_cast<int>(random % 16) - 70);
}

/// i, l, s: integers of 32, 64 and 16 bits. n: a bit count. p: a predicate. f, d: f32 and f64.
/// h, b: f16 and bf16. H, B: pairs of those.
uint64_t sample(char kind, size_t edge, Noise &noise) {
  const uint64_t random = noise.next();
  switch (kind) {
  case 'f':
    return std::bit_cast<uint32_t>(static_cast<float>(sampleFloat(edge, random)));
  case 'd':
    return std::bit_cast<uint64_t>(sampleFloat(edge, random));
  case 'n':
    return random % 70;
  case 'p':
    return random % 2;
  case 'H':
  case 'B':
    return (sample('h', edge, noise) & 0xffff) | sample('b', edge / 2, noise) << 16;
  case 'h':
  case 'b': {
    constexpr uint64_t edges[] = {0, 0x8000, 1, 0x7c00, 0xfc00, 0x7e00, 0x7f80, 0x7fc0, 0x7bff};
    return edge < std::size(edges) ? edges[edge] : (random & 0x8fff) + 0x3800;
  }
  default:
    const uint64_t least = uint64_t{1} << (bitsOf(kind) - 1);
    const uint64_t edges[] = {0, 1, ~uint64_t{0}, least, least - 1, 0x7f80, 0x7e7d};
    return edge < std::size(edges) ? edges[edge]
                                   : static_cast<int64_t>(random) >> (edge % 2 * (random % 64));
  }
}

class CaseBuilder {
public:
  explicit CaseBuilder(std::string name) : result_{std::move(name), {"", threads, 0, {}}} {
    result_.snippet.body = "mad.wide.u32 %d0, %t, 8, %in; mad.wide.u32 %d1, %t, 8, %out;\n";
  }

  RecordedCase build(std::span<const Form> forms) && {
    for (const Form &form : forms) {
      std::string_view rest = form.variants;
      do {
        const std::string_view variant = rest.substr(0, rest.find(' '));
        rest.remove_prefix(std::min(variant.size() + 1, rest.size()));
        std::string text(form.text);
        if (!variant.empty())
          text.replace(text.find('*'), 1, variant);
        add(text, form.kinds);
      } while (!rest.empty());
    }
    return std::move(result_);
  }

private:
  void add(const std::string &text, std::string_view kinds) {
    constexpr std::string_view names = "dabce";
    Snippet &snippet = result_.snippet;
    Noise noise;
    std::string operands = " d";
    snippet.body += "{";
    for (size_t i = 0; i < kinds.size(); ++i) {
      snippet.body += kinds[i] == 'p' ? fmt::format(" .reg .pred {};", names[i])
                                      : fmt::format(" .reg .b{} {};", bitsOf(kinds[i]), names[i]);
      if (i > 0) {
        addSource(names[i], kinds[i], i, noise);
        operands += fmt::format(", {}", names[i]);
      }
    }
    snippet.body +=
        fmt::format(" {}{};", text, text.find(' ') == std::string::npos ? operands : "");
    addResult(text, kinds[0]);
    snippet.body += " }\n";
  }

  void addSource(char name, char kind, size_t position, Noise &noise) {
    Snippet &snippet = result_.snippet;
    snippet.body += fmt::format(
        fmt::runtime(kind == 'p' ? " ld.global.b32 %r0, [%d0+{2}]; setp.ne.b32 {1}, %r0, 0;"
                                 : " ld.global.b{} {}, [%d0+{}];"),
        bitsOf(kind), name, 4 * snippet.input.size());
    for (size_t thread = 0; thread < threads; ++thread) {
      // The first few edge values meet each other; the rest meet random ones.
      const size_t edge = position == 1 ? thread
                          : thread < 8  ? (thread ^ position / 2)
                                        : 71 - thread;
      const uint64_t bits = sample(kind, edge, noise);
      snippet.input.insert(snippet.input.end(),
                           {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)});
    }
  }

  /// A double's NaN keeps a payload on the GPU, which the simulator makes no attempt to follow.
  void addResult(const std::string &name, char kind) {
    Snippet &snippet = result_.snippet;
    const bool wide = bitsOf(kind) == 64;
    if (kind == 'p')
      snippet.body += " selp.b32 %r0, 1, 0, d;";
    if (kind == 'd')
      snippet.body += " setp.nan.f64 %p0, d, d; @%p0 mov.b64 d, -1;";
    snippet.body += fmt::format(" st.global.b{} [{}+{}], {};", bitsOf(kind), wide ? "%d1" : "%mine",
                                4 * snippet.outputWords, kind == 'p' ? "%r0" : "d");
    result_.sections.push_back({name, size_t{threads} * (wide ? 2 : 1)});
    snippet.outputWords += result_.sections.back().words;
  }

  RecordedCase result_;
};

} // namespace

std::vector<RecordedCase> scalarCases() {
  return {CaseBuilder("integer").build(integerForms), CaseBuilder("float").build(floatForms),
          CaseBuilder("conversion").build(conversionForms),
          CaseBuilder("collective").build(collectiveForms)};
}

} // namespace treadle::test
