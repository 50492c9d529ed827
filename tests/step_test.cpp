#include <algorithm>
#include <atomic>
#include <cfenv>
#include <limits>
#include <thread>

#include "support/small_model.hpp"

using namespace support;

TEST_CASE("buckets wait for finish with no forecast, and then leave during backward") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(3), std::move(end), {}, one_each);
    give(reducer, 2, 1);
    CHECK_FALSE(reducer.launched(2));
    give(reducer, 1, 1);
    give(reducer, 0, 1);
    CHECK_FALSE(reducer.finish().buckets[0].overlapped);
    reducer.clear();

    give(reducer, 1, 1);
    CHECK_FALSE(reducer.launched(1));  // the bucket before it has not left
    give(reducer, 2, 1);
    CHECK(reducer.launched(1));
    CHECK_FALSE(reducer.launched(0));
    const StepReport& report = reducer.finish();
    CHECK(report.buckets[0].held_by == ParamId{2});
    CHECK(report.buckets[1].overlapped);
    CHECK_FALSE(report.buckets[2].overlapped);
    CHECK(report.unused == Ids{0});
    CHECK(report.bytes_sent == 3 * 64);
    CHECK(mentions(reducer.explain(), "launched at finish, held by 'a'"));
    CHECK(mentions(reducer.explain(), "unused: 'a'"));
  });
}

TEST_CASE("finish runs the buckets on the caller's thread, and start_finish on another") {
  struct NotesThread : wire::Plain {
    std::thread::id* ran_on;
    void reduce(Exchange& exchange) const {
      *ran_on = std::this_thread::get_id();
      Plain::reduce(exchange);
    }
  };
  run_threads(2, [](Threads end) {
    std::thread::id ran_on;
    Reducer reducer(letters(1), std::move(end), {.launch = Launch::manual}, one_each,
                    precision::Native{NotesThread{{}, &ran_on}});
    plain_step(reducer);
    CHECK(ran_on == std::this_thread::get_id());
    give(reducer, 0, 1);
    reducer.start_finish();
    reducer.wait();
    CHECK(ran_on != std::this_thread::get_id());
  });
}

TEST_CASE("a rounding mode that the caller sets later does not reach the sums, and stays set") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1), std::move(end), {.reduction = Reduction::sum});
    give(reducer, 0, reducer.rank() == 0 ? 1 : 1e-10);
    std::fesetround(FE_UPWARD);
    reducer.finish();
    CHECK(std::fegetround() == FE_UPWARD);
    std::fesetround(FE_TONEAREST);
    CHECK(value_of(reducer, 0) == 1);
  });
}

TEST_CASE("a bucket travels in a pause before finish, also after steps that had none") {
  struct CountsRuns : wire::Plain {
    std::atomic<int>* runs;
    void reduce(Exchange& exchange) const {
      ++*runs;
      Plain::reduce(exchange);
    }
  };
  run_threads(2, [](Threads end) {
    std::atomic<int> runs = 0;
    Reducer reducer(letters(1), std::move(end), {}, one_each,
                    precision::Native{CountsRuns{{}, &runs}});
    for (int step = 0; step < 20; ++step) plain_step(reducer);
    give(reducer, 0, 1);
    for (int naps = 0; runs == 20 && naps < 2000; ++naps) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    CHECK(runs == 21);
    reducer.finish();
  });
}

TEST_CASE("a contribution that misses its bucket is repaired and reported on every rank") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(2), std::move(end), {}, one_each);
    plain_step(reducer);
    give_all(reducer, 2);
    if (reducer.rank() == 1) give(reducer, 1, 6);
    CHECK(reducer.finish().late == Ids{1});
    CHECK(value_of(reducer, 1) == 5);
    CHECK(value_of(reducer, 0) == 2);
    CHECK(mentions(reducer.explain(), "late: 'b'"));
  });
}

TEST_CASE("a repair larger than the scratch goes through it in parts") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(2, 1'300'003), std::move(end));
    reducer.launch(99);
    give_all(reducer, 1 + reducer.rank());
    CHECK(reducer.finish().late == Ids{0, 1});
    CHECK(value_of(reducer, 0) == 1.5);
    CHECK(value_of(reducer, 1) == 1.5);
  });
}

