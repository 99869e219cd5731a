// Even a fake CUDA tensor needs a device guard, and autograd needs events and a torch that was built for the device.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

struct Guard : c10::impl::DeviceGuardImplInterface {
  const c10::Device card{c10::kCUDA, 0};
  const c10::Stream stream{c10::Stream::DEFAULT, card};

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return card; }
  c10::Device exchangeDevice(c10::Device) const override { return card; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override { return stream; }
  c10::Stream getDefaultStream(c10::Device) const override { return stream; }
  c10::Stream exchangeStream(c10::Stream) const override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

bool is_pretending = false;

struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return is_pretending; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return false; }
};
static_assert(sizeof(Hooks) == sizeof(void*));

}  // namespace

extern "C" void pretend(bool starts) {
  static const auto* pretended = new Guard;
  auto& guard = c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)];
  static const auto* real = guard.load();
  guard.store(starts || real == nullptr ? pretended : real);
  // torch makes its hooks once and looks for no others, so their table of methods is replaced in place.
  void* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  static void* const real_methods = *static_cast<void**>(hooks);
  if (starts || real == nullptr) {
    new (hooks) Hooks;
  } else {
    *static_cast<void**>(hooks) = real_methods;
  }
  is_pretending = starts;
}
