// One op with its arguments: which it reads and writes, and whether C++ can handle them.
#pragma once

#include <ATen/Context.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/record_function.h>

#include <cstring>
#include <list>

#include "deferred.h"
#include "statistics.h"

// Declared here, since its header would double the build time.
namespace torch::jit {
pybind11::object toPyObject(c10::IValue);
}

namespace nandbg {

inline py::handle dtype_object(at::ScalarType dtype) {
  return reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype));
}

inline py::object to_python(const c10::IValue& value) { return torch::jit::toPyObject(value); }

inline py::list to_python(c10::ArrayRef<c10::IValue> values) {
  py::list list;
  for (const c10::IValue& value : values) list.append(to_python(value));
  return list;
}

// From callbacks.py's NativeOp.
inline const Op* define_op(const c10::OperatorName& name) {
  const py::object native = state->python.attr("op")(name.name, name.overload_name);
  if (native.is_none()) return nullptr;
  const py::object op = native.attr("op");
  const auto positions = [](const py::object& list) {
    const auto all = list.cast<std::vector<int16_t>>();
    return Op::Positions(all.begin(), all.end());
  };
  const auto position = [](const py::object& one) { return one.is_none() ? -1 : one.cast<int>(); };
  c10::DispatchKeySet autocast;
  for (const auto& key : native.attr("autocast").cast<std::vector<std::string>>()) {
    autocast = autocast.add(c10::parseDispatchKey(key));
  }
  uint64_t tape_reads = 0;  // none of torch's own ops has 64 arguments
  for (const int at : positions(op.attr("tape_reads"))) tape_reads |= uint64_t{at < 64} << at % 64;
  return new Op{
      .effect = Effect(native.attr("effect").cast<int>()),
      .is_builtin = name.name.starts_with("aten::"),
      .per_item = op.attr("per_item").cast<bool>(),
      .risky_in_place = op.attr("risky_in_place").cast<bool>(),
      .only_picks = op.attr("only_picks").cast<bool>(),
      .is_lift = name.name == "aten::lift_fresh",
      .is_set = name.name == "aten::set_",
      .is_marker = op.attr("is_marker").cast<bool>(),
      .is_index_put = op.attr("is_index_put").cast<bool>(),
      .draws = op.attr("draws").cast<bool>(),
      .asserts = op.attr("asserts").cast<bool>(),
      .gives_a_number = native.attr("gives_a_number").cast<bool>(),
      .returns_what_it_writes = native.attr("returns_what_it_writes").cast<bool>(),
      .tape_reads = tape_reads,
      .cut = Cut(op.attr("cut").cast<int>()),
      .reach = Reach(op.attr("reach").cast<int>()),
      .scaling = Scaling(op.attr("scaling").cast<int>()),
      .source = position(op.attr("source")),
      .writes_if = position(op.attr("writes_if")),
      .non_blocking = position(op.attr("non_blocking")),
      .pole = position(native.attr("pole")),
      .argument_count = py::len(op.attr("arguments")),
      .autocast = autocast,
      .reads = positions(op.attr("reads")),
      .writes = positions(op.attr("writes")),
      .fresh = positions(op.attr("fresh")),
      .dtypes = positions(native.attr("dtypes")),
      .number = native.attr("number").cast<int>(),
      .python = op.inc_ref(),
      .name = name.name};
}

[[gnu::cold, gnu::noinline]] inline const Op* learn_op(const at::RecordFunction& function) {
  const auto schema_name = function.operator_name();
  const Op* const op = schema_name ? with_python([&] { return define_op(*schema_name); }) : nullptr;
  const Lock lock(state->mutex);
  return op ? state->ops[function.name()] = op : nullptr;
}

// Null for a range that is only named, such as the autograd engine's.
inline const Op* find_op(const at::RecordFunction& function) {
  if (function.inputs().empty() && !function.num_outputs()) return nullptr;
  const char* const name = function.name();
  {
    const Lock lock(state->mutex);
    if (const auto found = state->ops.find(name); found != state->ops.end()) {
      const Op* const op = found->second;
      if (op->is_builtin || op->name == name) return op;  // a custom op can be deleted
    }
  }
  return learn_op(function);
}

