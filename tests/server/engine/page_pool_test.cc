#include "server/engine/cache/page_pool.h"

#include <gtest/gtest.h>

namespace bitsift {
namespace {

constexpr std::array<int32_t, kPageTokens> kOnes = {1};
constexpr std::array<int32_t, kPageTokens> kTwos = {2};

PageId AddCached(PagePool& pool, PageId parent, const std::array<int32_t, kPageTokens>& tokens) {
  const PageId page = pool.Allocate();
  pool.Publish(page, {parent, tokens});
  return page;
}

TEST(PagePool, FindsAPageOnlyByItsParentItsTenantAndAllItsTokens) {
  PagePool pool(4);
  const PageId first = AddCached(pool, kNoPage, kOnes);
  const PageId second = AddCached(pool, first, kTwos);
  EXPECT_EQ(pool.Share({kNoPage, kOnes}), first);
  EXPECT_EQ(pool.Share({first, kTwos}), second);
  EXPECT_EQ(pool.Share({kNoPage, kTwos}), std::nullopt);
  EXPECT_EQ(pool.Share({kNoPage, kOnes, Tenant{1}}), std::nullopt);
  auto nearly = kOnes;
  nearly.back() = 1;
  EXPECT_EQ(pool.Share({kNoPage, nearly}), std::nullopt);
}

TEST(PagePool, ASharedPageIsUsedUntilItsLastRelease) {
  PagePool pool(2);
  const PageId page = AddCached(pool, kNoPage, kOnes);
  ASSERT_EQ(pool.Share({kNoPage, kOnes}), page);
  pool.Release(page);
  EXPECT_EQ(pool.used(), 1);
  EXPECT_EQ(pool.cached(), 0);
  pool.Release(page);
  EXPECT_EQ(pool.used(), 0);
  EXPECT_EQ(pool.cached(), 1);
  EXPECT_EQ(pool.available(), 2);
}

TEST(PagePool, EvictsWhatWasReleasedLongestAgoOnceNothingIsFree) {
  PagePool pool(3);
  const PageId ones = AddCached(pool, kNoPage, kOnes);
  const PageId twos = AddCached(pool, kNoPage, kTwos);
  const PageId partial = pool.Allocate();
  pool.Release(ones);
  pool.Release(twos);
  pool.Release(partial);
  ASSERT_EQ(pool.Share({kNoPage, kOnes}), ones);
  pool.Release(ones);

  EXPECT_EQ(pool.Allocate(), partial);
  EXPECT_EQ(pool.Allocate(), twos);
  EXPECT_EQ(pool.Share({kNoPage, kTwos}), std::nullopt);
  EXPECT_EQ(pool.Allocate(), ones);
  EXPECT_EQ(pool.available(), 0);
}

}  // namespace
}  // namespace bitsift
