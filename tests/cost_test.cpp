#include <barrier>

#include "support/heap.hpp"
#include "support/property.hpp"
#include "support/small_model.hpp"

using namespace support;

TEST_CASE("a steady step makes no heap allocation, under any policy") {
  const std::vector<PropertyCase> cases = every_combination();
  for (std::size_t i = 0; i < cases.size() * 2 / 3; i += 5) {  // the last third forbids absences
    std::barrier everyone(2);
    run_threads(2, [&](Threads end) {
      AnyReducer reducer = make_reducer(letters(14, 100), std::move(end), cases[i]);
      const std::vector<float> gradient(100, 1);
      (void)reducer.place(3);
      const auto steps = [&](int count) {
        for (int step = 0; step < count; ++step) {
          reducer.set_loss_scale(8);
          for (ParamId id = 4; id < 13; ++id) reducer.add(id, gradient);
          reducer.add(6, gradient);
          reducer.slot(4).commit();
          reducer.declare_final(3);
          reducer.finish();
          reducer.clip(1);
          reducer.clear();
        }
        everyone.arrive_and_wait();
        const std::size_t allocations = heap_allocations();
        everyone.arrive_and_wait();
        return allocations;
      };
      const std::size_t before = steps(3);
      const std::size_t after = steps(12);
      CHECK(after == before);
    });
  }
}

TEST_CASE("a rank holds one copy of the gradients, and none of the caller's or of frozen ones") {
  constexpr std::size_t count = 1 << 20;
  const std::vector<float> gradient(count, 1);
  std::vector<float> flat(4 * count);
  std::vector<Parameter> model = letters(24, count);
  for (ParamId id = 0; id < 4; ++id) model[id].gradient = &flat[id * count];
  for (ParamId id = 4; id < 8; ++id) model[id].frozen = true;
  const std::size_t before = heap_bytes_in_use();
  Reducer reducer(model, Threads());
  for (ParamId id = 8; id < 24; ++id) reducer.add(id, gradient);
  reducer.finish();
  const std::size_t held = heap_bytes_in_use() - before;
  CHECK(held >= 16 * count * sizeof(float));
  CHECK(held < (16 * count * sizeof(float)) + (std::size_t{8} << 20U));  // scratch and alignment
}

TEST_CASE("memory is flat over 10,000 irregular steps") {
  std::barrier everyone(2);
  run_threads(2, [&](Threads end) {
    Reducer reducer(letters(8), std::move(end), {}, bucketing::ByArrival{128, 64});
    Random random(static_cast<std::uint64_t>(reducer.rank()));
    std::size_t repairs = 0;
    const auto steps = [&](int count) {
      for (int step = 0; step < count; ++step) {
        for (std::size_t n = random.below(12); n > 0; --n) give(reducer, random.below(8), 1);
        repairs += (random.chance(2) ? reducer.abandon() : reducer.finish()).late.size();
        reducer.clear();
      }
      everyone.arrive_and_wait();
      const std::size_t bytes = heap_bytes_in_use();
      everyone.arrive_and_wait();
      return bytes;
    };
    const std::size_t early = steps(500);
    const std::size_t late = steps(9500);
    CHECK(late < early + 4096);  // side buffers come and go
    CHECK(repairs > 100);
  });
}