TEST_CASE("hints, accumulation and manual launches decide when a bucket leaves") {
  SUBCASE("hints need no history") {
    Reducer reducer(letters(3), Threads(), {}, one_each);
    reducer.skip(2);
    reducer.expect(1, 2);
    give(reducer, 1, 1);
    CHECK(reducer.launched(2));
    CHECK_FALSE(reducer.launched(1));
    give(reducer, 1, 1);
    CHECK(reducer.launched(1));
  }
  SUBCASE("micro-batches only accumulate") {
    Reducer reducer(letters(2), Threads(), {}, one_each);
    plain_step(reducer);
    reducer.set_accumulating(true);
    give_all(reducer, 1);
    give_all(reducer, 2);
    CHECK_FALSE(reducer.launched(1));
    reducer.set_accumulating(false);
    give_all(reducer, 4);
    CHECK(reducer.launched(0));
    CHECK(reducer.finish().late.empty());
    CHECK(value_of(reducer, 0) == 7);
  }
  SUBCASE("manual launches happen only when asked for") {
    Reducer reducer(letters(3), Threads(), {.launch = Launch::manual}, one_each);
    plain_step(reducer);
    give_all(reducer, 1);
    CHECK_FALSE(reducer.launched(2));
    reducer.launch(1);
    CHECK(reducer.launched(2));
    CHECK_FALSE(reducer.launched(1));
    reducer.launch_ready();
    CHECK(reducer.launched(0));
  }
}

TEST_CASE("an open slot holds its bucket back, and a dropped one contributes nothing") {
  Reducer reducer(letters(2), Threads(), {}, one_each);
  plain_step(reducer);
  {
    Slot dropped = reducer.slot(0);
    dropped.view().as<float>()[0] = 99;
  }
  Slot slot = reducer.slot(1);
  CHECK(slot.overwrite());
  reducer.skip(1);
  CHECK_FALSE(reducer.launched(1));
  for (float& value : slot.view().as<float>()) value = 3;
  slot.commit();
  CHECK(reducer.launched(1));
  reducer.finish();
  CHECK(value_of(reducer, 1) == 3);
  CHECK_FALSE(reducer.has_gradient(0));
}

TEST_CASE("the caller's flat buffer is reduced in place, and its gaps are left alone") {
  run_threads(3, [](Threads end) {
    // The ranks lay it out differently, and only "a" and "b" touch on all of them.
    std::vector<float> flat(80, -5);
    std::vector<Parameter> model = letters(3);
    const std::size_t c = end.rank() == 1 ? 33 : 60;
    model[1].gradient = &flat[1];
    model[0].gradient = &flat[17];
    model[2].gradient = &flat[c];
    Reducer reducer(model, std::move(end));
    for (int step = 0; step < 2; ++step) {
      reducer.clear();
      for (ParamId id = 0; id < 3; ++id) {
        for (float& value : reducer.place(id).as<float>())
          value += 3.0F * static_cast<float>(id + reducer.rank());
        if (step == 1) reducer.declare_final(id);
      }
      CHECK(reducer.finish().buckets[0].overlapped == (step == 1));
      CHECK(reducer.gradient(0).data == &flat[17]);
      CHECK(flat[17] == doctest::Approx(3));
      CHECK(flat[16] == doctest::Approx(6));
      CHECK(flat[c + 15] == doctest::Approx(9));
      CHECK(std::count(flat.begin(), flat.end(), -5.0F) == 80 - 48);
    }
  });
}

TEST_CASE("contributions come from several threads, also to one parameter") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(5, 5000), std::move(end), {}, bucketing::BySize{20'000, 20'000});
    for (int step = 0; step < 12; ++step) {
      const int writers = 2 + (step % 3);
      {
        std::vector<JoiningThread> threads;
        threads.reserve(4);
        for (int t = 0; t < writers; ++t) {
          threads.emplace_back([&, t] {
            for (ParamId id = 5; id-- > 0;) {
              if (t != 1) {
                give(reducer, id, 1);
                continue;
              }
              Slot slot = reducer.slot(id);
              for (float& value : slot.view().as<float>()) value = slot.overwrite() ? 1 : value + 1;
              slot.commit();
            }
          });
        }
      }
      reducer.finish();
      for (ParamId id = 0; id < 5; ++id) CHECK(value_of(reducer, id) == writers);
      reducer.clear();
    }
  });
}

