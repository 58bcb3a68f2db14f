#include "runtime/Fail.h"
#include "runtime/support/Files.h"
#include "tests/unit/runtime/Toys.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <latch>
#include <thread>

namespace treadle::test {
namespace {

namespace fs = std::filesystem;

class Caches : public testing::Test {
protected:
  Caches() { settings.cacheDirectory = folder.path() + "/cache"; }

  /// Whether the cache gives the variant that belongs to `content`.
  bool get(Cache &cache, const std::string &content, const std::function<void()> &meanwhile = {}) {
    const auto variant = cache.get(toy.interface, {content}, request, [&] {
      if (meanwhile)
        meanwhile();
      Variant made = toy.variant(request.target, request.traits);
      made.schedule = content;
      return made;
    });
    return variant->schedule == content && variant->ptx.ends_with(toy.entries);
  }

  /// As a new process would.
  bool isOnDisk(const std::string &content) {
    Cache cache(settings);
    EXPECT_TRUE(get(cache, content));
    return cache.stats().diskHits == 1;
  }

  std::string newestEntry() const {
    return settings.cacheDirectory + "/" + listCache(settings.cacheDirectory).at(0).key +
           ".treadle";
  }

  bool worksInMemoryWithOneWarning(const std::function<void()> &breakFolder) {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe(ends.data()), 0);
    const bool worked = childSucceeded(forkChild([&] {
      dup2(ends[1], STDERR_FILENO);
      breakFolder();
      Cache cache(settings);
      return get(cache, "a") && get(cache, "b") && get(cache, "a") && cache.stats().compiles == 2;
    }));
    close(ends[1]);
    const std::string printed = readFile(fmt::format("/dev/fd/{}", ends[0]), 4096);
    close(ends[0]);
    EXPECT_TRUE(printed.starts_with("treadle: warning: cannot ")) << printed;
    return worked && std::ranges::count(printed, '\n') == 1;
  }

  TemporaryFolder folder;
  Settings settings = plainSettings();
  Toy toy = scaleToy();
  VariantRequest request{"sm_80", {{"width", 1}}};
};

TEST_F(Caches, CountCompilesAndHits) {
  Cache cache(settings);
  EXPECT_FALSE(fs::exists(settings.cacheDirectory));
  EXPECT_TRUE(listCache(settings.cacheDirectory).empty());
  EXPECT_TRUE(get(cache, "a") && get(cache, "a") && get(cache, "a"));
  EXPECT_EQ(cache.stats().compiles, 1U);
  EXPECT_EQ(cache.stats().memoryHits, 2U);
  EXPECT_TRUE(isOnDisk("a"));
  const CacheEntryInfo entry = listCache(settings.cacheDirectory).at(0);
  EXPECT_EQ(entry.kernel + " " + entry.target + " " + entry.traits, "scale sm_80 width=wide");
}

TEST_F(Caches, KeyOnAllThatChangesTheCode) {
  Cache cache(settings);
  const auto compile = [&] { return toy.variant("sm_80", {}); };
  cache.get(toy.interface, {"0x3F800000", "build 1"}, request, compile);
  cache.get(toy.interface, {"0x3F800001", "build 1"}, request, compile);
  cache.get(toy.interface, {"0x3F800000", "build 2"}, request, compile);
  cache.get(toy.interface, {"0x3F800000b", "uild 1"}, request, compile);
  cache.get(toy.interface, {"0x3F800000", "build 1"}, {"sm_86", request.traits}, compile);
  cache.get(toy.interface, {"0x3F800000", "build 1"}, {"sm_80", {{"width", 0}}}, compile);
  EXPECT_EQ(cache.stats().compiles, 6U);
}

TEST_F(Caches, ReplaceCutOffAlteredAndForeignEntries) {
  isOnDisk("other");
  const std::string foreign = readFile(newestEntry(), 1 << 20);
  clearCache(settings.cacheDirectory);
  isOnDisk("a");
  const std::string path = newestEntry();
  const std::string whole = readFile(path, 1 << 20);
  std::string altered = whole;
  altered[altered.size() - 9] ^= 1;
  for (const std::string &bytes :
       {std::string(), whole.substr(0, whole.size() / 2), altered, foreign, std::string("hello")}) {
    replaceFile(path, bytes);
    EXPECT_TRUE(listCache(settings.cacheDirectory).at(0).damaged);
    EXPECT_FALSE(isOnDisk("a"));
    EXPECT_EQ(readFile(path, 1 << 20), whole);
  }
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), S_IRWXU), 0);
  EXPECT_FALSE(isOnDisk("a"));
  EXPECT_TRUE(isOnDisk("a"));
}

TEST_F(Caches, AreNotHeldUpByKilledProcesses) {
  EXPECT_FALSE(childSucceeded(forkChild([&] {
    Cache cache(settings);
    return get(cache, "a", [] { raise(SIGKILL); });
  })));
  // Writing past the limit on file size kills the process, with the entry half written.
  EXPECT_FALSE(childSucceeded(forkChild([&] {
    const rlimit none{0, 0};
    const rlimit small{1000, 1000};
    setrlimit(RLIMIT_CORE, &none);
    setrlimit(RLIMIT_FSIZE, &small);
    return !isOnDisk("a");
  })));
  EXPECT_FALSE(fs::is_empty(settings.cacheDirectory));
  EXPECT_TRUE(listCache(settings.cacheDirectory).empty());
  EXPECT_FALSE(isOnDisk("a"));
  EXPECT_EQ(clearCache(settings.cacheDirectory), 1U);
  EXPECT_TRUE(fs::is_empty(settings.cacheDirectory));
}

