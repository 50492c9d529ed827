// The ranks' tests run in step, so every rank must be given the same filter.

#include <doctest/doctest.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <optional>

#include "backend/processes/world.hpp"

namespace {

unsigned cases_run = 0;

struct CaseCounter : doctest::IReporter {
  explicit CaseCounter(const doctest::ContextOptions& /*options*/) {}
  void test_case_start(const doctest::TestCaseData& /*data*/) override { ++cases_run; }
  void report_query(const doctest::QueryData& /*data*/) override {}
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*data*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*signature*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*data*/) override {}
  void log_message(const doctest::MessageData& /*data*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*data*/) override {}
};

DOCTEST_REGISTER_LISTENER("case counter", 1, CaseCounter);

}  // namespace

int main(int argc, char** argv) {
  std::optional<gradsync::backend::MpiSession> session;
  if (std::getenv("GRADSYNC_TEST_STARTS_MPI") == nullptr) session.emplace();
  doctest::Context context(argc, argv);
  context.setOption("minimal", true);
  context.setOption("no-colors", true);
  const bool passed = context.run() == 0 && cases_run > 0;
  // launch.sh counts these lines, since a job that has lost a rank has no useful exit status.
  std::cout << (passed ? "this rank passed\n" : "this rank FAILED\n") << std::flush;
  // Ranks that saw a timeout leave without MPI_Finalize, and the launcher is told to let them. A
  // rank that did not see it would wait there for ever.
  alarm(10);
  return passed ? 0 : 1;
}
