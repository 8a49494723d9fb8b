#include "sluice/comm/sharding/mesh.h"

#include "sluice/base/testing.h"

namespace sluice {
namespace {

using testing::ElementsAre;

TEST(MeshTest, SixteenRanksFallIntoMegatronsGroups) {
  ASSERT_OK_AND_ASSIGN(const Mesh mesh, Mesh::Make(16, 2, 2));
  EXPECT_EQ(mesh.Describe(),
            "tensor groups: {0,1} {2,3} {4,5} {6,7} {8,9} {10,11} {12,13} {14,15}\n"
            "data groups: {0,2} {1,3} {4,6} {5,7} {8,10} {9,11} {12,14} {13,15}\n"
            "pipeline groups: {0,4,8,12} {1,5,9,13} {2,6,10,14} {3,7,11,15}\n");
  EXPECT_THAT(mesh.GroupOf(Axis::kPipeline, 6), ElementsAre(2, 6, 10, 14));
  EXPECT_EQ(mesh.Previous(6), 2);
  EXPECT_EQ(mesh.Next(6), 10);
  for (int rank = 0; rank < 16; ++rank) {
    EXPECT_EQ(mesh.IsFirst(rank), rank < 4);
    EXPECT_EQ(mesh.IsLast(rank), rank >= 12);
  }
}

TEST(MeshTest, PlacesGiveBackTheRank) {
  ASSERT_OK_AND_ASSIGN(const Mesh mesh, Mesh::Make(30, 3, 2));
  for (int rank = 0; rank < 30; ++rank) {
    EXPECT_EQ(
        mesh.RankIn(Axis::kPipeline, rank) * 6 + mesh.RankIn(Axis::kData, rank) * 2 + mesh.RankIn(Axis::kTensor, rank),
        rank);
    for (const Axis axis : {Axis::kTensor, Axis::kData, Axis::kPipeline})
      EXPECT_EQ(mesh.GroupOf(axis, rank)[mesh.RankIn(axis, rank)], rank);
  }
}

TEST(MeshTest, AnAxisWithinTheDataAxisGroupsNeighbouringReplicas) {
  ASSERT_OK_AND_ASSIGN(Mesh mesh, Mesh::Make(16, 4, 2));
  ASSERT_OK_AND_ASSIGN(const Axis expert, mesh.Subdivide(Axis::kData, "expert", 2));
  EXPECT_THAT(mesh.Describe(),
              testing::EndsWith("expert groups: {0,2} {1,3} {4,6} {5,7} {8,10} {9,11} {12,14} {13,15}\n"));
  EXPECT_EQ(mesh.world_size(), 16);
  EXPECT_EQ(RefusalOf(mesh.Subdivide(Axis::kData, "context", 3)),
            "the context axis of size 3 does not divide the data axis of size 4");
  EXPECT_THAT(RefusalOf(mesh.Subdivide(expert, "data", 1)), testing::HasSubstr("already has"));
}

TEST(MeshTest, ASizeThatDoesNotDivideIsRefusedWithTheNumbers) {
  EXPECT_EQ(RefusalOf(Mesh::Make(10, 3, 2)), "a world size of 10 is not a multiple of data 3 x tensor 2 = 6");
  EXPECT_THAT(RefusalOf(Mesh::Make(4, 0)), testing::HasSubstr("at least 1"));
}

}  // namespace
}  // namespace sluice
