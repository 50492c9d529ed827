#include <memory>

#include "support/small_model.hpp"

using namespace support;

TEST_CASE("a trace has each rank's arrivals, buckets and waits, and names stay text") {
  const auto trace = std::make_shared<Trace>();
  run_threads(2, [&](Threads end) {
    Reducer reducer({Parameter{"\"},\\\n</script>é\xff\xed\xa0\x80", {4}}}, std::move(end),
                    {.trace = trace});
    plain_step(reducer);
  });
  const std::string json = trace->json();
  CHECK(mentions(
      json,
      R"("name":"\u0022},\u005c\u000a\u003c/script>é\ufffd\ufffd\ufffd\ufffd","pid":1,"tid":1)"));
  CHECK(mentions(json, R"("name":"bucket 0","pid":0,"tid":2)"));
  CHECK(mentions(json, R"("name":"the step record","pid":1)"));
  CHECK(mentions(json, R"("name":"finish","pid":1,"tid":0)"));
  CHECK(mentions(json, R"("args":{"name":"rank 1"})"));
}

TEST_CASE("a full trace counts what it drops") {
  Trace trace(1);
  trace.span("kept", 0, 0, Trace::now());
  trace.span("lost", 0, 0, Trace::now());
  CHECK(mentions(trace.json(), R"("droppedEvents":1)"));
  CHECK_FALSE(mentions(trace.json(), "lost"));
}

TEST_CASE("merged traces read like one trace that had all their events") {
  Trace first(1);
  first.span("a", 0, 0, Trace::now());
  first.span("lost", 0, 0, Trace::now());
  Trace second;
  second.span("b", 1, 0, Trace::now());
  const std::string merged = Trace::merge(std::vector{first.json(), Trace().json(), second.json()});
  CHECK(merged.starts_with("{\"droppedEvents\":1,\"traceEvents\":[\n{"));
  CHECK(mentions(merged, R"("name":"a","pid":0)"));
  CHECK(mentions(merged, R"("name":"b","pid":1)"));
  CHECK_FALSE(mentions(merged, ",,"));
  CHECK(Trace::merge(std::vector{merged}) == merged);
  CHECK_THROWS_AS((void)Trace::merge(std::vector<std::string>{"{}"}), UsageError);
}
