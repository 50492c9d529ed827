#include <gradsync/adapter_access.hpp>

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
