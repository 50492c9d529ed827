// A round whose store is emptied while one member sleeps.

#include <doctest/doctest.h>

#include <gradsync/elastic/detail/round.hpp>
#include <gradsync/elastic/threads.hpp>

namespace round_test {
namespace {

using namespace gradsync::detail::elastic;

TEST_CASE("a member that has checked in takes no generation from a store that has lost its own") {
  const auto hub = std::make_shared<ThreadHub>();
  const JobKeys keys(hub);
  JobStore store(hub, {});
  const Generation last{.number = 1, .founded = 1, .members = {{.token = 7, .role = Role::holder}}};
  keys.propose(last);
  Round round(store, last, 7);
  round.check_in({});

  bool is_proposed = false;
  SUBCASE("from its own proposal") {}
  SUBCASE("from that of another member") {
    keys.propose({.number = 2, .founded = 1, .members = last.members});
    is_proposed = true;
  }
  hub->erase("gradsync/members-v1/generation/1");
  CHECK_THROWS_WITH_AS((void)round.conclude(1, gradsync::Seconds(1), {}),
                       doctest::Contains("lost the job's keys"), gradsync::MembershipError);
  CHECK(keys.generation(2).has_value() == is_proposed);
}

}  // namespace
}  // namespace round_test
