// Runs each operator as one kernel on the current stream. When the simulator gets to that kernel,
// PyTorch's CPU kernel works on the bytes that stand for the device's memory.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "device.hpp"
#include "sim/kernel.hpp"

namespace sim::accelerator {
namespace {

using c10::OperatorHandle;
using torch::jit::Stack;
using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

bool on_device(const at::Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

c10::IValue map_tensors(const c10::IValue& value, const TensorMap& map) {
  if (value.isTensor()) return map(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    list.push_back(item.isTensor() ? map(item.toTensor()) : item);
  }
  return list;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  }
  return found;
}

/// The arguments for another backend's kernel.
Stack moved(Stack stack, at::DeviceType type, const TensorMap& map) {
  for (c10::IValue& value : stack) {
    value = value.isDevice() ? at::Device(type) : map_tensors(value, map);
  }
  return stack;
}

/// Whichever thread gets here may have autograd, autocast or a Python mode on.
struct BelowAutograd : c10::impl::ForceDispatchKeyGuard {
  BelowAutograd()
      : ForceDispatchKeyGuard(
            c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set) {}
};

Stack call_kernel(const OperatorHandle& op, Stack stack,
                  c10::DispatchKey key = c10::DispatchKey::CPU) {
  op.redispatchBoxed(c10::DispatchKeySet(key), &stack);
  return stack;
}

/// A tensor that a queued kernel uses. As on a GPU, the kernel does not keep it alive.
class Operand {
 public:
  explicit Operand(const at::Tensor& tensor, bool reads = true, bool writes = false)
      : on_device_(on_device(tensor)), reads_(reads), writes_(writes) {
    if (!tensor.defined()) return;
    if (!on_device_) {
      // Never the caller's object: dropping one that Python owns takes the interpreter's lock,
      // whose holder may be waiting for the simulator's.
      host_ = writes ? tensor.tensor_data() : tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        host_.unsafeGetTensorImpl()->set_wrapped_number(true);
      }
      return;
    }
    data_ = tensor.const_data_ptr();
    sizes_ = tensor.sizes();
    strides_ = tensor.strides();
    type_ = tensor.scalar_type();
    conjugated_ = tensor.is_conj();
    negated_ = tensor.is_neg();
    bytes_ = at::detail::computeStorageNbytes(sizes_, strides_, tensor.itemsize());
  }

  /// Within the kernel.
  void note_access() const {
    if (on_device_ && reads_) note(data_, bytes_, false);
    if (on_device_ && writes_) note(data_, bytes_, true);
  }

  /// Within the kernel: a CPU tensor over the device's memory.
  [[nodiscard]] at::Tensor open() const {
    if (!on_device_) return host_;
    return over(bytes_ == 0 ? nullptr : touch(data_, bytes_, 1, writes_));
  }

  /// Waits for the current stream, and returns the values.
  [[nodiscard]] at::Tensor download() const {
    const at::Tensor memory = at::empty({static_cast<std::int64_t>(bytes_)}, at::kByte);
    check(cudaMemcpyAsync(memory.data_ptr(), data_, bytes_, cudaMemcpyDeviceToHost,
                          current_stream()));
    return over(memory.data_ptr()).clone();
  }

 private:
  [[nodiscard]] at::Tensor over(void* memory) const {
    at::Tensor tensor = bytes_ == 0 ? at::empty_strided(sizes_, strides_, type_)
                                    : at::from_blob(memory, sizes_, strides_, type_);
    tensor._set_conj(conjugated_);
    tensor._set_neg(negated_);
    return tensor;
  }

