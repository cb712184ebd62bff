#include "base/cgroup.h"

#include <optional>

#include "tests/testing.h"

namespace bitsift {
namespace {

constexpr char kVersion2Mounts[] =
    "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
    "30 22 0:26 / /cg rw,nosuid shared:4 master:2 - cgroup2 cgroup2 rw,nsdelegate\n";

// Both versions, as systemd mounts them in its hybrid mode.
constexpr char kVersion1Mounts[] =
    "31 22 0:27 / /cg/unified rw - cgroup2 cgroup2 rw\n"
    "32 22 0:28 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
    "33 22 0:29 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "34 22 0:30 / /cg/memory rw - cgroup cgroup rw,memory\n";

class CgroupTest : public testing::Test {
 protected:
  void Join(std::string_view groups, std::string_view mounts) {
    Write("proc/self/cgroup", groups);
    Write("proc/self/mountinfo", mounts);
  }
  void Write(std::string_view file, std::string_view contents) { root_.Write(file, contents); }
  std::optional<double> Cpu() const { return CgroupCpuLimit(root_.path()); }
  std::optional<CgroupMemory> Memory() const { return CgroupMemoryLimit(root_.path()); }

 private:
  TempFolder root_;
};

TEST_F(CgroupTest, HasNoLimitsWithoutItsFiles) {
  EXPECT_EQ(Cpu(), std::nullopt);
  EXPECT_EQ(Memory(), std::nullopt);
}

TEST_F(CgroupTest, ReadsTheTopOfANamespaceAndCountsDroppableCacheAsFree) {
  Join("0::/\n", kVersion2Mounts);
  Write("cg/cpu.max", "150000 100000\n");
  Write("cg/memory.max", "1000\n");
  Write("cg/memory.high", "max\n");
  Write("cg/memory.current", "900\n");
  Write("cg/memory.stat",
        "anon 190\nfile 700\nshmem 200\ninactive_file 300\nactive_file 200\nslab_reclaimable 10\n");
  EXPECT_EQ(Cpu(), 1.5);
  EXPECT_EQ(Memory(), (CgroupMemory{1000, 610}));
}

TEST_F(CgroupTest, TakesTheTightestOfAGroupAndItsAncestors) {
  Join("0::/pods/pod:1/box\n", kVersion2Mounts);
  Write("cg/pods/cpu.max", "800000 100000\n");
  Write("cg/pods/pod:1/cpu.max", "100000 50000\n");
  Write("cg/pods/pod:1/box/cpu.max", "max 100000\n");
  Write("cg/pods/other/cpu.max", "1000 100000\n");
  Write("cg/pods/memory.max", "5000\n");
  Write("cg/pods/memory.current", "4700\n");
  Write("cg/pods/pod:1/box/memory.max", "1000\n");
  Write("cg/pods/pod:1/box/memory.current", "100\n");
  EXPECT_EQ(Cpu(), 2);
  EXPECT_EQ(Memory(), (CgroupMemory{1000, 300}));
}

TEST_F(CgroupTest, StopsAtTheLevelThatThrottles) {
  Join("0::/\n", kVersion2Mounts);
  Write("cg/memory.max", "1000\n");
  Write("cg/memory.high", "800\n");
  Write("cg/memory.current", "850\n");
  EXPECT_EQ(Memory(), (CgroupMemory{800, 0}));
}

TEST_F(CgroupTest, TakesNoLimitFromMaxOrFromNonsense) {
  Join("0::/\n", kVersion2Mounts);
  for (const char* text : {"max 100000\n", "max\n", "", "lots\n", "-5 1\n"}) {
    Write("cg/cpu.max", text);
    Write("cg/memory.max", text);
    EXPECT_EQ(Cpu(), std::nullopt) << text;
    EXPECT_EQ(Memory(), std::nullopt) << text;
  }
  Write("cg/cpu.max", "100000 0\n");
  EXPECT_EQ(Cpu(), std::nullopt);
}

TEST_F(CgroupTest, ReadsVersion1WhereEachControllerHasItsOwnGroup) {
  Join("4:cpuset:/c\n3:cpu,cpuacct:/a\n2:memory:/b\n0::/d\n", kVersion1Mounts);
  Write("cg/cpu,cpuacct/a/cpu.cfs_quota_us", "-1\n");
  Write("cg/cpu,cpuacct/a/cpu.cfs_period_us", "100000\n");
  Write("cg/memory/b/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(Cpu(), std::nullopt);
  EXPECT_EQ(Memory(), std::nullopt);

  Write("cg/cpu,cpuacct/a/cpu.cfs_quota_us", "50000\n");
  Write("cg/memory/b/memory.limit_in_bytes", "1000\n");
  Write("cg/memory/b/memory.usage_in_bytes", "900\n");
  Write("cg/memory/b/memory.stat",
        "inactive_file 1\nactive_file 2\ntotal_inactive_file 300\ntotal_active_file 200\n");
  EXPECT_EQ(Cpu(), 0.5);
  EXPECT_EQ(Memory(), (CgroupMemory{1000, 600}));
}

TEST_F(CgroupTest, ReadsVersion2ForAControllerThatVersion1Lacks) {
  Join("3:cpu,cpuacct:/a\n0::/d\n", kVersion1Mounts);
  Write("cg/unified/d/memory.max", "1000\n");
  EXPECT_EQ(Memory(), (CgroupMemory{1000, 1000}));
}

// Docker without a cgroup namespace.
TEST_F(CgroupTest, ReadsAMountThatStartsAtTheContainersGroupAndHidesItsAncestors) {
  Join("2:memory:/task/my\\x2dbox\n",
       "34 22 0:30 /task/my\\134x2dbox /my\\040cg ro - cgroup cgroup rw,memory\n");
  Write("my cg/memory.limit_in_bytes", "9223372036854771712\n");
  Write("my cg/memory.usage_in_bytes", "100\n");
  Write("my cg/memory.stat", "hierarchical_memory_limit 1000\n");
  EXPECT_EQ(Memory(), (CgroupMemory{1000, 900}));
}

TEST_F(CgroupTest, IgnoresAMountOfGroupsThatTheProcessIsNotIn) {
  Write("cg/cpu.max", "100000 100000\n");
  Join("0::/../elsewhere\n", kVersion2Mounts);
  EXPECT_EQ(Cpu(), std::nullopt);
  Join("0::/box2\n", "30 22 0:26 /box /cg rw - cgroup2 cgroup2 rw\n");
  EXPECT_EQ(Cpu(), std::nullopt);
}

}  // namespace
}  // namespace bitsift
