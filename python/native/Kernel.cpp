// Calling a kernel by the names of its parameters.
#include "python/native/Bindings.h"
#include "python/native/Call.h"
#include "treadle/runtime.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

namespace treadle::python {
namespace {

/// Sets `objects` to what was given for each parameter, or None.
void arrange(const Kernel &kernel, const nb::tuple &positional, const nb::dict &named,
             ScratchVector<nb::handle> &objects) {
  objects.assign(kernel.parameters().size(), nb::none());
  if (positional.size() > objects.size())
    refuse("'{}' takes {} arguments, but {} were given", kernel.name(), objects.size(),
           positional.size());
  for (size_t index = 0; index < positional.size(); ++index)
    objects[index] = positional[index];
  for (auto [key, value] : named) {
    auto name = nb::cast<std::string_view>(key);
    size_t index = kernel.indexOf(name).value();
    if (index < positional.size())
      refuse("'{}' was given both by position and by name", name);
    objects[index] = value;
  }
}

constexpr auto headNames = std::to_array<std::string_view>({"q", "q_rest", "k", "k_rest", "v"});

bool isCastByAutocast(const ParameterInfo &parameter) {
  return !parameter.written && sizeOf(parameter.dtypes.front()) == 2 &&
         std::ranges::count(headNames, parameter.name) != 0;
}

void autocastHeads(Call &call, std::span<const ParameterInfo> parameters,
                   std::span<const nb::handle> objects, std::span<Argument> values) {
  ScratchVector<nb::handle, headNames.size()> arrays;
  ScratchVector<Argument *, headNames.size()> heads;
  bool needsCast = false;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto *tensor = std::get_if<Tensor>(&values[index]);
    if (!tensor || !isCastByAutocast(parameters[index]))
      continue;
    needsCast |= tensor->dtype == DType::F32;
    arrays.push_back(objects[index]);
    heads.push_back(&values[index]);
  }
  if (needsCast)
    call.autocast(arrays, heads);
}

/// Gives the results as a list. True stands for an optional result that is to be allocated.
/// `keywords` holds stream, workspace, backend, target and check_values, then the spec.
nb::list callKernel(const Kernel &kernel, const nb::tuple &positional, const nb::dict &named,
                    const nb::tuple &keywords) {
  std::span<const ParameterInfo> parameters = kernel.parameters();
  ScratchVector<nb::handle> objects;
  arrange(kernel, positional, named, objects);
  ScratchVector<Argument> values;
  values.resize(parameters.size());
  Call call(keywords[0], keywords[1]);
  call.choose({keywords[2], keywords[3], keywords[4]});
  for (size_t index = 0; index < parameters.size(); ++index) {
    const ParameterInfo &parameter = parameters[index];
    if (parameter.isTensor && (!parameter.result || !PyBool_Check(objects[index].ptr())))
      values[index] = call.argument(parameter.name, objects[index], parameter.written);
  }
  autocastHeads(call, parameters, objects, values);
  // After the tensors, which show whether a tracer needs its symbolic numbers kept.
  for (size_t index = 0; index < parameters.size(); ++index)
    if (const ParameterInfo &parameter = parameters[index]; !parameter.isTensor)
      values[index] = scalarOf(parameter.name, objects[index], parameter.dtypes.front());
  nb::list results;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (!parameters[index].result)
      continue;
    if (!std::holds_alternative<std::monostate>(values[index]))
      results.append(objects[index]);
    else if (!parameters[index].optional || objects[index].ptr() == Py_True)
      results.append(call.allocate(parameters[index].name,
                                   kernel.resultShape(index, values).value(), values[index]));
  }
  call.run(kernel, keywords[5], values);
  return results;
}

