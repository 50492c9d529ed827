#pragma once

// Python's side of DLPack: `__dlpack__`, and the capsules that it returns.

#include <nanobind/nanobind.h>

#include <concepts>
#include <gradsync/adapters/dlpack.hpp>
#include <string>

#ifndef DLPACK_MAJOR_VERSION
#error "gradsync_dlpack needs dlpack.h 1.0 or later; build.sh gets it"
#endif

namespace capsules {

namespace nb = nanobind;

template <class Managed>
inline constexpr const char* name_of =
    std::same_as<Managed, DLManagedTensor> ? "dltensor" : "dltensor_versioned";

/// The capsule of any array. It keeps the array's memory alive, and frees what it holds.
inline nb::object borrow(nb::handle array, const std::string& name) {
  if (!nb::hasattr(array, "__dlpack__")) {
    const std::string message = "the array of '" + name + "' has no __dlpack__ method.";
    throw nb::type_error(message.c_str());
  }
  try {
    return array.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return array.attr("__dlpack__")();  // a producer from before version 1 takes no max_version
}

template <class Managed>
Managed* contents(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, name_of<Managed>) == 0) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, name_of<Managed>));
}

/// Calls `use` with the tensor in a capsule of either kind.
template <class Use>
auto visit(const nb::object& capsule, Use use) {
  if (const auto* tensor = contents<DLManagedTensorVersioned>(capsule.ptr())) return use(*tensor);
  if (const auto* tensor = contents<DLManagedTensor>(capsule.ptr())) return use(*tensor);
  throw nb::type_error("__dlpack__ did not return an unused DLPack capsule.");
}

/// A capsule that owns `tensor` until a consumer takes it, which renames the capsule.
template <class Managed>
nb::object lend(Managed* tensor) {
  PyObject* capsule = PyCapsule_New(tensor, name_of<Managed>, [](PyObject* self) {
    if (auto* untaken = contents<Managed>(self)) untaken->deleter(untaken);
  });
  if (capsule == nullptr) {
    tensor->deleter(tensor);
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

}  // namespace capsules