  bool on_device_;
  bool reads_;
  bool writes_;
  bool conjugated_ = false;
  bool negated_ = false;
  at::Tensor host_;
  const void* data_ = nullptr;
  std::size_t bytes_ = 0;
  at::DimVector sizes_;
  at::DimVector strides_;
  at::ScalarType type_ = at::kByte;
};

bool is_written(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  // Its schema does not say that it updates them.
  if (schema.name() == "aten::native_batch_norm") return argument.name().starts_with("running_");
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_read(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  const std::string& name = schema.name();
  const bool overwrites = name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_" ||
                          name == "aten::_foreach_copy_";
  return !argument.is_out() && !(overwrites && argument.name() == "self");
}

bool takes_generator(const c10::Argument& argument) { return argument.name() == "generator"; }

/// `results` holds the tensors that are to get each result that is not an argument.
void queue_kernel(const OperatorHandle& op, const Stack& arguments, const Stack& results) {
  const c10::FunctionSchema& schema = op.schema();
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    for (const at::Tensor& tensor : tensors_in(arguments[i])) {
      inputs.emplace_back(tensor, is_read(schema, argument), is_written(schema, argument));
    }
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (schema.returns()[i].alias_info() != nullptr) continue;
    for (const at::Tensor& tensor : tensors_in(results[i]))
      outputs.emplace_back(tensor, false, true);
  }
  const Stack rest = moved(arguments, at::kCPU, [](const at::Tensor&) { return at::Tensor(); });

  const auto compute = [=, &schema](std::uint64_t seed) {
    const BelowAutograd below;
    auto input = inputs.begin();
    Stack stack = moved(rest, at::kCPU, [&](const at::Tensor&) { return input++->open(); });
    for (std::size_t i = 0; i < stack.size(); ++i) {
      if (takes_generator(schema.arguments()[i])) stack[i] = at::detail::createCPUGenerator(seed);
    }
    stack = call_kernel(op, std::move(stack));
    auto output = outputs.begin();
    for (std::size_t i = 0; i < stack.size(); ++i) {
      if (schema.returns()[i].alias_info() != nullptr) continue;
      for (const at::Tensor& values : tensors_in(stack[i])) {
        if (const at::Tensor to = output++->open(); to.defined()) to.copy_(values);
      }
    }
  };
  const auto kernel = [=, &schema](std::uint64_t seed) {
    // Any thread may get here, and MKL keeps the limit of `torch.set_num_threads` per thread.
    at::internal::lazy_init_num_threads();
    for (const Operand& operand : inputs) operand.note_access();
    for (const Operand& operand : outputs) operand.note_access();
    try {
      if (!sizes_only()) compute(seed);
    } catch (const c10::Error& error) {
      fault(schema.name() + " fails: " + error.what_without_backtrace());
    }
  };
  check(launch_operator(current_stream(), schema.name().c_str(),
                        std::ranges::any_of(schema.arguments(), takes_generator), kernel));
}

/// Gives the caller's tensors the shapes that a run on `stand_ins` has left or returned.
Stack shape_results(const OperatorHandle& op, const Stack& arguments, const Stack& stand_ins,
                    Stack results) {
  const c10::FunctionSchema& schema = op.schema();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema, schema.arguments()[i])) continue;
    const std::vector<at::Tensor> theirs = tensors_in(stand_ins[i]);
    auto other = theirs.begin();
    for (const at::Tensor& tensor : tensors_in(arguments[i])) {
      if (tensor.defined() && tensor.sizes() != other->sizes()) tensor.resize_(other->sizes());
      ++other;
    }
  }
  results.resize(schema.returns().size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    if (alias == nullptr) {
      results[i] = map_tensors(results[i], [](const at::Tensor& like) {
        return like.defined() ? at::empty_like(like, like.options().device(device_type)) : like;
      });
      continue;
    }
    const auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
      return argument.alias_info() != nullptr && *argument.alias_info() == *alias;
    });
    results[i] = arguments.at(static_cast<std::size_t>(same - schema.arguments().begin()));
  }
  return results;
}

/// The results, not yet computed. If their shapes are not known, a run on zeros gives them.
Stack make_results(const OperatorHandle& op, const Stack& arguments) {
  const c10::FunctionSchema& schema = op.schema();
  bool known = std::ranges::all_of(schema.returns(), &c10::Argument::alias_info);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!schema.arguments()[i].is_out()) continue;
    for (const at::Tensor& out : tensors_in(arguments[i])) known = known && out.numel() > 0;
  }
  if (known) return shape_results(op, arguments, arguments, {});

  const bool meta = is_sizes_only() && op.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta);
  const at::DeviceType type = meta ? at::kMeta : at::kCPU;
  const Stack zeros = moved(arguments, type, [&](const at::Tensor& like) {
    return on_device(like) ? at::zeros_like(like, like.options().device(type)) : like;
  });
  return shape_results(
      op, arguments, zeros,
      call_kernel(op, zeros, meta ? c10::DispatchKey::Meta : c10::DispatchKey::CPU));
}

/// For an operator whose result the host needs: a number, or a shape that depends on the values.
Stack run_on_host(const OperatorHandle& op, const Stack& arguments) {
  const Stack copies = moved(arguments, at::kCPU, [](const at::Tensor& tensor) {
    return on_device(tensor) ? Operand(tensor).download() : tensor;
  });
  const Stack values = call_kernel(op, copies);
  Stack results = shape_results(op, arguments, copies, values);
  const std::vector<at::Tensor> from = tensors_in(values);
  auto next = from.begin();
  for (const at::Tensor& to : tensors_in(results)) to.copy_(*next++, /*non_blocking=*/true);
  return results;
}

