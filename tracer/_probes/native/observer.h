// The callbacks that torch runs around every op.
//
// Each op pushes this code out of the instruction cache. So branches are marked, here and in what
// this calls, to keep the common path in as few cache lines as can be.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <exception>

#include "recording.h"

namespace nandbg {

inline std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function);

inline void end_op(Thread& thread, const at::RecordFunction& function) {
  Call& call = thread.call;
  const uint64_t sequence = at::sequence_number::peek();
  uint64_t first = 0;
  if (std::uncaught_exceptions() > thread.exceptions) [[unlikely]] {
    if (call.op->effect == Effect::compute) {
      with_python([&] {
        state->python.attr("failed")(call.op->number, call.python_arguments(), call.site.id);
      });
    }
    return;
  }
  if (call.op->effect != Effect::view) {
    const auto results = call.op->returns_what_it_writes
                             ? c10::ArrayRef(call.args[call.op->writes[0]])
                             : c10::ArrayRef(function.outputs()).slice(thread.beneath);
    first = record(thread, results);
    if (thread.draft.is_begun)
      end_taping(thread.draft, call, results, sequence != thread.next_sequence);
  } else if (sequence != thread.next_sequence) {
    call.site = site_here(*call.op, running_node());
  }
  if (sequence != thread.next_sequence)
    note_maker(thread.next_sequence, sequence, call.site.id, first);
  thread.next_sequence = sequence;
  if (state->ring.is_backed_up()) with_python([] { state->python.attr("backed_up")(); });
}

inline void distrust() {
  const Lock lock(state->mutex);
  state->trusted_since = state->ring.position();
}

[[gnu::cold, gnu::noinline]] inline void note_collective(
    const Op& op, c10::ArrayRef<const c10::IValue> inputs) {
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
      storage.stats = {}, storage.tally = {};
      if (storage.marks.is_set || is_deferred(tensor)) notable.push_back(tensor);
    }
  }
  if (state->tape.is_on) tape_exchange(tensors);
  if (!notable.empty()) with_python([&] { state->python.attr("exchanging")(notable, site); });
}

// As most that `item()` reads are, such as an optimizer's count of steps.
inline bool is_a_known_finite_number(const at::Tensor& tensor) {
  if (!is_ordinary(tensor) || is_deferred(tensor) || tensor.numel() != 1) return false;
  if (scan(tensor).is_non_finite()) return false;
  const Lock lock(state->mutex);
  const StorageState& storage = state->storages.of(tensor);
  return storage.writer && !storage.marks.is_set;
}

// Such a number, or a plain view that makes no autograd node, as in backward.
inline bool tells_nothing(
    const Op& op, c10::ArrayRef<const c10::IValue> inputs, c10::impl::LocalDispatchKeySet keys) {
  const bool is_view = op.effect == Effect::view && op.is_builtin && op.fresh.empty();
  if (!is_view && !op.gives_a_number) return false;
  const c10::IValue& first = inputs[inputs.size() - op.argument_count];
  if (!first.isTensor() || (keys.included_ | first.toTensor().key_set()).has_any(kWrapping))
    return false;
  return is_view ? !c10::GradMode::is_enabled() : is_a_known_finite_number(first.toTensor());
}

inline void begin_op(Thread& thread, const at::RecordFunction& function) {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  // The tracer's own ops run like this, and so do those that torch hides from dispatch modes.
  if (keys.excluded_.has(c10::DispatchKey::Python)) return;
  const Op* const op = find_op(function);
  if (!op || function.inputs().size() < op->argument_count) return;
  const bool is_unrecorded = op->effect == Effect::composite || op->effect == Effect::ignore;
  if (is_unrecorded || op->effect == Effect::view || op->returns_what_it_writes)
    spare_results(function);
  if (tells_nothing(*op, function.inputs(), keys)) [[unlikely]] {
    thread.running = &function, thread.is_passing = true;
    thread.may_save = false;
    if (op->gives_a_number) thread.in_torch_since = 0;  // a hook may be running
    return thread.mute.begin(on_start);
  }
  if (is_unrecorded) return;
  if (op->effect == Effect::collective) [[unlikely]]
    return note_collective(*op, function.inputs());
  thread.beneath = function.inputs().size() - op->argument_count;
  Call& call = thread.call;
  const Handling handling = call.start(*op, function.inputs().slice(thread.beneath), keys);
  if (handling == Handling::inner_ops) [[unlikely]]
    return call.clear();

  if (thread.owner != state) [[unlikely]]
    thread.owner = state, thread.next_sequence = at::sequence_number::peek(),
    thread.in_torch_since = 0;
  thread.running = &function;
  thread.exceptions = std::uncaught_exceptions();
  thread.needs_python = handling == Handling::python;
  thread.mute.begin(on_start);
  thread.may_save = thread.draft.is_begun = false;
  if (op->effect == Effect::view) return;
  thread.node = running_node();
  call.site = site_here(*op, thread.node);
  if (!call.site.is_in_torch || !op->is_builtin) {
    thread.in_torch_since = 0;
  } else if (!thread.in_torch_since) {
    const Lock lock(state->mutex);
    thread.in_torch_since = state->ring.position();
  }
  if (op->effect != Effect::compute) return;
  begin_compute(thread);
  if (state->tape.is_on.load(std::memory_order_relaxed))
    begin_taping(thread.draft, call, handling == Handling::here, thread.touches_marked);
  thread.may_save = !call.written.empty() && (thread.kept || thread.touches_marked) &&
                    c10::GradMode::is_enabled();
  if (thread.may_save) thread.mute.end();
}

