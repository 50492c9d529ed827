#include "support/small_model.hpp"

using namespace support;

TEST_CASE("every message is valid UTF-8, and keeps the characters of a name that are") {
  CHECK(detail::quote("caf\xc3\xa9 \xf0\x9f\x99\x82") == "'caf\xc3\xa9 \xf0\x9f\x99\x82'");
  // Latin-1, a cut sequence, an overlong one, a surrogate, and a line break.
  CHECK(detail::quote("\xe9 \xe2\x82 \xc0\x80 \xed\xa0\x80\n") ==
        R"('\xe9 \xe2\x82 \xc0\x80 \xed\xa0\x80\x0a')");

  Reducer reducer({{"w\xff", {1}}}, Threads());
  const auto error =
      expect_error<UsageError>([&] { reducer.add(0, std::vector<float>(2)); }, {R"('w\xff')"});
  CHECK(error.parameters() == Names{"w\xff"});

  Log log;
  Watch({.log = log.sink()}).warn("a\n\x80");
  CHECK(log.lines == Names{"a\n\\x80"});
}

TEST_CASE("a peer's reason that is cut in the middle of a character stays valid text") {
  std::vector<Threads> ends = Threads::group(2);
  ends[1].abort(std::string(510, 'x') + "\xc3\xa9");
  expect_error<PeerError>([&] { Reducer(letters(1), std::move(ends[0])); }, {R"(x\xc3)"});
}
