// The device as c10 sees it: its allocator, its streams and events, and its hooks.

#include "device.hpp"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "sim/sim.hpp"

namespace sim::accelerator {
namespace {

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = bytes == 0 ? nullptr : accelerator::allocate(bytes, current_stream());
    return {data, data, release, guard().getDevice()};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, current_stream()));
  }
};

/// Ordinary memory that is called pinned.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* const one = new PinnedAllocator();
    return *one;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(bytes);
    void* data = memory.get();
    const std::scoped_lock lock(mutex_);
    blocks_[data] = std::move(memory);
    return {data, data, give_back, at::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool holds(const void* data) {
    const std::scoped_lock lock(mutex_);
    return blocks_.contains(data);
  }

 private:
  static void give_back(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().blocks_.erase(data);
  }

  std::mutex mutex_;
  std::map<const void*, c10::DataPtr> blocks_;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return device_type; }

  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    int count = 0;
    (void)cudaGetDeviceCount(&count);
    return static_cast<c10::DeviceIndex>(count);
  }
  [[nodiscard]] c10::Device getDevice() const override {
    int index = 0;
    check(cudaGetDevice(&index));
    return {device_type, static_cast<c10::DeviceIndex>(index)};
  }
  void setDevice(c10::Device device) const override { check(cudaSetDevice(device.index())); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    (void)cudaSetDevice(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    const c10::DeviceGuard on({device_type, index});
    check(cudaDeviceSynchronize());
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    const c10::DeviceGuard on(device);
    return on_this_device(current(getDevice()));
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    const c10::DeviceGuard on(device);
    return on_this_device(0);
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool urgent) const override {
    const c10::DeviceGuard on(device);
    return on_this_device(id_of(pool_stream(urgent)));
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(current(stream.device()), stream.id()));
  }
  [[nodiscard]] void* getStreamNativeHandle(c10::Stream stream) const override {
    return stream_with(stream.id());
  }
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    void* event = nullptr;
    record(&event, stream, stream.device_index(), c10::EventFlag::PYTORCH_DEFAULT);
    const bool done = queryEvent(event);
    destroyEvent(event, stream.device_index());
    return done;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const c10::DeviceGuard on(stream.device());
    check(cudaStreamSynchronize(stream_with(stream.id())));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    // Like PyTorch's allocator, it ignores memory that is not its own.
    if (data.get() == nullptr || data.get_deleter() != release) return;
    const c10::DeviceGuard on(stream.device());
    record_stream(data.get(), stream_with(stream.id()));
  }

  // PyTorch 2.11 has neither of these two to override.
  // NOLINTBEGIN(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  [[nodiscard]] bool isStreamCapturing(const c10::Stream& stream) const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream_with(stream.id()), &status));
    return status != cudaStreamCaptureStatusNone;
  }
  void waitStream(const c10::Stream& then, const c10::Stream& first) const {
    void* event = nullptr;
    record(&event, first, first.device_index(), c10::EventFlag::PYTORCH_DEFAULT);
    block(event, then);
    destroyEvent(event, first.device_index());
  }
  // NOLINTEND(modernize-use-override,clang-diagnostic-inconsistent-missing-override)

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const c10::DeviceGuard on(stream.device());
    if (*event == nullptr) *event = make_event();
    check(cudaEventRecord(static_cast<cudaEvent_t>(*event), stream_with(stream.id())));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    const c10::DeviceGuard on(stream.device());
    check(cudaStreamWaitEvent(stream_with(stream.id()), static_cast<cudaEvent_t>(event), 0));
  }
  bool queryEvent(void* event) const override {
    if (event == nullptr) return true;
    const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(event));
    if (status != cudaErrorNotReady) check(status);
    return status == cudaSuccess;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) check(cudaEventSynchronize(static_cast<cudaEvent_t>(event)));
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<cudaEvent_t>(start),
                               static_cast<cudaEvent_t>(end)));
    return milliseconds;
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    if (event != nullptr) (void)cudaEventDestroy(static_cast<cudaEvent_t>(event));
  }

 private:
  static c10::StreamId& current(c10::Device device) {
    thread_local std::array<c10::StreamId, devices> ids{};
    return ids.at(static_cast<std::size_t>(device.index()));
  }

  [[nodiscard]] c10::Stream on_this_device(c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), id);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return guard().deviceCount(); }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override {
    return guard().getDevice().index();
  }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return guard().getDevice(); }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().holds(data);
  }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return &PinnedAllocator::instance();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    const c10::DeviceGuard on(storage.device());
    c10::DataPtr larger = storage.allocator()->allocate(bytes);
    storage.allocator()->copy_data(larger.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

SIM_EXPORT void sim_register_device() {
  c10::SetAllocator(device_type, new Allocator());
  const c10::impl::DeviceGuardImplRegistrar registrar(device_type, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
}

}  // namespace sim::accelerator
