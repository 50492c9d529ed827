#include <gradsync/adapter_access.hpp>
#include <latch>
#include <optional>

#include "support/small_model.hpp"

using namespace support;

TEST_CASE("an adapter launches and awaits one bucket at a time") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(2), std::move(end), {.launch = Launch::manual}, one_each);
    AdapterAccess access(reducer);
    plain_step(reducer);
    CHECK_FALSE(access.next_bucket(true));
    Slot slot = reducer.slot(1);
    std::ranges::fill(slot.view().as<float>(), static_cast<float>(reducer.rank()));
    slot.commit();
    CHECK(access.next_bucket(true) == 0);
    CHECK_FALSE(access.launch_next(true));
    access.await_launched();
    CHECK(slot.view().as<float>()[0] == 0.5);

    CHECK(access.next_bucket(false) == 1);
    const Slot open = reducer.slot(0);
    CHECK(access.launch_next(false) == 0);
    expect_error<UsageError>([&] { access.launch_next(false); }, {"no bucket left"});
    CHECK(reducer.finish().outcome == Outcome::abandoned);
  });
}

TEST_CASE("an adapter's note travels with the step record, and it shares the reducer's channel") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1), std::move(end));
    AdapterAccess access(reducer);
    const auto rank = static_cast<std::uint32_t>(reducer.rank());
    for (const bool differ : {false, true}) {
      access.set_note({.fingerprint = differ ? rank : 7, .flags = 1U << rank});
      plain_step(reducer);
      CHECK(access.combined_note().fingerprints_differ == differ);
      CHECK(access.combined_note().flags == 3);
    }
    std::vector<float> loss{static_cast<float>(rank)};
    const View view(loss);
    access.channel().all_reduce({&view, 1}, 4);
    CHECK(loss[0] == 4);
  });
}

TEST_CASE("a note's values are compared only among the ranks that give them") {
  run_threads(3, [](Threads end) {
    Reducer reducer(letters(1), std::move(end));
    AdapterAccess access(reducer);
    AdapterNote note;
    if (reducer.rank() > 0) note.values = {7, static_cast<std::uint64_t>(reducer.rank())};
    access.set_note(note);
    plain_step(reducer);
    CHECK_FALSE(access.combined_note().values_differ[0]);
    CHECK(access.combined_note().values_differ[1]);
  });
}

TEST_CASE("a stable place that an adapter launches before it is final abandons the step") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1), std::move(end), {.launch = Launch::manual});
    (void)reducer.place(0);
    CHECK(AdapterAccess(reducer).launch_next(true) == 0);
    CHECK(reducer.finish().outcome == Outcome::abandoned);
  });
}

TEST_CASE("a channel refuses bad arguments and use in mid-step, and works afterwards") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1), std::move(end));
    backend::Channel& channel = AdapterAccess(reducer).channel();
    std::vector<float> floats{1, 2};
    std::vector<double> doubles(2);
    std::vector<std::int64_t> counts(2);
    const std::vector<View> mixed{floats, doubles};
    const std::vector<View> integers{counts};
    const std::vector<std::size_t> halves{0, 1, 2};
    const auto refused = [](const char* words, auto call) {
      expect_error<UsageError>(call, {words});
    };
    refused("root", [&] { channel.broadcast(floats, 2); });
    refused("floating-point", [&] { channel.all_reduce(mixed, 1); });
    refused("floating-point", [&] { channel.all_reduce(integers, 1); });
    refused("floating-point", [&] { channel.reduce_scatter(counts, halves, 1); });
    refused("too little room",
            [&] { channel.all_to_all(floats, halves, View(floats).slice(0, 1)); });
    for (const std::vector<std::size_t>& bounds :
         {std::vector<std::size_t>{0, 2}, {0, 1, 3}, {0, 2, 1}, {1, 1, 2}}) {
      refused("bounds", [&] { channel.all_gather(floats, bounds); });
    }
    give_all(reducer, 1);
    reducer.launch(1);
    refused("between steps", [&] { channel.broadcast(floats, 0); });
    reducer.finish();
    channel.all_reduce({mixed.data(), 1}, 1);
    CHECK(floats == std::vector<float>{2, 4});
  });
}

TEST_CASE("peers hear of a reducer that is destroyed in mid-step while an adapter outlives it") {
  std::latch heard(2);
  run_threads(2, [&](Threads end) {
    std::optional<AdapterAccess> access;
    {
      Reducer reducer(letters(2), std::move(end), {.wait = {.deadline = Seconds(20)}});
      access.emplace(reducer);
      plain_step(reducer);
      reducer.set_accumulating(reducer.rank() == 1);
      give_all(reducer, 1);
      if (reducer.rank() == 0) expect_error<PeerError>([&] { reducer.finish(); }, {"mid-step"});
    }
    heard.arrive_and_wait();
  });
}
