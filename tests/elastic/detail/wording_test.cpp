// How errors and the log name the ranks.

#include <doctest/doctest.h>

#include <gradsync/elastic/detail/numbering.hpp>
#include <gradsync/elastic/detail/transition.hpp>

namespace gradsync::detail::elastic {
namespace {

TEST_CASE("only the numbers of ranks are translated, and none within a name") {
  const Numbering numbering({1, 4, 12});
  CHECK(numbering.text("step 1 on rank 0: Rank 1 has 2, and ranks 0, 2 (of 3) have 1, 2.") ==
        "step 1 on rank 1: Rank 4 has 2, and ranks 1, 12 (of 3) have 1, 2.");
  CHECK(numbering.text("the ranks' sum on rank 2, 1 step after that side's rank 0") ==
        "the ranks' sum on rank 12, 1 step after that side's rank 1");
  CHECK(numbering.text("('rank 0', 'it's rank 1') on rank 1") ==
        "('rank 0', 'it's rank 1') on rank 4");
  for (const char* same : {"", "rank ", "crank 0", "rank 3", "rank 99999999999", "'rank 0"})
    CHECK(numbering.text(same) == same);
}

TEST_CASE("an error of a user's own type is passed on as it is") {
  struct Own : PeerError {
    using PeerError::PeerError;
  };
  const Numbering numbering({5});
  const auto again = [&](const auto& error) {
    std::rethrow_exception(numbering.error(std::make_exception_ptr(error)));
  };
  CHECK_THROWS_WITH_AS(again(PeerError("rank 0")), "rank 5", PeerError);
  CHECK_THROWS_WITH_AS(again(Own("rank 0")), "rank 0", Own);
}

TEST_CASE("an error that blames only survivors is not logged as a change's cause") {
  const MembershipChange change{.ranks = {0, 2}, .lost = {1}};
  CHECK(Cause{"why", {1}}.sentence(change) == " The cause: why");
  CHECK(Cause{"why"}.sentence(change) == " The cause: why");
  CHECK(Cause{"why", {2}}.sentence(change).empty());
}

}  // namespace
}  // namespace gradsync::detail::elastic
