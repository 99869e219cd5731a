// A device whose memory is the host's. An operator runs the CPU's kernel on that memory, after CUDA's checks that its
// tensors and its generator are on one device.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

using at::Tensor;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
int64_t mixed_calls = 0;

void require_one_device(bool holds, const std::string& op, const std::string& argument) {
  mixed_calls += !holds;
  TORCH_CHECK(holds, "Expected all tensors to be on the same device, but ", argument, " of ", op, " is on the CPU");
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  // Autograd orders its work with events. Here each call has ended when it returns.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// As on CUDA, a seed gives other numbers than it does on the CPU.
struct Generator : c10::GeneratorImpl {
  static constexpr uint64_t kSalt = 0x9e3779b9;
  at::Generator host = at::detail::createCPUGenerator();

  Generator() : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ kSalt); }
  uint64_t current_seed() const override { return host.current_seed() ^ kSalt; }
  uint64_t seed() override { return host.seed() ^ kSalt; }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.get_state().getIntrusivePtr(); }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator;
    copy->host = host.clone();
    return copy;
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
};

// The same memory, as a storage of either device.
c10::Storage lend(const c10::Storage& owner, c10::Device device) {
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::DataPtr data(owner.mutable_data(), new c10::Storage(owner), release, device);
  return {c10::Storage::use_byte_size_t(), owner.nbytes(), std::move(data), c10::GetAllocator(device.type()), true};
}

Tensor laid_out_like(const Tensor& model, c10::Storage storage) {
  c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1);
  if (model._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// The operands of one call, each with the CPU tensor that stands in for it.
struct Operands {
  std::vector<std::pair<Tensor, Tensor>> pairs;

  Tensor to_host(const Tensor& tensor) {
    c10::Storage storage;
    for (auto& [own, host] : pairs) {
      if (own.is_same(tensor)) return host;
      if (own.is_alias_of(tensor)) storage = host.storage();
    }
    pairs.emplace_back(tensor, laid_out_like(tensor, storage ? storage : lend(tensor.storage(), at::kCPU)));
    return pairs.back().second;
  }

  void follow_resizes() {
    for (auto& [own, host] : pairs) {
      auto* impl = own.unsafeGetTensorImpl();
      if (host.storage().data() != own.storage().data()) impl->set_storage_keep_dtype(lend(host.storage(), kDevice));
      if (own.sizes() != host.sizes() || own.strides() != host.strides() ||
          own.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  Tensor to_device(const Tensor& result) const {
    for (auto& [own, host] : pairs)
      if (host.is_same(result)) return own;
    for (auto& [own, host] : pairs)
      if (host.is_alias_of(result)) return laid_out_like(result, own.storage());
    return laid_out_like(result, lend(result.storage(), kDevice));
  }
};

template <class Change>
void map_tensors(c10::IValue& value, Change change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isList()) {
    auto items = value.toList().copy();
    for (size_t n = 0; n < items.size(); n++) {
      c10::IValue item = items.get(n);
      map_tensors(item, change);
      items.set(n, item);
    }
    value = items;
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& parameters = op.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  Operands operands;
  for (size_t n = 0; n < parameters.size(); n++) {
    auto& value = (*stack)[first + n];
    const auto& parameter = parameters[n].name();
    const bool indexes = parameter == "indices" && name.find("index") != std::string::npos;
    const bool is_written = parameters[n].alias_info() && parameters[n].alias_info()->isWrite();
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.is_cpu()) return operands.to_host(tensor);
      // CUDA reads numbers and indices from the CPU.
      require_one_device(!is_written && (tensor.dim() == 0 || indexes), name, parameter);
      return tensor;
    });
    if (value.isDevice()) value = c10::Device(at::kCPU);
    if (value.isGenerator()) {
      require_one_device(value.toGenerator().device() == kDevice, name, parameter);
      value = value.toGenerator().get<Generator>()->host;
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  operands.follow_resizes();
  for (size_t n = first; n < stack->size(); n++)
    map_tensors((*stack)[n], [&](const Tensor& result) { return operands.to_device(result); });
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  Operands operands;
  operands.to_host(target).copy_(operands.to_host(source));
  return target;
}

Tensor& set_storage_at(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef size,
                       at::IntArrayRef stride) {
  require_one_device(storage.device() == kDevice, "aten::set_", "source");
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.size() == size.size() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage) {
  return set_storage_at(tensor, storage, 0, {static_cast<int64_t>(storage.nbytes() / tensor.itemsize())}, {});
}

const bool registered = [] {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(second_device, library) {
  library.def("mixed_calls", [] { return mixed_calls; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", &copy_from);
  library.impl("set_.source_Storage", &set_storage);
  library.impl("set_.source_Storage_storage_offset", &set_storage_at);
  // For a device that torch does not know, these would not reach the fallback: they would raise, take another formula
  // than the CPU's, or check their devices uncounted.
  std::vector<std::string> names = {"convolution", "convolution_backward"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = *dispatcher.findOp(name);
    const bool is_generic = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
                            op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
    if (name.getNamespace() == "aten" && is_generic && op.hasKernelForDispatchKey(c10::DispatchKey::CPU))
      names.push_back(c10::toString(name));
  }
  for (const auto& name : names)
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// The CPU's copy resolves these bits. Resolving them first would take a copy, and so never end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
