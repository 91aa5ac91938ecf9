// The callbacks around every op. A finite op on ordinary tensors is recorded here. Any other is
// handed whole to tracer/_recorder.py, which is also the reference for what this file does.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <exception>

#include "call.h"
#include "graph.h"
#include "statistics.h"

namespace nandbg {

constexpr int64_t kMaxInputScan = 1 << 22, kSmallOperand = 16384;
constexpr int kWorthMuting = 2;  // inner ops

// The op that this thread is in. The ops that it calls in turn are not recorded.
struct Thread {
  const at::RecordFunction* running = nullptr;
  const State* owner = nullptr;
  uint64_t next_sequence = 0;
  int exceptions = 0, inner_ops = 0;
  bool is_muted = false, is_hidden = false;
  Call call;
  Node node;
  bool needs_python = false;
  PyObject* earlier = nullptr;  // what Python kept of the operands that the op overwrites
};

inline Thread& this_thread() {
  static thread_local Thread* known = nullptr;  // a plain pointer needs no guard on each use
  if (known) return *known;
  static thread_local Thread thread;
  return *(known = &thread);
}

inline Site site_here(const Op& op, Node node) {
  const Stack stack = current_stack(state->module_call);
  const uint32_t module =
      !stack.module ? 0 : interned(state->modules, uintptr_t(stack.module), [&] {
        return state->python.attr("module_number")(py::handle(stack.module)).cast<uint32_t>();
      });
  const uint64_t key = mixed(mixed(stack.hash, &op), uint64_t{node.site} << 32 | module);
  return interned(state->sites, key, [&] {
    const auto site = state->python.attr("op_site")(op.number, module, node.site);
    const auto [id, in_node] = site.cast<std::pair<uint32_t, bool>>();
    return Site{id, in_node};
  });
}

// `op` is null for a tensor that is first seen as an operand.
inline uint32_t input_site(Site site, const Op* op) {
  return interned(state->input_sites, uint64_t{site.id} << 1 | bool(op), [&] {
    return state->python.attr("input_site")(site.id, op ? op->number : -1).cast<uint32_t>();
  });
}

inline uint32_t layout_of(const at::Tensor& tensor) {
  const at::Device device = tensor.device();
  uint64_t key = mixed(device_key(device) << 8 | int(tensor.scalar_type()), uint64_t{1} << 40);
  for (const int64_t size : tensor.sizes()) key = mixed(key + 1, uint64_t(size));
  return interned(state->layouts, key, [&] {
    const auto define = state->python.attr("layout");
    return define(tensor.sizes().vec(), dtype_object(tensor.scalar_type()), device)
        .cast<uint32_t>();
  });
}

// Call with the mutex held.
inline void set_writer(const at::Tensor& tensor, uint64_t record, bool whole, const Stats& stats) {
  StorageState& storage = state->storages.of(tensor);
  const bool is_covered = whole && covers_storage(tensor);
  storage.writer = record;
  storage.stats = is_covered ? stats : Stats{};
  if (is_covered) storage.allocation = {};
}

inline Record value_record(uint32_t site, const at::Tensor& tensor, const Stats& stats) {
  Record record;
  record.site = site, record.layout = layout_of(tensor), record.step = state->step;
  record.stats = stats;
  return record;
}

// Records a tensor that torch did not compute. False if that takes Python.
inline bool take_in(const at::Tensor& tensor, Site site, const Op* op) {
  if (!is_deferred(tensor) && tensor.numel() > kMaxInputScan) return false;
  const Stats stats = is_deferred(tensor) ? defer(tensor) : scan(tensor);
  if (stats.is_non_finite()) return false;
  const Record record = value_record(input_site(site, op), tensor, stats);
  const Lock lock(state->mutex);
  set_writer(tensor, state->ring.append(record, {}), true, stats);
  return true;
}

inline void begin_compute(Thread& thread) {
  Call& call = thread.call;
  c10::SmallVector<const at::Tensor*, 8> unseen;
  bool needs_copy = false;
  if (!thread.needs_python) {
    const Lock lock(state->mutex);
    for (const Argument& read : call.read) {
      const StorageState& storage = state->storages.of(read.tensor());
      if (!storage.writer) unseen.push_back(&read.tensor());
      thread.needs_python |= storage.marked;
    }
    for (const Argument& mutated : call.written) {
      const bool is_marked = state->storages.of(mutated.tensor()).marked;
      thread.needs_python |= is_marked;
      needs_copy |= is_marked;
    }
  } else {
    needs_copy = true;
  }
  for (const at::Tensor* tensor : unseen) {
    if (!take_in(*tensor, call.site, nullptr)) needs_copy = thread.needs_python = true;
  }
  for (const Argument& mutated : call.written) {
    const at::Tensor& tensor = mutated.tensor();
    if (needs_copy || call.op->source >= 0 || is_deferred(tensor) || !call.is_read(mutated))
      continue;
    // NumPy can write unseen to a storage that it shares.
    if (!tensor.storage().resizable() && scan(tensor).is_non_finite()) {
      needs_copy = thread.needs_python = true;
    } else if (call.op->risky_in_place && tensor.numel() <= kSmallOperand) {
      call.overwritten = tensor.detach().clone();
    }
  }
  if (!needs_copy) return;
  with_python([&] {
    py::object earlier =
        state->python.attr("begin")(call.op->number, call.python_arguments(), call.site.id);
    thread.earlier = earlier.release().ptr();
  });
}

// Returns the first record, or nothing if the op takes Python after all.
inline std::optional<uint64_t> record_compute(Thread& thread) {
  Call& call = thread.call;
  const bool is_indexed = call.op->source >= 0;
  c10::SmallVector<Record, 4> records;
  const auto is_odd = [](const Argument& output) { return !is_ordinary(output.tensor()); };
  if (std::any_of(call.written.begin(), call.written.end(), is_odd)) return std::nullopt;
  for (const Argument& output : call.written) {
    const at::Tensor& scanned =
        is_indexed ? call.args[call.op->source].toTensor() : output.tensor();
    const bool defers = is_deferred(scanned) || is_deferred(output.tensor());
    if (defers && call.has_non_finite_number()) return std::nullopt;
    const Stats stats = defers ? defer(scanned) : scan(scanned);
    if (stats.is_non_finite()) return std::nullopt;
    records.push_back(value_record(call.site.id, output.tensor(), stats));
  }

  const Lock lock(state->mutex);
  c10::SmallVector<uint64_t, 8> writers, inputs;
  for (const Argument& read : call.read)
    writers.push_back(state->storages.of(read.tensor()).writer);
  uint64_t first = 0;
  for (size_t i = 0; i < records.size(); ++i) {
    const Argument& output = call.written[i];
    Record& record = records[i];
    record.output = output.item < 0 ? i : output.item + output.index;
    if (call.site.in_node && thread.node.record)
      record.link = state->ring.position() - thread.node.record;
    if (record.stats.is_pending()) {  // see tracer/_deferred/slots.py
      const auto is_part = [](const Argument& read) { return !spans_storage(read.tensor()); };
      const bool leaves_some = is_indexed || !covers_storage(output.tensor());
      record.stats.mean = leaves_some ? state->storages.of(output.tensor()).writer : 0;
      record.stats.norm =
          output.item < 0 && std::any_of(call.read.begin(), call.read.end(), is_part);
    }
    if (output.item >= 0) call.select_item(output.item, writers, inputs);
    const uint64_t id = state->ring.append(record, output.item < 0 ? writers : inputs);
    set_writer(output.tensor(), id, !is_indexed, record.stats);
    first = first ? first : id;
  }
  return first;
}

inline std::optional<uint64_t> record_allocation(const Call& call) {
  const at::Tensor& tensor = call.written[0].tensor();
  // Deterministic algorithms fill new memory with NaN.
  if (!is_ordinary(tensor) || at::globalContext().deterministicAlgorithms()) return std::nullopt;
  const Record record = value_record(input_site(call.site, call.op), tensor, Stats{});
  const Lock lock(state->mutex);
  StorageState& storage = state->storages.of(tensor);
  storage.writer = state->ring.append(record, {});
  storage.allocation = {record.site, record.step, storage.writer};
  return 0;
}

inline std::optional<uint64_t> record_adoption(const Call& call, const at::Tensor& tensor) {
  if (!call.op->is_lift || !is_ordinary(tensor)) return std::nullopt;
  {
    const Lock lock(state->mutex);
    if (!tensor.numel() || state->storages.of(tensor).writer) return 0;
  }
  return take_in(tensor, call.site, call.op) ? std::optional<uint64_t>(0) : std::nullopt;
}

inline uint64_t record(Thread& thread, const std::vector<c10::IValue>& results) {
  Call& call = thread.call;
  std::optional<uint64_t> first;
  const bool is_bad_item =
      !results.empty() && results[0].isDouble() && !std::isfinite(results[0].toDouble());
  if (!thread.needs_python && !is_bad_item) {
    call.add_results(results);
    first = call.op->role == Role::compute    ? record_compute(thread)
            : call.op->role == Role::allocate ? record_allocation(call)
                                              : record_adoption(call, results.at(0).toTensor());
  }
  return first ? *first : with_python([&] {
    const py::handle earlier = thread.earlier ? thread.earlier : Py_None;
    const auto end = state->python.attr("end");
    return end(call.op->number, call.python_arguments(), to_python(results), call.site.id, earlier,
               to_python(call.overwritten))
        .cast<uint64_t>();
  });
}

inline void end_op(Thread& thread, const at::RecordFunction& function) {
  Call& call = thread.call;
  const uint64_t sequence = at::sequence_number::peek();
  uint64_t first = 0;
  if (std::uncaught_exceptions() > thread.exceptions) {
    if (call.op->role == Role::compute) {
      with_python([&] {
        state->python.attr("failed")(call.op->number, call.python_arguments(), call.site.id);
      });
    }
    return;
  }
  if (call.op->role != Role::view) {
    first = record(thread, function.outputs());
  } else if (sequence != thread.next_sequence) {
    call.site = site_here(*call.op, running_node());
  }
  if (sequence != thread.next_sequence)
    note_maker(thread.next_sequence, sequence, call.site.id, first);
  thread.next_sequence = sequence;
  if (state->ring.is_backed_up()) with_python([] { state->python.attr("settle")(); });
}

inline void distrust() {
  const Lock lock(state->mutex);
  state->trusted_since = state->ring.position();
}

inline void note_collective(const Op& op, c10::ArrayRef<const c10::IValue> inputs) {
  const uint32_t site = input_site(site_here(op, running_node()), &op);
  distrust();
  std::vector<at::Tensor> tensors, notable;
  const auto collect = [&](const at::Tensor& tensor, int) {
    if (is_ordinary(tensor)) tensors.push_back(tensor);
  };
  for (const c10::IValue& input : inputs) {
    const auto items = input.isList() ? input.toListRef() : c10::ArrayRef<c10::IValue>(input);
    for (const c10::IValue& item : items) Call::for_tensors(item, collect);  // it may be a list
  }
  {
    const Lock lock(state->mutex);
    for (const at::Tensor& tensor : tensors) {
      StorageState& storage = state->storages.of(tensor);
      storage.allocation = {site, state->step, state->ring.position()};
      if (storage.marked || is_deferred(tensor)) notable.push_back(tensor);
    }
  }
  if (!notable.empty()) with_python([&] { state->python.attr("exchanging")(notable, site); });
}

// Torch boxes the arguments of every inner op for a callback that then ignores them. Where there
// are several, switching callbacks off for the while costs less. A profiler wants to see them.
inline void mute_inner_ops(Thread& thread) {
  thread.inner_ops = 0;
  thread.is_muted = thread.call.op->inner_ops[thread.call.has_number] >= kWorthMuting &&
                    at::get_record_function_tls_().sorted_tls_callbacks_.empty();
  if (thread.is_muted) at::enableRecordFunction(false);
}

inline void unmute(Thread& thread, int inner_ops) {
  if (thread.is_muted) return at::enableRecordFunction(true);
  thread.call.op->inner_ops[thread.call.has_number].store(inner_ops, std::memory_order_relaxed);
}

inline void begin_op(Thread& thread, const at::RecordFunction& function) {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  // The tracer's own ops run like this, and so do those that torch hides from dispatch modes.
  if (keys.excluded_.has(c10::DispatchKey::Python)) return;
  const Op* const op = find_op(function);
  if (!op || op->role == Role::composite || op->role == Role::ignore) return;
  if (op->role == Role::collective) return note_collective(*op, function.inputs());
  if (function.inputs().size() != op->argument_count) return;
  Call& call = thread.call;
  const Handling handling = call.start(*op, function.inputs(), keys);
  if (handling == Handling::inner_ops) return call.clear();

  if (thread.owner != state)
    thread.owner = state, thread.next_sequence = at::sequence_number::peek();
  thread.running = &function;
  thread.exceptions = std::uncaught_exceptions();
  thread.needs_python = handling == Handling::python;
  mute_inner_ops(thread);
  if (op->role == Role::view) return;
  thread.node = running_node();
  call.site = site_here(*op, thread.node);
  if (op->role == Role::compute) begin_compute(thread);
}

// Raises it in the main thread, once that runs Python again.
inline void raise_later(py::object error) {
  const auto raise = [](void* pending) {
    const auto error = py::reinterpret_steal<py::object>(static_cast<PyObject*>(pending));
    PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
    return -1;
  };
  Py_AddPendingCall(raise, error.release().ptr());
}

// The tracer switches off, unless the error is the program's own, as Ctrl-C is.
inline void report(const py::object& error) {
  try {
    if (!state->python.is_none()) state->python.attr("fail")(error);
  } catch (py::error_already_set& passed_on) {
    raise_later(passed_on.value());
  }
}

// An exception cannot pass through the op.
template <class Action>
void guarded(Action action) {
  try {
    action();
  } catch (py::error_already_set& error) {
    with_python([&] {
      if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      report(error.value());
    });
  } catch (const std::exception& error) {
    with_python([&] { report(py::handle(PyExc_RuntimeError)(error.what())); });
  }
}

inline std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (thread.running) {
    ++thread.inner_ops;
  } else if (!thread.is_hidden && state->recording.load(std::memory_order_relaxed)) {
    guarded([&] { begin_op(thread, function); });
  }
  return nullptr;
}

inline void on_end(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (thread.running != &function) return;
  const int inner_ops = thread.inner_ops;
  if (state->recording && thread.owner == state) guarded([&] { end_op(thread, function); });
  unmute(thread, inner_ops);
  if (thread.earlier) with_python([&] { Py_CLEAR(thread.earlier); });
  thread.call.clear();
  thread.running = nullptr;
}

}  // namespace nandbg
