#include "tests/unit/simulator/ByteOperands.h"

namespace treadle::test {
namespace {

uint32_t drawOne(const Draw &draw, int bits, Noise &noise) {
  const uint64_t magnitude = noise.next() % 256 < draw.otherShare
                                 ? draw.others[noise.next() % draw.others.size()]
                                 : draw.least + noise.next() % (draw.most - draw.least + 1);
  const bool negative =
      draw.signs == Signs::Mixed ? noise.next() % 2 != 0 : draw.signs == Signs::Negative;
  return magnitude | uint32_t{negative} << (bits - 1);
}

/// With a `twist`, each odd byte is the one before it with those bits flipped.
void appendBytes(Words &words, const Draw &draw, size_t count, uint32_t (*twist)(Noise &),
                 Noise &noise) {
  for (size_t i = 0; i < count / 4; ++i) {
    uint32_t word = 0;
    for (const int shift : {0, 16}) {
      const uint32_t even = drawOne(draw, 8, noise);
      const uint32_t odd = twist ? even ^ twist(noise) : drawOne(draw, 8, noise);
      word |= (even | odd << 8) << shift;
    }
    words.push_back(word);
  }
}

uint32_t flipSign(Noise &) { return 0x80; }
uint32_t seldomFlipLastBit(Noise &noise) { return noise.next() % 16 == 0 ? 1 : 0; }

} // namespace

Draw floatsBetween(int least, int most) {
  return {static_cast<uint32_t>(least + 127) << 23, (static_cast<uint32_t>(most + 128) << 23) - 1};
}

Words drawOperands(const ByteOperands &operands, size_t aBytes, size_t bBytes, size_t addends,
                   Noise &noise) {
  Words words;
  appendBytes(words, operands.a, aBytes, operands.cancels ? flipSign : nullptr, noise);
  appendBytes(words, operands.b, bBytes, operands.cancels ? seldomFlipLastBit : nullptr, noise);
  for (size_t i = 0; i < addends; ++i)
    words.push_back(drawOne(operands.addends, 32, noise));
  return words;
}

} // namespace treadle::test
