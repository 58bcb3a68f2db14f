#include "runtime/cuda/Assembler.h"
#include "runtime/cuda/CudaGpu.h"
#include "tests/unit/simulator/RecordedCases.h"

#include <fstream>
#include <map>
#include <sstream>

namespace treadle::test {
namespace {

/// Each line is "case, section = words in hexadecimal".
constexpr const char *recordingPath = "tests/unit/simulator/h100.txt";
constexpr std::string_view separator = " =";

std::vector<RecordedCase> allCases() {
  std::vector<RecordedCase> cases = scalarCases();
  for (RecordedCase &tileCase : tileCases())
    cases.push_back(std::move(tileCase));
  return cases;
}

template <typename Body>
void forEachSection(const RecordedCase &recorded, std::span<const uint32_t> output, Body &&body) {
  for (const Section &section : recorded.sections) {
    body(recorded.name + ", " + section.name, output.first(section.words));
    output = output.subspan(section.words);
  }
}

std::map<std::string, Words> readRecording() {
  std::map<std::string, Words> recording;
  std::ifstream file(recordingPath);
  for (std::string line; std::getline(file, line);) {
    const size_t end = line.find(separator);
    if (end == std::string::npos)
      continue;
    std::istringstream words(line.substr(end + separator.size()));
    for (uint32_t word = 0; words >> std::hex >> word;)
      recording[line.substr(0, end)].push_back(word);
  }
  return recording;
}

TEST(Recorded, TheSimulatorGivesTheBitsThatTheH100Gave) {
  std::map<std::string, Words> recording = readRecording();
  for (const RecordedCase &recorded : allCases()) {
    forEachSection(recorded, simulate(recorded.snippet), [&](const std::string &name, auto words) {
      const Words expected = std::move(recording[name]);
      recording.erase(name);
      ASSERT_EQ(expected.size(), words.size()) << name << " has not been recorded";
      std::ostringstream differences;
      for (size_t i = 0, shown = 0; i < words.size() && shown < 8; ++i)
        if (words[i] != expected[i]) {
          differences << "\n  word " << std::dec << i << std::hex << " is " << words[i] << ", not "
                      << expected[i];
          ++shown;
        }
      EXPECT_TRUE(differences.view().empty()) << name << differences.view();
    });
  }
  EXPECT_TRUE(recording.empty()) << recording.begin()->first << " is no longer a case";
}

TEST(Recorded, TheCasesAreValidPtx) {
  const Settings settings;
  const std::unique_ptr<Assembler> assembler = findAssembler(settings, "sm_90a");
  if (!assembler)
    GTEST_SKIP() << "neither ptxas nor nvJitLink is installed";
  for (const RecordedCase &recorded : allCases()) {
    Variant variant = variantOf(recorded.snippet);
    EXPECT_NO_THROW(assembler->assemble(variant)) << recorded.name;
  }
}

TEST(Recorded, DISABLED_RecordOnThisGpu) {
  const Settings settings;
  Gpus gpus(settings);
  const CurrentGpu current(gpus, 0);
  std::ostringstream text;
  text << "# Recorded on " << current.gpu().info().name << "; see docs/simulator.md.\n" << std::hex;
  for (const RecordedCase &recorded : allCases())
    forEachSection(recorded, run(current.gpu(), variantOf(recorded.snippet), recorded.snippet),
                   [&](const std::string &name, auto words) {
                     text << name << separator;
                     for (const uint32_t word : words)
                       text << ' ' << word;
                     text << '\n';
                   });
  std::ofstream file(recordingPath);
  EXPECT_TRUE(file << text.view() << std::flush) << "cannot write " << recordingPath;
}

} // namespace
} // namespace treadle::test
