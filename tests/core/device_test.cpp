#include "support/small_model.hpp"

using namespace support;

namespace {

/// Has only the members that a device must have.
struct LeastDevice final : Device {
  [[nodiscard]] Memory memory() const noexcept override { return Memory::host; }
  Buffer allocate(std::size_t bytes) override { return host->allocate(bytes); }
  void transfer(std::span<const Transfer> transfers, Stream stream, Gate gate) override {
    host->transfer(transfers, stream, gate);
  }
  void sum_rows(View to, ConstView rows, double scale, Stream stream) override {
    host->sum_rows(to, rows, scale, stream);
  }
  void measure(std::span<const View> views, double scale, double* norm, Stream stream) override {
    host->measure(views, scale, norm, stream);
  }
  void order(Stream /*first*/, Stream /*then*/) override {}
  void hold(std::span<Owner> owners, Stream stream) override { host->hold(owners, stream); }
  void read(void* to, ConstView from, Stream stream) override { host->read(to, from, stream); }
  void write(View to, const void* from, Stream stream) override { host->write(to, from, stream); }

  Device* host = &host_device();
};

struct OnLeastDevice : Threads {
  static Device& device() {
    static LeastDevice one;
    return one;
  }
};

}  // namespace

TEST_CASE("a device needs quantize only for the int8 wire") {
  Reducer plain(letters(1), OnLeastDevice(), {}, one_each, precision::Native{wire::Bf16{}});
  give(plain, 0, 3);
  plain.finish();
  CHECK(value_of(plain, 0) == 3);

  Reducer int8(letters(1), OnLeastDevice(), {}, one_each, precision::Native{wire::Int8{}});
  expect_error<UsageError>([&] { plain_step(int8); }, {"int8", "quantize"});
}
