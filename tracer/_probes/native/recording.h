// The shortcut for a finite or routine op on ordinary tensors. Any other op is handed whole to
// tracer/_probes/recorder.py, which is also the reference for what this file does.
#pragma once

#include "derived.h"
#include "graph.h"
#include "lending.h"
#include "muting.h"
#include "taping.h"
#include "touched.h"

namespace nandbg {

// The op that this thread is in. The ops that it calls in turn are not recorded.
struct Thread {
  const at::RecordFunction* running = nullptr;
  const State* owner = nullptr;
  uint64_t next_sequence = 0;
  size_t beneath = 0;  // a boxed call's arguments and results lie on top of its caller's values
  int exceptions = 0;
  bool is_hidden = false, is_passing = false;  // the second: over an op that tells nothing
  Mute mute;
  Stopwatch& stopwatch = Stopwatch::mine();
  int until_timed = kTimedOneIn;  // callbacks
  Call call;
  Draft draft;
  Node node;
  uint64_t in_torch_since = 0;  // the record at which an unbroken run of torch's own nodes began
  bool needs_python = false, touches_marked = false;
  uint64_t start =
      0;  // of an op on a marked operand, if Python copied that before it was overwritten
  std::vector<Sighting> sightings;
  std::optional<double> touched_squares;  // before the op, if its tensor has a tally
  PyObject* kept = nullptr;               // what Python kept of the operands that the op overwrites
  // Autograd's copy of one of those, while it is being made.
  bool may_save = false;
  const at::RecordFunction* saving = nullptr;
  const Argument* saved = nullptr;
};

[[gnu::cold, gnu::noinline]] inline Thread& new_thread() {
  static thread_local Thread thread;
  return thread;
}

inline Thread& this_thread() {
  static thread_local Thread* known = nullptr;  // a plain pointer needs no guard on each use
  return known ? *known : *(known = &new_thread());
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
    return std::make_from_tuple<Site>(site.cast<std::tuple<uint32_t, bool, bool, bool, bool>>());
  });
}

