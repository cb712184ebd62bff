#include "server/engine/cache/page_pool.h"

#include <gtest/gtest.h>

#include "server/engine/cache/prefix_tree.h"

namespace bitsift::engine {
namespace {

constexpr std::array<int32_t, kPageTokens> kOnes = {1};
constexpr std::array<int32_t, kPageTokens> kTwos = {2};

TEST(PrefixTree, FindsANodeOnlyByItsParentItsDomainAndAllItsTokens) {
  PrefixTree tree(2);
  const NodeId first = tree.Allocate();
  const NodeId second = tree.Allocate();
  tree.Insert(first, {kNoNode, kOnes});
  tree.Insert(second, {first, kTwos});
  EXPECT_EQ(tree.Find({kNoNode, kOnes}), first);
  EXPECT_EQ(tree.Find({first, kTwos}), second);
  EXPECT_EQ(tree.Find({kNoNode, kTwos}), std::nullopt);
  for (const CacheDomain& other :
       {CacheDomain{.tenant = {1}}, {.precision = Precision::kCoarse}, {.short_rope = true}}) {
    EXPECT_EQ(tree.Find({kNoNode, kOnes, other}), std::nullopt);
  }
  auto nearly = kOnes;
  nearly.back() = 1;
  EXPECT_EQ(tree.Find({kNoNode, nearly}), std::nullopt);

  tree.Release(second);
  EXPECT_EQ(tree.Allocate(), second);
  EXPECT_EQ(tree.Find({first, kTwos}), std::nullopt);
}

TEST(PagePool, ASharedPageIsUsedUntilItsLastRelease) {
  PagePool pool(2);
  const PageId page = pool.Allocate();
  pool.Cache(page);
  pool.Hold(page);
  pool.Release(page);
  EXPECT_EQ(pool.used(), 1);
  EXPECT_EQ(pool.evictable(), 0);
  pool.Release(page);
  EXPECT_EQ(pool.used(), 0);
  EXPECT_EQ(pool.evictable(), 1);
  EXPECT_EQ(pool.available(), 2);
}

TEST(PagePool, TakesFreePagesThenUnlikelyOnesThenWhatWasReleasedLongestAgo) {
  PagePool pool(4);
  PageId renewed = kNoPage;
  PageId old = kNoPage;
  PageId unlikely = kNoPage;
  for (PageId* entry : {&renewed, &old, &unlikely}) pool.Cache(pool.Allocate(), entry);
  const PageId partial = pool.Allocate();
  pool.Release(renewed);
  pool.Release(old);
  pool.Hold(renewed);
  pool.Release(renewed, PagePool::Reuse::kUnlikely);  // It was likely once, and so stays.
  pool.Release(unlikely, PagePool::Reuse::kUnlikely);
  pool.Release(partial);

  EXPECT_EQ(pool.Allocate(), partial);
  for (const PageId* entry : {&unlikely, &old, &renewed}) {
    const PageId expected = *entry;
    EXPECT_EQ(pool.Allocate(), expected);
    EXPECT_EQ(*entry, kNoPage);
  }
  EXPECT_EQ(pool.available(), 0);
}

}  // namespace
}  // namespace bitsift::engine