// Inside an in-place op, autograd copies an operand that backward will need. If that may hold a
// non-finite value the copy is recorded, or else backward would take it for an input.
[[gnu::cold, gnu::noinline]] inline void begin_saving(
    Thread& thread, const at::RecordFunction& function) {
  if (std::strcmp(function.name(), "aten::clone") || function.inputs().size() != 2) return;
  if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python)) return;
  for (const Argument& mutated : thread.call.written) {
    if (mutated.tensor().is_same(function.inputs()[0].toTensor()))
      thread.saving = &function, thread.saved = &mutated;
  }
}

// A copy has the label of its original. Where that is in doubt, Python follows the elements.
inline bool record_saved(Thread& thread, const at::Tensor& copy, Site site) {
  const Argument& original = *thread.saved;
  if (thread.kept || !original.label || !is_ordinary(copy) || is_deferred(copy))
    return !thread.kept;
  Record record = measured(copy, false).record;
  place(record, site.id, copy);
  Outcome outcome;
  if (record.flags) outcome.label = *original.label;
  const Lock lock(state->mutex);
  const uint64_t id = state->ring.append(record, original.writer);
  set_writer(copy, id, true, record.stats);
  return apply(std::move(outcome), copy, true, id, site.id), true;
}

[[gnu::cold, gnu::noinline]] inline void end_saving(
    Thread& thread, const at::RecordFunction& function) {
  const Op* const clone = find_op(function);
  if (!clone || function.outputs().empty()) return;
  const Site site = site_here(*clone, thread.node);
  const c10::IValue& copy = function.outputs()[0];
  if (!record_saved(thread, copy.toTensor(), site)) {
    with_python([&] {
      const py::none none;
      state->python.attr("end")(
          clone->number, py::make_tuple(thread.saved->tensor(), none),
          to_python(c10::ArrayRef(function.outputs())), site.id, none, py::list());
    });
  }
  // Else a replay with a change would still find the old values in it.
  if (state->tape.is_on && is_ordinary(copy.toTensor())) {
    Draft draft;
    const c10::IValue args[] = {thread.saved->tensor(), {}};
    begin_taping(draft, clone, args, {}, true, true);
    end_taping(draft, clone->number, {{0, &copy}}, site.id, false);
  }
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
[[gnu::cold, gnu::noinline]] inline void report(const py::object& error) {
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

// Reading the clock for every op would be a cost of its own, so a sample stands for them all.
// `weight` counts in the unseen time that torch takes to make the call.
template <class Action>
void timed(Thread& thread, int weight, Action action) {
  const int64_t start = --thread.until_timed ? 0 : nanoseconds();
  const int64_t in_python = thread.stopwatch.in_python;
  guarded(action);
  if (!start && !thread.stopwatch.in_python) [[likely]]
    return;
  const bool is_usual = start && thread.stopwatch.in_python == in_python;
  charge(thread.call.site.id, is_usual ? (nanoseconds() - start) * kTimedOneIn * weight : 0);
  if (start) thread.until_timed = kTimedOneIn;
}

// Torch's share is taken to be twice what the observer takes to begin an op.
constexpr int kWeightOfAStart = 3;

inline std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
  Thread& thread = this_thread();
  if (thread.running) [[unlikely]] {
    if (thread.may_save && !thread.saving) begin_saving(thread, function);
  } else if (!thread.is_hidden && state->recording.load(std::memory_order_relaxed)) {
    timed(thread, kWeightOfAStart, [&] { begin_op(thread, function); });
  }
  return nullptr;
}

inline void on_end(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (thread.saving == &function) [[unlikely]] {
    if (state->recording && thread.owner == state) guarded([&] { end_saving(thread, function); });
    thread.saving = nullptr;
  }
  if (thread.running != &function) return;
  if (!std::exchange(thread.is_passing, false) && state->recording && thread.owner == state)
    timed(thread, 1, [&] { end_op(thread, function); });
  thread.mute.end();
  if (thread.kept) with_python([&] { Py_CLEAR(thread.kept); });
  thread.call.clear(), thread.sightings.clear();
  thread.running = nullptr;
}

}  // namespace nandbg
