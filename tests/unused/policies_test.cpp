#include "support/small_model.hpp"

using namespace support;

TEST_CASE("keep-absent warns once, by name, after 100 steps with no use") {
  Log log;
  run_threads(2, [&](Threads end) {
    Reducer reducer(letters(3), std::move(end), {.wait = {.log = log.sink()}});
    for (int step = 0; step < 230; ++step) {
      give(reducer, 0, 1);
      if (step % 100 == 0 && reducer.rank() == 1) give(reducer, 2, 1);
      reducer.finish();
      reducer.clear();
    }
  });
  REQUIRE(log.lines.size() == 1);
  CHECK(mentions(log.lines[0], "step 99: no gradient for 'b' in the last 100 steps"));
}

TEST_CASE("a bucket that no rank has used lately sends no bytes, and is right when it returns") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(2), std::move(end), {}, one_each);
    for (int step = 0; step < 12; ++step) {
      reducer.clear();
      give(reducer, 0, 1);
      if (step == 10 && reducer.rank() == 1) give(reducer, 1, 6);
      const StepReport& report = reducer.finish();
      CHECK(report.bytes_sent == (step == 8 || step == 9 ? 64 : 128));
      CHECK(report.late == (step == 10 ? Ids{1} : Ids{}));
      CHECK(value_of(reducer, 1) == (step == 10 ? 3 : -999));
    }
  });
}

TEST_CASE("zero-fill gives zeros, whatever the memory held") {
  Reducer reducer(letters(2), Threads(), {}, one_each, precision::Native{}, unused::ZeroFill{});
  for (int step = 0; step < 12; ++step) {
    reducer.finish();
    CHECK(value_of(reducer, 0) == 0);
    reducer.gradient(0).as<float>()[3] = 5;
    reducer.clear();
  }
}

TEST_CASE("forbid gives every rank the same error, with parameters and ranks, and then goes on") {
  run_threads(4, [](Threads end) {
    Reducer reducer(letters(3), std::move(end), {}, one_each, precision::Native{},
                    unused::Forbid{});
    give(reducer, 0, 1);
    if (reducer.rank() % 2 == 0) give(reducer, 1, 1);
    if (reducer.rank() != 3) give(reducer, 2, 1);
    const auto error = expect_error<UnusedParameterError>(
        [&] { reducer.finish(); },
        {"step 0: 'b' got no gradient on ranks 1, 3 (of 4)", "'c' got no gradient on rank 3 "});
    CHECK(error.parameters() == Names{"b", "c"});
    CHECK(error.ranks() == Ranks{1, 3});
    CHECK_FALSE(reducer.has_gradient(0));
    CHECK(reducer.report().outcome == Outcome::rejected);
    give_all(reducer, 2);
    reducer.finish();
    CHECK(value_of(reducer, 1) == 2);
  });
}

TEST_CASE("ranks with different unused-parameter policies get an error at construction") {
  run_threads(2, [](Threads end) {
    const unused::Any policy = end.rank() == 0 ? unused::Any() : unused::Any(unused::ZeroFill{});
    expect_error<MismatchError>(
        [&] { Reducer(letters(3), std::move(end), {}, one_each, precision::Native{}, policy); },
        {"fills 0", "fills 3"});
  });
}
