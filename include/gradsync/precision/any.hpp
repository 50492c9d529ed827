#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "gradsync/detail/util/settings.hpp"
#include "gradsync/precision/accumulation.hpp"

namespace gradsync {
namespace wire {

/// Any wire, chosen at run time.
class Any {
 public:
  Any() : Any(Plain{}) {}

  template <class W>
    requires(!std::same_as<W, Any> && Wire<W>)
  Any(W wire) : self_(std::make_unique<Model<W>>(std::move(wire))) {}

  [[nodiscard]] WireTraits traits() const { return self_->traits(); }
  [[nodiscard]] std::size_t scratch_bytes(const BucketShape& shape) const {
    return self_->scratch_bytes(shape);
  }
  void reduce(Exchange& exchange) { self_->reduce(exchange); }
  void accept(Device& device, Stream stream, Gate gate) { self_->accept(device, stream, gate); }
  [[nodiscard]] std::string settings() const { return self_->settings(); }
  [[nodiscard]] StateShape state_shape(const Parameter& parameter) const {
    return self_->state_shape(parameter);
  }
  void init_state(const Parameter& parameter, View state) const {
    self_->init_state(parameter, state);
  }

 private:
  struct Erased {
    virtual ~Erased() = default;
    virtual WireTraits traits() = 0;
    virtual std::size_t scratch_bytes(const BucketShape& shape) = 0;
    virtual void reduce(Exchange& exchange) = 0;
    virtual void accept(Device& device, Stream stream, Gate gate) = 0;
    virtual std::string settings() = 0;
    virtual StateShape state_shape(const Parameter& parameter) = 0;
    virtual void init_state(const Parameter& parameter, View state) = 0;
  };

  template <class W>
  struct Model final : Erased {
    explicit Model(W inner) : wire(std::move(inner)) {}
    WireTraits traits() override { return wire.traits(); }
    std::size_t scratch_bytes(const BucketShape& shape) override {
      return wire.scratch_bytes(shape);
    }
    void reduce(Exchange& exchange) override { wire.reduce(exchange); }
    void accept(Device& device, Stream stream, Gate gate) override {
      if constexpr (requires { wire.accept(device, stream, gate); })
        wire.accept(device, stream, gate);
    }
    std::string settings() override { return detail::settings_of(wire); }
    StateShape state_shape(const Parameter& parameter) override {
      if constexpr (requires { wire.state_shape(parameter); }) {
        return wire.state_shape(parameter);
      } else {
        return {};
      }
    }
    void init_state(const Parameter& parameter, View state) override {
      if constexpr (requires { wire.init_state(parameter, state); }) {
        wire.init_state(parameter, state);
      } else {
        static_assert(
            !requires {
              wire.state_shape(parameter);
              &W::init_state;
            }, "gradsync: a wire's init_state must take (const Parameter&, View)");
      }
    }
    W wire;
  };

  std::unique_ptr<Erased> self_;
};

static_assert(Wire<Any>);

}  // namespace wire

namespace precision {

/// Any precision policy, chosen at run time.
class Any {
 public:
  Any() : Any(Native<>{}) {}

  template <class P>
    requires(!std::same_as<P, Any> && PrecisionPolicy<P>)
  Any(P policy)
      : types_{policy.accumulation_type(DType::f32), policy.accumulation_type(DType::f64),
               policy.accumulation_type(DType::f16), policy.accumulation_type(DType::bf16)},
        wire(std::move(policy.wire)) {}

  [[nodiscard]] DType accumulation_type(DType dtype) const noexcept {
    return is_floating(dtype) ? types_[static_cast<std::size_t>(dtype)] : dtype;
  }

 private:
  std::array<DType, 4> types_;  // before `wire`, so that the policy is asked while it is whole

 public:
  gradsync::wire::Any wire;
};

static_assert(PrecisionPolicy<Any>);

}  // namespace precision
}  // namespace gradsync