bool host_needs_result(const OperatorHandle& op) {
  // Indexing has turned masks into indices by now.
  if (op.hasTag(at::Tag::dynamic_output_shape)) return op.schema().name() != "aten::index";
  return std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
    return result.type()->kind() != c10::TensorType::Kind &&
           result.type()->kind() != c10::ListType::Kind;
  });
}

/// The one device that the tensors are on.
std::optional<at::Device> device_of(const OperatorHandle& op, const Stack& arguments) {
  const std::string& name = op.schema().name();
  const bool takes_host_tensors = name == "aten::copy_" || name.find("index") != std::string::npos;
  std::optional<at::Device> device;
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    if (!tensor.defined() || (tensor.is_cpu() && (tensor.dim() == 0 || takes_host_tensors)))
      continue;
    TORCH_CHECK(on_device(tensor) && tensor.device() == device.value_or(tensor.device()), name,
                " expected all tensors to be on one device, but one is on ", tensor.device());
    device = tensor.device();
  }
  return device;
}

Stack take_arguments(const OperatorHandle& op, Stack* stack) {
  return torch::jit::pop(*stack, op.schema().arguments().size());
}

/// For operators that touch no memory, such as views.
void run_cpu_kernel_as_it_is(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void run_operator(const OperatorHandle& op, Stack* stack) {
  const auto& returns = op.schema().returns();
  if (!returns.empty() && returns[0].alias_info() != nullptr &&
      !returns[0].alias_info()->isWrite()) {
    return run_cpu_kernel_as_it_is(op, stack);
  }
  const Stack arguments = take_arguments(op, stack);
  const c10::OptionalDeviceGuard on(device_of(op, arguments));
  const BelowAutograd below;
  const bool waits = host_needs_result(op);
  const Stack results = waits ? run_on_host(op, arguments) : make_results(op, arguments);
  if (!waits) queue_kernel(op, arguments, results);
  stack->insert(stack->end(), results.begin(), results.end());
}

/// As in CUDA, the host waits for a copy unless that is `non_blocking`, and to the host also
/// pinned.
void run_copy(const OperatorHandle& op, Stack* stack) {
  const Stack arguments = take_arguments(op, stack);
  const at::Tensor& to = arguments[0].toTensor();
  const at::Tensor& from = arguments[1].toTensor();
  stack->emplace_back(to);
  if (to.numel() == 0 || to.is_same(from)) return;
  const c10::OptionalDeviceGuard on(device_of(op, arguments));
  const BelowAutograd below;
  if (from._is_zerotensor()) {
    to.zero_();
  } else if (!on_device(to) && !(arguments[2].toBool() && to.is_pinned())) {
    to.copy_(Operand(from).download());
  } else {
    TORCH_CHECK(at::is_expandable_to(from.sizes(), to.sizes()), "copy_ cannot turn the shape ",
                from.sizes(), " into ", to.sizes());
    queue_kernel(op, arguments, {});
    if (!on_device(from) && !arguments[2].toBool()) check(cudaStreamSynchronize(current_stream()));
  }
}

constexpr c10::DispatchKeySet device_keys(c10::DispatchKey::PrivateUse1);

at::Tensor make_empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                      std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                      std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(sizes, c10::GetAllocator(device_type), device_keys,
                                   c10::dtype_or_default(type), format);
}

at::Tensor make_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                        std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(device_type),
                                           device_keys, c10::dtype_or_default(type));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the operator's signature
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == sizes && !format) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  const std::size_t bytes = at::detail::computeStorageNbytesContiguous(
      sizes, tensor.itemsize(), static_cast<std::size_t>(tensor.storage_offset()));
  if (bytes > tensor.storage().nbytes()) {
    at::detail::getPrivateUse1Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
  }
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

void record_tensor(at::Tensor& tensor, c10::Stream stream) {
  guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

template <c10::KernelFunction::BoxedKernelFunction* function>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(boxed<run_operator>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", make_empty);
  m.impl("empty_strided", make_strided);
  m.impl("resize_", resize);
  m.impl("record_stream", record_tensor);
  m.impl("copy_", boxed<run_copy>());
  // The CPU's dropout is made of other operators, one of which takes the device's seed.
  for (const char* name : {"set_.source_Storage", "set_.source_Storage_storage_offset",
                           "set_.source_Tensor", "is_set_to", "native_dropout"}) {
    m.impl(name, boxed<run_cpu_kernel_as_it_is>());
  }
  // Their kernels for any backend are missing, or make more launches than CUDA's.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "_foreach_copy_"}) {
    m.impl(name, boxed<run_operator>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at;
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
}

}  // namespace
}  // namespace sim::accelerator