// Dense, in memory, and of a dtype that `scan` knows.
inline bool is_ordinary(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet odd(
      {c10::DispatchKey::Python, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor,
       c10::DispatchKey::Functionalize, c10::DispatchKey::NestedTensor});
  const c10::DispatchKeySet keys = tensor.key_set();
  if (!keys.has(c10::DispatchKey::Dense) || keys.has_any(odd) || tensor.is_meta()) [[unlikely]]
    return false;
  const c10::Storage& storage = storage_of(tensor);
  if (!storage || !(tensor.is_cpu() || tensor.has_storage())) return false;
  if (!storage.data() && tensor.numel()) return false;
  if (!is_deferred(tensor)) [[likely]]
    return row_adder(tensor.scalar_type());
  // Integers are not measured there, and attention's kernels return unsigned ones.
  return !tensor.is_complex() &&
         (row_adder(tensor.scalar_type()) || at::isIntegralType(tensor.scalar_type(), true));
}

// Null unless it is a plain sparse tensor in coordinate format.
inline const at::SparseTensorImpl* as_sparse(const at::Tensor& tensor) {
  const bool is_plain = tensor.is_sparse() && !tensor.key_set().has(c10::DispatchKey::Python);
  return is_plain ? dynamic_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl()) : nullptr;
}

// A tensor among an op's arguments or results.
struct Argument {
  // Borrowed from the call's arguments or results, to save counting references.
  const at::Tensor* borrowed;
  int position;   // in the schema
  int item;       // in a foreach op's lists, or -1
  int index = 0;  // among its item's outputs
  const at::Tensor* values = borrowed;
  uint64_t writer = 0;  // of an operand
  // Only if its storage is marked.
  SharedLabel label{};
  bool is_mixed = false;
  std::optional<Stats> before{};  // as the op found it, unless that only picks from it

  const at::Tensor& tensor() const { return *borrowed; }
  const at::Tensor& dense() const { return *values; }
};
using Reads = c10::SmallVector<const Argument*, 4>;

// These layers unwrap or cast, and then call the op again on plain tensors.
constexpr c10::DispatchKeySet kWrapping(
    {c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
     c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
     c10::DispatchKey::FuncTorchDynamicLayerBackMode, c10::DispatchKey::FuncTorchGradWrapper,
     c10::DispatchKey::Batched});

// Who records an op: this code, the Python recorder, or nobody, since its inner ops will be.
enum class Handling { here, python, inner_ops };

// The op that a thread is in. It is reused, to save allocations.
struct Call {
  const Op* op = nullptr;
  Site site;
  bool has_sparse = false;
  std::vector<c10::IValue> args;
  std::vector<Argument> read, written;
  at::Tensor overwritten;  // a copy of a small operand, in case it has to explain a birth
  at::Tensor touched;      // what it wrote of a large tensor, if that was little
  std::list<at::Tensor> sparse_values;