TEST_CASE("a gradient that is not cleared carries over, or the reducer says that it cannot") {
  run_threads(2, [](Threads end) {
    Reducer sum(letters(2), end.duplicate(), {.reduction = Reduction::sum});
    Reducer mean(letters(2), std::move(end));
    give_all(mean, 2 * mean.rank());
    mean.finish();
    mean.clear(1);
    if (mean.rank() == 0) give_all(mean, 4);
    mean.finish();
    CHECK(value_of(mean, 0) == 3);
    CHECK(value_of(mean, 1) == 2);
    mean.set_loss_scale(8);
    expect_error<UsageError>([&] { give(mean, 0, 1); }, {"'a'", "loss scale", "clear"});

    give_all(sum, 1);
    sum.finish();
    expect_error<UsageError>([&] { give(sum, 1, 1); }, {"cannot carry over with a sum"});
    expect_error<UsageError>([&] { sum.finish(); }, {"clear"});
    CHECK(value_of(sum, 0) == 2);
  });
}

TEST_CASE("two reducers that are started together may be waited for in any order") {
  run_threads(2, [](Threads end) {
    Reducer first(letters(1), end.duplicate());
    Reducer second(letters(1), std::move(end));
    for (ReducerBase* reducer :
         {static_cast<ReducerBase*>(&first), static_cast<ReducerBase*>(&second)}) {
      reducer->launch(1);
      give(*reducer, 0, 2);  // late, so that each wait has a repair in it
      reducer->start_finish();
    }
    (first.rank() == 0 ? first : second).wait();
    (first.rank() == 0 ? second : first).wait();
    CHECK(value_of(first, 0) == 2);
    CHECK(value_of(second, 0) == 2);
  });
}

TEST_CASE("a rank with weight zero sends nothing of its own, and no weight means no gradient") {
  run_threads(3, [](Threads end) {
    Reducer reducer(letters(2), std::move(end));
    if (reducer.rank() == 0) {
      reducer.set_weight(0);
      give_all(reducer, std::numeric_limits<double>::quiet_NaN());
    } else {
      give(reducer, 0, 3 * reducer.rank());
    }
    CHECK(reducer.finish().total_weight == 2);
    CHECK(value_of(reducer, 0) == doctest::Approx(4.5));
    CHECK_FALSE(reducer.has_gradient(1));
    reducer.clear();

    reducer.set_weight(0);
    give_all(reducer, 1);
    CHECK(reducer.finish().outcome == Outcome::no_weight);
    CHECK_FALSE(reducer.has_gradient(0));
  });
}

TEST_CASE("ranks that run out of data join until all are done") {
  for (const Joined as : {Joined::excluded, Joined::zeros}) {
    run_threads(3, [&](Threads end) {
      Reducer reducer(letters(1), std::move(end));
      const int batches = reducer.rank() == 1 ? 3 : reducer.rank();
      std::vector<float> seen;
      for (int step = 0; step < batches; ++step) {
        reducer.clear();
        reducer.set_tag(static_cast<std::uint64_t>(step));
        give(reducer, 0, 6);
        reducer.finish();
        seen.push_back(value_of(reducer, 0));
      }
      CHECK(reducer.join([&](const StepReport&) { seen.push_back(value_of(reducer, 0)); }, as) ==
            1);
      REQUIRE(seen.size() == 3);
      CHECK(seen[1] == doctest::Approx(as == Joined::zeros ? 4 : 6));
      CHECK(seen[2] == doctest::Approx(as == Joined::zeros ? 2 : 6));
      plain_step(reducer);
      CHECK(reducer.report().outcome == Outcome::reduced);
    });
  }
}

TEST_CASE("the report tells the rank that waited from the rank that it waited for") {
  std::atomic<bool> finishing = false;
  run_threads(2, [&](Threads end) {
    Reducer reducer(letters(1), std::move(end));
    give(reducer, 0, 1);
    if (reducer.rank() == 0) {
      reducer.start_finish();
      finishing = true;
      const StepReport& report = reducer.wait();
      CHECK(report.waited >= Seconds(0.04));
      CHECK(report.exposed >= report.waited);
    } else {
      while (!finishing) std::this_thread::yield();
      std::this_thread::sleep_for(Seconds(0.1));
      const StepReport& report = reducer.finish();
      CHECK(report.waited <= report.exposed);
      CHECK(report.hidden == Seconds::zero());
    }
  });
}
