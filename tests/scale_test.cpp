#include "support/small_model.hpp"

using namespace support;

TEST_CASE("64 ranks with 100,000 parameters are right" * doctest::test_suite("scale")) {
  constexpr std::size_t count = 100'000;
  std::vector<Parameter> model;
  model.reserve(count);
  for (std::size_t i = 0; i < count; ++i) model.push_back({"p" + std::to_string(i), {2}});
  run_threads(64, [&](Threads end) {
    Reducer reducer(model, std::move(end));
    const auto rank = static_cast<std::size_t>(reducer.rank());
    for (std::size_t step = 0; step < 2; ++step) {
      // Every fourth rank uses a parameter, others than in the step before. None uses each tenth.
      for (ParamId id = count; id-- > 0;) {
        const std::array<float, 2> gradient{static_cast<float>(id), static_cast<float>(rank)};
        if (id % 10 != 0 && (id + step) % 4 == rank % 4) reducer.add(id, gradient);
      }
      CHECK(reducer.finish().unused.size() == count / 10);
      std::size_t wrong = 0;
      for (ParamId id = 1; id < count; id += id % 10 == 9 ? 2 : 1) {
        const auto got = reducer.gradient(id).as<float>();
        wrong += got[0] != static_cast<float>(id) / 4 ||
                 got[1] != static_cast<float>(30 + ((id + step) % 4)) / 4;
      }
      CHECK(wrong == 0);
      reducer.clear();
    }
  });
}