// `op` is null for a tensor that is first seen as an operand.
inline uint32_t input_site(Site site, const Op* op) {
  return interned(state->input_sites, uint64_t{site.id} << 1 | bool(op), [&] {
    const auto number = op ? std::optional(op->number) : std::nullopt;
    return state->python.attr("input_site")(site.id, number).cast<uint32_t>();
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
inline StorageState& set_writer(
    const at::Tensor& tensor, uint64_t record, bool whole, const Stats& stats) {
  StorageState& storage = state->storages.of(tensor);
  const bool is_covered = whole && covers_storage(tensor);
  storage.writer = record;
  storage.stats = is_covered ? stats : Stats{};
  storage.tally = {};
  storage.most_non_finite = std::max(storage.most_non_finite, stats.non_finite());
  if (is_covered) storage.allocation = {};
  return storage;
}

// `output` is null for an input, which no replay could make again.
inline Measured measured(const at::Tensor& scanned, bool defers, const Argument* output = nullptr) {
  Measured found;
  const bool is_new = !output || output->position < 0 || &scanned != &output->dense();
  if (!defers) [[likely]] {
    found.record.stats = scan(scanned, &found.has_plus_inf);
    found.record.flags = found.record.stats.flags();
  } else if (const auto pending = defer(scanned, is_new, !output, !output || output->item < 0)) {
    found.record.kind = Kind::pending, found.record.pending = *pending;
  } else {
    found.record.stats = {0, 0};
  }
  return found;
}

inline void place(Record& record, uint32_t site, const at::Tensor& tensor) {
  record.site = site, record.layout = layout_of(tensor), record.step = state->step;
}

// Has Python handle what C++ cannot. `hand_over` returns a record and a lesson.
template <class HandOver>
[[gnu::cold, gnu::noinline]] uint64_t fall_back(Thread& thread, HandOver hand_over) {
  ++state->fallbacks;
  return with_python([&] {
    const py::tuple answer = hand_over();
    learn(thread.sightings, lesson_from(answer[1]));
    thread.sightings.clear();
    return answer[0].cast<uint64_t>();
  });
}

// Records a tensor that torch did not compute. False if that takes Python.
[[gnu::noinline]] inline bool take_in(Thread& thread, const at::Tensor& tensor, const Op* op) {
  if (!is_deferred(tensor) && tensor.numel() > kMaxInputScan) return false;
  Measured found = measured(tensor, is_deferred(tensor));
  Record& record = found.record;
  place(record, input_site(thread.call.site, op), tensor);
  std::optional<Outcome> outcome;
  if (record.flags && !(outcome = routine_input(tensor, found, thread.sightings))) return false;
  record.flags |= outcome ? outcome->flags : 0;
  const Lock lock(state->mutex);
  const uint64_t id = state->ring.append(record, {});
  set_writer(tensor, id, true, record.known_stats());
  if (outcome) apply(std::move(*outcome), tensor, covers_storage(tensor), id, record.site);
  return true;
}

// Whether it is on a device, and no op has written or measured it since it was allocated.
inline bool is_unwritten(const StorageState& storage, const at::Tensor& tensor) {
  return storage.writer == std::get<2>(storage.allocation) && storage.writer &&
         is_deferred(tensor) && tensor.is_floating_point();
}

// A kernel from outside torch may have written it. The record takes the allocation's site.
[[gnu::noinline]] inline void measure_unwritten(const at::Tensor& tensor, Allocation allocation) {
  const auto [site, step, allocated] = allocation;
  Record record = measured(whole_storage(tensor), true).record;
  place(record, site, tensor), record.step = step;
  const Lock lock(state->mutex);
  set_writer(tensor, state->ring.append(record, allocated), false, Stats{});
}

// Notes each operand's writer, and returns those that have none, or that need a closer look.
inline c10::SmallVector<Argument*, 8> look_up(Call& call) {
  c10::SmallVector<Argument*, 8> unusual;
  const Lock lock(state->mutex);
  for (Argument& read : call.read) {
    const StorageState& storage = state->storages.of(read.dense());
    read.writer = storage.writer;
    if (!storage.writer || storage.marks.is_set || is_unwritten(storage, read.dense())) [[unlikely]]
      unusual.push_back(&read);
  }
  for (Argument& mutated : call.written) {
    const StorageState& storage = state->storages.of(mutated.dense());
    mutated.writer = storage.writer;
    const bool is_left = is_unwritten(storage, mutated.dense()) && !call.writes_all_of(mutated);
    if (storage.marks.is_set || is_left) [[unlikely]]
      unusual.push_back(&mutated);
  }
  return unusual;
}

[[gnu::noinline]] inline void begin_unusual(Thread& thread, Argument& argument) {
  const at::Tensor& tensor = argument.dense();
  bool is_marked;
  std::optional<Allocation> unwritten;
  const auto look = [&] {
    const Lock lock(state->mutex);
    const StorageState& storage = state->storages.of(tensor);
    argument.writer = storage.writer, is_marked = storage.marks.is_set;
    argument.label = storage.marks.label, argument.is_mixed = storage.marks.is_mixed;
    unwritten = is_unwritten(storage, tensor) ? std::optional(storage.allocation) : std::nullopt;
  };
  look();
  if (unwritten) measure_unwritten(tensor, *unwritten), look();
  if (!argument.writer && thread.call.is_read(argument)) {
    if (!take_in(thread, tensor, nullptr))
      fall_back(
          thread, [&] { return state->python.attr("first_seen")(tensor, thread.call.site.id); });
    look();
  }
  if (!is_marked) return;
  thread.touches_marked = true;
  const bool is_carried = can_be_non_finite(tensor) && (argument.label || borrow_label(argument));
  thread.needs_python |= !is_carried;
}

// Whether Python has to see the marked operands before the op overwrites one.
[[gnu::noinline]] inline bool begin_on_marked(Thread& thread) {
  Call& call = thread.call;
  const auto is_marked = [](const Argument& mutated) { return bool(mutated.label); };
  if (std::none_of(call.written.begin(), call.written.end(), is_marked)) return false;
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  for (Argument& read : call.read) scan_before(call, read);
  if (state->is_ruined) return false;
  const uint64_t start = start_of(call, call.reads_of(-1), call.written);
  const Lock lock(state->mutex);
  thread.start = state->routine_starts.count(start) ? 0 : start;
  return thread.start;
}

// Whether Python has to see the operand before the op overwrites it.
inline bool begin_overwriting(Thread& thread, const Argument& mutated) {
  Call& call = thread.call;
  const at::Tensor& tensor = mutated.dense();
  if (call.op->source >= 0 || is_deferred(tensor) || !call.is_read(mutated)) return false;
  if (call.may_touch_little()) [[unlikely]] {
    const bool has_tally = [&] {
      const Lock lock(state->mutex);
      return state->storages.of(tensor).tally.credit > 0;
    }();
    if (has_tally && call.op->reach == Reach::sparse_rows) {
      if (const at::Tensor rows = touched_part(call); rows.defined())
        thread.touched_squares = std::pow(scan(rows).norm, 2);
    }
    return false;
  }
  // NumPy can write unseen to a storage that it shares.
  if (!mutated.label && !storage_of(tensor).resizable() && scan(tensor).is_non_finite())
    return thread.needs_python = true;
  const bool is_in_doubt = mutated.label && !state->is_ruined && !call.non_finite_numbers();
  if ((call.op->risky_in_place || is_in_doubt) && call.written.size() == 1 &&
      tensor.numel() <= kSmallOperand) [[unlikely]] {
    const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
    call.overwritten = tensor.clone();
  }
  return false;
}

inline void release_what_it_writes(const Call& call) {
  bool is_due = false;
  for (const Argument& mutated : call.written) {
    if (is_deferred(mutated.dense())) [[unlikely]]
      is_due |= release_holds(mutated.dense(), call.op->source < 0);
  }
  if (is_due) measure_held();
}

inline void begin_compute(Thread& thread) {
  Call& call = thread.call;
  thread.touches_marked = false, thread.start = 0, thread.touched_squares.reset();
  thread.needs_python |= call.op->asserts && !call.read.empty() && !call.read[0].dense().is_cpu();
  if (!thread.needs_python) {
    for (Argument* argument : look_up(call)) begin_unusual(thread, *argument);
    release_what_it_writes(call);
  }
  bool needs_copy = thread.needs_python || (thread.touches_marked && begin_on_marked(thread));
  for (const Argument& mutated : call.written)
    needs_copy = needs_copy || begin_overwriting(thread, mutated);
  if (!needs_copy) [[likely]]
    return;
  ++state->fallbacks;
  with_python([&] {
    py::object kept =
        state->python.attr("begin")(call.op->number, call.python_arguments(), call.site.id);
    thread.kept = kept.release().ptr();
  });
}

// With the mutex held.
[[gnu::noinline]] inline void complete_pending(
    const Call& call, const Argument& output, Pending& pending) {
  const auto is_part = [](const Argument& read) { return !spans_storage(read.dense()); };
  pending.left_in_place =
      call.writes_all_of(output) ? 0 : state->storages.of(output.dense()).writer;
  const Span span = span_of(output.dense());
  pending.start = span.start, pending.end = span.end;
  pending.is_solid = span.is_solid && call.writes_its_view();
  pending.reads_part = output.item < 0 && std::any_of(call.read.begin(), call.read.end(), is_part);
}

// With the mutex held.
[[gnu::noinline]] inline Tally tally_after(
    const Thread& thread, const Argument& output, const Stats& touched) {
  const Tally before = state->storages.of(output.dense()).tally;
  const double squares = before.squares - *thread.touched_squares + touched.norm * touched.norm;
  // After much has cancelled, what is left is rounding error.
  return squares > before.squares / 2
             ? Tally{squares, before.credit - thread.call.touched.numel(), before.since}
             : Tally{};
}

// As tracer/_harm/early_warning.py filters records. With the mutex held.
inline bool is_far(const Call& call, const Record& record, c10::ArrayRef<uint64_t> inputs) {
  if (record.stats.max > kLargeValue || record.stats.min < -kLargeValue) return true;
  if (call.op->pole < 0 || size_t(call.op->pole) >= inputs.size()) return false;
  const double least = state->ring.least_of(inputs[call.op->pole]);
  return least > 0 && least < kSmallValue;
}

// Returns the first record.
inline uint64_t write_records(
    Thread& thread, c10::SmallVectorImpl<Measured>& results, Outcomes* outcomes) {
  const Call& call = thread.call;
  c10::SmallVector<uint64_t, 8> inputs;
  uint64_t first = 0;
  const Lock lock(state->mutex);
  for (size_t i = 0; i < results.size(); ++i) {
    const Argument& output = call.written[i];
    Record& record = results[i].record;
    record.output = output.item < 0 ? i : output.item + output.index;
    if (call.site.in_node && thread.node.record)
      record.link = state->ring.position() - thread.node.record;
    if (record.kind == Kind::pending) [[unlikely]]
      complete_pending(call, output, record.pending);
    if (outcomes) [[unlikely]]
      record.flags |= (*outcomes)[i].flags;
    if (output.item >= 0) [[unlikely]] {
      inputs.clear();
      for (const Argument* read : call.reads_of(output.item)) inputs.push_back(read->writer);
    } else if (i == 0) {
      for (const Argument& read : call.read) inputs.push_back(read.writer);
    }
    if (call.site.is_forward && can_be_non_finite(output.dense()))
      state->has_far_values |= is_far(call, record, inputs);
    const uint64_t id = state->ring.append(record, inputs);
    const Tally tally = thread.touched_squares && call.touched.defined()
                            ? tally_after(thread, output, record.stats)
                            : Tally{};
    set_writer(output.dense(), id, call.writes_its_view(), record.known_stats()).tally = tally;
    if (outcomes) [[unlikely]]
      apply(
          std::move((*outcomes)[i]), output.dense(), call.writes_all_of(output), id, call.site.id);
    first = first ? first : id;
  }
  if (thread.start) [[unlikely]]
    state->routine_starts.insert(thread.start);
  return first;
}

// Returns the first record, or nothing if the op takes Python after all.
inline std::optional<uint64_t> record_compute(Thread& thread) {
  Call& call = thread.call;
  c10::SmallVector<Measured, 4> results;
  const auto is_odd = [](const Argument& output) { return !is_ordinary(output.dense()); };
  if (std::any_of(call.written.begin(), call.written.end(), is_odd)) return std::nullopt;
  if (call.may_touch_little()) [[unlikely]]
    call.touched = touched_part(call);
  bool is_unusual = thread.touches_marked, is_any_deferred = false;
  for (const Argument& output : call.written) {
    const at::Tensor& scanned = call.scanned_for(output);
    const bool defers = is_deferred(scanned) || is_deferred(output.dense());
    // Deferred statistics come too late to ask whether such a number was a mask or a fault.
    if (defers && (is_unusual || call.non_finite_numbers())) return std::nullopt;
    if (const auto stats =
            defers || is_unusual ? std::nullopt : derived(call, output, thread.in_torch_since))
        [[unlikely]] {
      results.emplace_back().record.stats = *stats;
    } else {
      results.push_back(measured(scanned, defers, &output));
    }
    place(results.back().record, call.site.id, output.tensor());
    is_unusual |= results.back().record.flags, is_any_deferred |= defers;
  }
  if (!is_unusual) [[likely]]
    return write_records(thread, results, nullptr);
  for (const Argument& read : call.read) is_any_deferred |= is_deferred(read.dense());
  if (is_any_deferred || (call.touched.defined() && results[0].record.flags)) return std::nullopt;
  auto outcomes = routine_outcomes(call, results, thread.sightings);
  if (!outcomes) return std::nullopt;
  thread.sightings.clear();
  return write_records(thread, results, &*outcomes);
}

[[gnu::noinline]] inline std::optional<uint64_t> record_allocation(Thread& thread) {
  const Call& call = thread.call;
  const at::Tensor& tensor = call.written[0].tensor();
  if (!is_ordinary(tensor) || call.site.is_for_a_kernel) return std::nullopt;
  // Deterministic algorithms fill new memory with NaN.
  const bool is_filled = at::globalContext().deterministicAlgorithms() && can_be_non_finite(tensor);
  if (is_filled && !take_in(thread, tensor, call.op)) return std::nullopt;
  Record record;
  place(record, input_site(call.site, call.op), tensor);
  const Lock lock(state->mutex);
  StorageState& storage = state->storages.of(tensor);
  if (!is_filled) storage.writer = state->ring.append(record, {});
  storage.allocation = {record.site, record.step, storage.writer};
  return 0;
}

[[gnu::noinline]] inline std::optional<uint64_t> record_adoption(
    Thread& thread, const at::Tensor& tensor) {
  const Op* const op = thread.call.op;
  if (!(op->is_lift || op->is_set) || !is_ordinary(tensor)) return std::nullopt;
  {
    const Lock lock(state->mutex);
    const StorageState& storage = state->storages.of(tensor);
    // Several tensors of a checkpoint may share a storage, each with its own part.
    const bool is_new_part = op->is_set && !storage.marks.is_set;
    if (!tensor.numel() || (storage.writer && !is_new_part)) return 0;
  }
  return take_in(thread, tensor, op) ? std::optional<uint64_t>(0) : std::nullopt;
}

// What is left of the operands that the op overwrote: statistics, and maybe a copy.
inline py::list overwritten_in(const Call& call) {
  py::list left;
  for (const Argument& mutated : call.written) {
    if (!(mutated.label || call.overwritten.defined()) || !call.is_read(mutated)) continue;
    const Reads reads = call.reads_of(mutated.item);
    const auto is_it = [&](const Argument* read) { return read->position == mutated.position; };
    const auto read = std::find_if(reads.begin(), reads.end(), is_it);
    const bool is_known = read != reads.end() && (*read)->before;
    const auto before = is_known ? std::optional(as_tuple(*(*read)->before)) : std::nullopt;
    left.append(py::make_tuple(mutated.dense(), before, call.overwritten));
  }
  return left;
}

inline uint64_t record(Thread& thread, c10::ArrayRef<c10::IValue> results) {
  Call& call = thread.call;
  std::optional<uint64_t> first;
  const bool is_bad_item =
      !results.empty() && results[0].isDouble() && !std::isfinite(results[0].toDouble());
  if (!thread.needs_python && !is_bad_item) {
    call.add_results(results);
    first = call.op->effect == Effect::compute ? record_compute(thread)
            : call.op->effect == Effect::allocate
                ? record_allocation(thread)
                : record_adoption(thread, results.at(0).toTensor());
  }
  return first ? *first : fall_back(thread, [&] {
    const py::handle kept = thread.kept ? thread.kept : Py_None;
    return state->python.attr("end")(
        call.op->number, call.python_arguments(), to_python(results), call.site.id, kept,
        thread.kept ? py::list() : overwritten_in(call));
  });
}

}  // namespace nandbg