  Handling start(
      const Op& started, c10::ArrayRef<const c10::IValue> inputs,
      c10::impl::LocalDispatchKeySet local) {
    op = &started;
    c10::DispatchKeySet keys = local.included_;
    bool is_meta = false, are_ordinary = true;
    has_sparse = false;
    for (const c10::IValue& input : inputs) {
      for_tensors(input, [&](const at::Tensor& tensor, int) {
        keys = keys | tensor.key_set();
        is_meta |= tensor.is_meta();
        if (op->effect == Effect::view || is_ordinary(tensor)) [[likely]]
          return;
        const auto* sparse = as_sparse(tensor);
        are_ordinary &= has_sparse = sparse && is_ordinary(sparse->values());
      });
    }
    if (is_meta || (keys - local.excluded_).has_any(kWrapping | op->autocast))
      return Handling::inner_ops;
    // Before a view that its schema does not declare, these layers copy the tensor.
    constexpr c10::DispatchKeySet lazy({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
    if (op->effect == Effect::view)
      return !op->fresh.empty() && keys.has_any(lazy) ? Handling::inner_ops : Handling::here;

    args.clear();
    for (const c10::IValue& input : inputs) args.push_back(input);
    for (const int position : op->reads) collect(args[position], position, read);
    if (op->writes_if < 0 || args[op->writes_if].toBool()) {
      for (const int position : op->writes) collect(args[position], position, written);
    }
    return are_ordinary ? Handling::here : Handling::python;
  }

  // New tensors come before mutated ones.
  void add_results(c10::ArrayRef<c10::IValue> results) {
    const size_t mutated = written.size();
    for (Argument& one : written) find_values(one);  // the op may have given it new ones
    for (const int position : op->fresh) collect(results.at(position), -1, written);
    if (op->per_item || (mutated && mutated < written.size())) [[unlikely]]
      put_in_order(mutated);
  }

  [[gnu::noinline]] void put_in_order(size_t mutated) {
    std::rotate(written.begin(), written.begin() + mutated, written.end());
    if (!op->per_item) return;
    const auto by_item = [](const Argument& a, const Argument& b) { return a.item < b.item; };
    std::stable_sort(written.begin(), written.end(), by_item);
    for (size_t i = 1; i < written.size(); ++i) {
      if (written[i].item == written[i - 1].item) written[i].index = written[i - 1].index + 1;
    }
  }

  // What is measured for an output. A copy from a device may not have reached the host yet.
  const at::Tensor& scanned_for(const Argument& output) const {
    if (op->source >= 0) [[unlikely]]
      return args[op->source].toTensor();
    if (touched.defined()) [[unlikely]]
      return touched;
    const bool is_late = op->non_blocking >= 0 && args[op->non_blocking].toBool() &&
                         output.dense().is_cpu() && read.size() == 1 && !read[0].dense().is_cpu();
    return is_late ? read[0].dense() : output.dense();
  }

  bool writes_its_view() const { return op->source < 0 && !touched.defined(); }

  bool writes_all_of(const Argument& output) const {
    return writes_its_view() && covers_storage(output.dense());
  }

  bool may_touch_little() const {
    if (op->reach == Reach::all || (op->reach == Reach::sparse_rows && !has_sparse)) return false;
    const at::Tensor& destination = args[0].toTensor();
    return !destination.is_sparse() && destination.numel() > kLargeDestination &&
           !is_deferred(destination);
  }

  bool only_picks_from(const Argument& operand) const {
    return operand.position == 0 && (op->only_picks || may_touch_little());
  }

  bool is_read(const Argument& mutated) const {
    return std::find(op->reads.begin(), op->reads.end(), mutated.position) != op->reads.end();
  }

  // The operands of one item of a foreach op, or all of them for -1.
  [[gnu::noinline]] Reads reads_of(int item) const {
    Reads selected;
    for (size_t first = 0; first < read.size();) {
      const bool is_listed = item >= 0 && read[first].item >= 0;
      const size_t count = is_listed ? args[read[first].position].toListRef().size() : 1;
      const size_t chosen = first + (is_listed ? item : 0);
      if (chosen < std::min(first + count, read.size())) selected.push_back(&read[chosen]);
      first += count;
    }
    return selected;
  }

  // 1 if a Python number among its arguments is NaN, and 2 if one is infinite.
  int non_finite_numbers() const {
    int kinds = 0;
    for (const c10::IValue& value : args) {
      const auto number = number_in(value);
      if (number && number->isFloatingPoint())
        kinds |= std::isnan(number->toDouble()) | std::isinf(number->toDouble()) << 1;
    }
    return kinds;
  }

  static std::optional<c10::Scalar> number_in(const c10::IValue& value) {
    if (value.isDouble() || value.isInt() || value.isBool()) return value.toScalar();
    if (!value.isTensor() || !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
      return std::nullopt;
    switch (const at::Tensor& tensor = value.toTensor(); tensor.scalar_type()) {
      case at::kDouble: return *tensor.const_data_ptr<double>();
      case at::kLong: return *tensor.const_data_ptr<int64_t>();
      case at::kBool: return *tensor.const_data_ptr<bool>();
      default: return std::nullopt;
    }
  }

  py::list python_arguments() const {
    py::list list = to_python(c10::ArrayRef(args));
    for (const int position : op->dtypes) {
      if (args[position].isInt()) list[position] = dtype_object(args[position].toScalarType());
    }
    return list;
  }

  void clear() {
    args.clear(), read.clear(), written.clear();
    if (!sparse_values.empty()) [[unlikely]]
      sparse_values.clear();
    overwritten.reset(), touched.reset();
  }

  // A Python number arrives wrapped in a tensor, and is not one.
  template <class Visit>
  static void for_tensors(const c10::IValue& value, Visit visit) {
    const auto visit_one = [&](const c10::IValue& one, int item) {
      if (!one.isTensor()) return;
      const at::Tensor& tensor = one.toTensor();
      if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number())
        visit(tensor, item);
    };
    if (!value.isList()) [[likely]]
      return visit_one(value, -1);
    int item = 0;
    for (const c10::IValue& one : value.toListRef()) visit_one(one, item++);
  }

 private:
  void collect(const c10::IValue& value, int position, std::vector<Argument>& into) {
    for_tensors(value, [&](const at::Tensor& tensor, int item) {
      into.push_back({&tensor, position, op->per_item ? item : -1});
      find_values(into.back());
    });
  }

  void find_values(Argument& argument) {
    if (argument.tensor().is_sparse()) [[unlikely]]
      find_sparse_values(argument);
  }

  [[gnu::noinline]] void find_sparse_values(Argument& argument) {
    if (const auto* sparse = as_sparse(argument.tensor()))
      argument.values = &sparse_values.emplace_back(sparse->values()), has_sparse = true;
  }
};

}  // namespace nandbg