TEST_F(Caches, ServeEightProcessesWhileANinthClears) {
  const std::string stop = folder.path() + "/stop";
  const pid_t clearer = forkChild([&] {
    for (; !fs::exists(stop); usleep(500))
      clearCache(settings.cacheDirectory);
    return true;
  });
  std::array<pid_t, 8> workers{};
  for (pid_t &worker : workers)
    worker = forkChild([&] {
      for (int i = 0; i < 60; ++i)
        if (Cache cache(settings); !get(cache, std::to_string(i % 5)))
          return false;
      return true;
    });
  for (const pid_t worker : workers)
    EXPECT_TRUE(childSucceeded(worker));
  replaceFile(stop, "");
  EXPECT_TRUE(childSucceeded(clearer));
}

TEST_F(Caches, FallBackToMemoryIfTheFolderIsReadOnly) {
  fs::create_directory(settings.cacheDirectory);
  chmod(settings.cacheDirectory.c_str(), 0555);
  // Root may write anywhere.
  EXPECT_TRUE(worksInMemoryWithOneWarning([] { std::ignore = setuid(65534); }));
}

TEST_F(Caches, FallBackToMemoryIfTheDiskIsFull) {
  EXPECT_TRUE(worksInMemoryWithOneWarning([] {
    const rlimit small{1000, 1000};
    setrlimit(RLIMIT_FSIZE, &small);
    signal(SIGXFSZ, SIG_IGN);
  }));
  EXPECT_TRUE(fs::is_empty(settings.cacheDirectory));
}

TEST_F(Caches, FallBackToMemoryIfTheFolderCannotExist) {
  EXPECT_TRUE(worksInMemoryWithOneWarning([&] { replaceFile(settings.cacheDirectory, "a file"); }));
  EXPECT_EQ(readFile(settings.cacheDirectory, 100), "a file");
}

TEST_F(Caches, EvictWhatWasUsedLongestAgoAndOnlyTheirOwnFiles) {
  isOnDisk("a");
  settings.cacheBytes = 2 * fs::file_size(newestEntry());
  const fs::path directory = settings.cacheDirectory;
  const std::string lookalike = std::string(32, 'a') + ".treadle";
  fs::create_directory(directory / "tuning");
  const std::array others{directory / "notes.txt", directory / "model.treadle",
                          directory / "tuning" / lookalike, directory / (lookalike + ".tmp")};
  for (const fs::path &other : others)
    replaceFile(other, std::string(100'000, 'x'));
  fs::create_symlink(others[0], directory / lookalike);

  for (const char *content : {"b", "a", "c"}) {
    usleep(20'000); // File times are coarse.
    isOnDisk(content);
  }
  EXPECT_EQ(listCache(directory).size(), 2U);
  EXPECT_TRUE(isOnDisk("a"));
  EXPECT_TRUE(isOnDisk("c"));
  EXPECT_EQ(clearCache(directory), 2U);
  for (const fs::path &other : others)
    EXPECT_TRUE(fs::exists(other)) << other;
  EXPECT_TRUE(fs::is_symlink(directory / lookalike));
}

TEST_F(Caches, CanForbidCompiling) {
  isOnDisk("a");
  Cache cache(settings);
  cache.forbidCompiling(true);
  EXPECT_TRUE(get(cache, "a"));
  EXPECT_TRUE(failed(guarded([&] { return get(cache, "b"); }), ErrorKind::Unsupported,
                     "compiling is forbidden, and 'scale' for sm_80 (width=wide) is not in"));
  cache.forbidCompiling(false);
  EXPECT_TRUE(get(cache, "b"));
}

TEST_F(Caches, ThreadsShareOneCompileAndItsError) {
  Cache cache(settings);
  for (const bool works : {false, true}) {
    std::latch start(8);
    std::vector<std::jthread> threads;
    for (int i = 0; i < 8; ++i)
      threads.emplace_back([&] {
        start.arrive_and_wait();
        const auto compileSlowly = [&] {
          usleep(50'000);
          if (!works)
            fail(ErrorKind::Spec, "no good");
        };
        Result<bool> got = guarded([&] { return get(cache, "a", compileSlowly); });
        EXPECT_TRUE(works ? got.value() : failed(got, ErrorKind::Spec, "no good"));
      });
  }
  EXPECT_EQ(cache.stats().compiles, 1U);
  EXPECT_EQ(cache.stats().memoryHits, 7U);
}

TEST_F(Caches, AChildForkedInMidCompileCompilesForItself) {
  Cache cache(settings);
  std::latch compiling(1);
  std::latch mayFinish(1);
  const std::jthread compiler([&] {
    get(cache, "a", [&] {
      compiling.count_down();
      mayFinish.wait();
    });
  });
  const std::jthread busy([&](const std::stop_token &stop) {
    while (!stop.stop_requested())
      get(cache, "b");
  });
  compiling.wait();
  for (int i = 0; i < 10; ++i)
    EXPECT_TRUE(childSucceeded(forkChild([&] { return get(cache, "a") && get(cache, "b"); })));
  mayFinish.count_down();
}

TEST(Files, AFailedWriteLeavesTheOldFile) {
  const TemporaryFolder folder;
  const std::string path = folder.path() + "/out";
  replaceFile(path, "old");
  EXPECT_TRUE(childSucceeded(forkChild([&] {
    const rlimit small{10, 10};
    setrlimit(RLIMIT_FSIZE, &small);
    signal(SIGXFSZ, SIG_IGN);
    return !!failed(guarded([&] { replaceFile(path, std::string(100, 'x')); }), ErrorKind::File,
                    "cannot write");
  })));
  EXPECT_EQ(readFile(path, 3), "old");
  EXPECT_TRUE(failed(guarded([&] { readFile(path, 2); }), ErrorKind::File, "limit of 2 bytes"));
}

} // namespace
} // namespace treadle::test