/// The shape and dtype of a result, for tracers. Arrays are given as Views with no memory.
nb::tuple describeResult(const Kernel &kernel, std::string_view result, const nb::dict &views) {
  std::vector<Argument> values(kernel.parameters().size());
  Call call;
  for (auto [key, value] : views) {
    auto name = nb::cast<std::string_view>(key);
    const size_t index = kernel.indexOf(name).value();
    if (!nb::isinstance<View>(value))
      values[index] = call.argument(name, value);
    else if (kernel.parameters()[index].isTensor)
      values[index] = nb::cast<const View &>(value).tensor;
    else
      values[index] = int64_t{1}; // An integer in a tensor. No shape depends on a scalar.
  }
  Tensor tensor = kernel.resultShape(kernel.indexOf(result).value(), values).value();
  return nb::make_tuple(shapeOf(tensor), nameOf(tensor.dtype));
}

using Lists = std::map<std::string, std::vector<int64_t>>;

void makeWorkload(Workload *workload, std::optional<int> device, std::optional<std::string> target,
                  int sms, std::optional<std::string> backend, Lists traits, Lists largestShapes) {
  new (workload) Workload{device,
                          std::move(target).value_or(""),
                          sms,
                          backend ? std::optional(parseBackend(*backend).value()) : std::nullopt,
                          std::move(traits),
                          std::move(largestShapes)};
}

} // namespace

void bindKernel(nb::module_ &module) {
  nb::class_<ParameterInfo>(module, "Parameter")
      .def_ro("name", &ParameterInfo::name)
      .def_ro("is_tensor", &ParameterInfo::isTensor)
      .def_prop_ro("dtype", [](const ParameterInfo &self) { return nameOf(self.dtypes.front()); })
      .def_ro("optional", &ParameterInfo::optional)
      .def_ro("written", &ParameterInfo::written)
      .def_ro("result", &ParameterInfo::result)
      .def_prop_ro("is_cast_by_autocast", isCastByAutocast);

  nb::class_<Workload>(module, "Workload")
      .def("__init__", makeWorkload, nb::arg().none(), nb::arg().none(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg());

  nb::class_<Kernel>(module, "Kernel", nb::is_weak_referenceable())
      .def_prop_ro("name", &Kernel::name)
      .def("parameters",
           [](const Kernel &kernel) {
             return std::vector(kernel.parameters().begin(), kernel.parameters().end());
           })
      .def("describe_result", describeResult)
      .def("check_support",
           [](const Kernel &kernel, const Workload &workload) {
             withoutGil([&] { return kernel.checkSupport(workload); });
           })
      .def("prepare_all",
           [](const Kernel &kernel, const Workload &workload) {
             withoutGil([&] { return kernel.prepareAll(workload); });
           })
      .def("workspace_bound",
           [](const Kernel &kernel, const Workload &workload) {
             return withoutGil([&] { return kernel.workspaceBound(workload); });
           })
      .def("call", [](const Kernel &kernel, const nb::tuple &positional, const nb::dict &named,
                      const nb::tuple &keywords) {
        return unlessDispatched([&] { return callKernel(kernel, positional, named, keywords); });
      });

  module.def("load_bundle", [](const std::string &path) {
    Bundle bundle = withoutGil([&] { return Bundle::load(path); });
    return std::vector(bundle.kernels().begin(), bundle.kernels().end());
  });
  module.def("rehearse", rehearse);
  module.def("rehearsing", isRehearsing);
  module.def(
      "check_options",
      [](nb::handle backend, nb::handle target) { Choices(backend, target, nb::none()); },
      nb::arg().none(), nb::arg().none());

  nb::class_<View>(module, "View").def_rw("writable", &View::writable);
  module.def("view_of_capsule", viewOfCapsule);
  module.def("view_of_host_memory", [](std::string_view name, uintptr_t address,
                                       std::string_view dtype, const std::vector<int64_t> &shape,
                                       const std::vector<int64_t> &strides, bool writable) {
    return viewOfHostMemory(name, address, dtype, shape, strides, writable);
  });
}

} // namespace treadle::python
