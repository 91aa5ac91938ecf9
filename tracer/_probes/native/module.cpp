// The functions that nandbg_native.pyi declares.
#include <ATen/PythonTorchFunctionTLS.h>
#ifndef _WIN32
#include <pthread.h>
#endif

#include "calm.h"
#include "observer.h"
#include "tape_for_python.h"

namespace nandbg {
namespace {

at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;

bool has_forked = false;

void stop() {
  if (callback == at::INVALID_CALLBACK_HANDLE) return;
  state->recording = false;
  at::removeCallback(std::exchange(callback, at::INVALID_CALLBACK_HANDLE));
  // A forked child cannot use its parent's devices, not even to free their memory.
  if (std::exchange(has_forked, false)) {
    new Holds(std::exchange(state->holds, {}));
  } else {
    restart_tape(false);
  }
  // Freeing these may run Python, so they are moved out, and go after the lock does.
  const py::object python = std::exchange(state->python, py::none());
  Holds holds;
  Storages storages;
  const Lock lock(state->mutex);
  state->ring = {}, state->routines = {}, state->lent = {};
  std::swap(holds, state->holds), std::swap(storages, state->storages);
}

void start(py::object python, py::handle module_call, bool defers_cpu) {
  stop();
  state = new State, has_forked = false;
  std::fill(makers.begin(), makers.end(), Maker{});
  state->python = std::move(python);
  state->module_call = module_call.ptr();
  state->defers_cpu = defers_cpu;
  callback = at::addGlobalCallback(
      at::RecordFunctionCallback(on_start, on_end)
          .needsInputs(true)
          .needsOutputs(true)
          .scopes({at::RecordScope::FUNCTION}));
}

void set_recording(bool recording) {
  if (recording) restart_tape(true);  // it has missed what ran meanwhile
  const Lock lock(state->mutex);
  state->trusted_since = state->watched_since = state->ring.position();
  state->recording = recording && callback != at::INVALID_CALLBACK_HANDLE;
}

void set_step(int64_t step) {
  const Lock lock(state->mutex);
  state->step = step, state->is_updating = false;
  state->storages.sweep(4096);  // more than most steps make
}

uint64_t append(const std::string_view& packed, bool in_node) {
  std::vector<Record> records(packed.size() / sizeof(Record));
  std::memcpy(static_cast<void*>(records.data()), packed.data(), records.size() * sizeof(Record));
  const uint64_t node = in_node ? running_node().record : 0;
  const Lock lock(state->mutex);
  if (node) records[0].link = state->ring.position() - node;
  return state->ring.append(c10::ArrayRef<Record>(records));
}

py::object locate_in(const at::Tensor& tensor, uint32_t nan, uint32_t inf) {
  const bool is_known = is_ordinary(tensor) && tensor.is_cpu() && can_be_non_finite(tensor);
  if (!is_known || !can_locate(tensor)) return py::none();
  const auto [elements, rows, row_count] = locate(*tensor.expect_contiguous(), {nan, inf});
  return py::make_tuple(elements, rows, row_count);
}

py::list measure_all(const py::list& tensors, bool gradients) {
  py::list measures(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = THPVariable_Unpack(py::handle(tensors[i]).ptr());
    const auto found = measure(gradients ? tensor.grad() : tensor);
    measures[i] = found ? py::object(to_python(*found)) : py::none();
  }
  return measures;
}

py::list parameters_of(const py::list& tensors, const py::object& id_of) {
  py::list ids;
  for (const py::handle tensor : tensors) {
    const auto ask = [&] { return id_of(tensor); };
    ids.append(parameter_of(THPVariable_Unpack(tensor.ptr()), ask));
  }
  return ids;
}

py::tuple begin_backward(const py::sequence& roots, const py::object& id_of) {
  std::vector<AutogradNode*> nodes;
  for (const py::handle root : roots) {
    if (!THPVariable_Check(root.ptr())) continue;
    if (const auto& node = THPVariable_Unpack(root.ptr()).grad_fn()) nodes.push_back(node.get());
  }
  py::list leaves;
  Graph graph = record_graph(nodes, [&](const at::Tensor& leaf) {
    const py::object object = py::cast(leaf);
    leaves.append(object);
    return parameter_of(leaf, [&] { return id_of(object); });
  });
  static uint64_t passes = 0;  // the GIL guards it
  const uint64_t token = ++passes;
  {
    const Lock lock(state->mutex);
    state->passes.emplace_back(token, std::move(graph));
  }
  return py::make_tuple(token, leaves);
}

void end_backward(uint64_t token) {
  const Lock lock(state->mutex);
  auto& passes = state->passes;
  const auto is_it = [&](const auto& pass) { return pass.first == token; };
  passes.erase(std::remove_if(passes.begin(), passes.end(), is_it), passes.end());
}

// As `unobserved` in tracer/_compat/private.py, at a fraction of its cost.
py::object unobserved(const py::object& function, const py::tuple& args) {
  using Overrides = at::impl::PythonTorchFunctionTLS;
  const c10::impl::ExcludeDispatchKeyGuard below(kAboveTheKernel);
  const auto before = Overrides::get_disabled_state();
  Overrides::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  PyObject* const result = (InPython(), PyObject_Call(function.ptr(), args.ptr(), nullptr));
  if (!Stopwatch::mine().depth) charge(0, 0);
  Overrides::set_disabled_state(before);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Binds a function that needs the mutex and nothing of Python.
template <class Result, class... Args>
auto locked(Result (*function)(Args...)) {
  return [function](Args... args) {
    const Lock lock(state->mutex);
    return function(args...);
  };
}

StorageState& of(const at::Tensor& tensor) { return state->storages.of(tensor); }

}  // namespace

PYBIND11_MODULE(nandbg_native, m) {
  using Tensor = const at::Tensor&;
  limit_vector_width(64);
  state = new State;
#ifndef _WIN32
  // Otherwise a child could inherit the mutex, held by a thread that it does not have.
  const auto unlock = [] { state->mutex.unlock(); };
  pthread_atfork(
      [] { state->mutex.lock(); }, unlock, [] { state->mutex.unlock(), has_forked = true; });
#endif

  m.def("start", start).def("stop", stop).def("set_recording", set_recording);
  m.def("set_step", set_step).def("append", append);
  m.def("measure", measure_all).def("parameters_of", parameters_of);
  m.def("begin_backward", begin_backward).def("end_backward", end_backward);
  m.def("set_calm", set_calm).def("calm_loss", calm_loss).def("calm_step", calm_step);
  m.def("calm_gradients", calm_gradients).def("calm_update", [] { state->is_updating = true; });
  m.def("was_ordinary", was_ordinary);
  m.def("allow_tape", allow_tape).def("restart_tape", restart_tape).def("take_tape", take_tape);
  m.def("keep_tape_whole", locked(+[] { state->tape.keeps_whole = true; }));
  m.def("may_cut_tape", locked(+[] { state->tape.may_cut = true; }));
  m.def("tape_id", tape_id).def("begin_graph", begin_graph).def("end_graph", end_graph);
  m.def("dtype_numbered", [](int number) { return dtype_object(at::ScalarType(number)); });
  m.def("unobserved", unobserved);
  m.def("hide_thread", [](bool hide) { return std::exchange(this_thread().is_hidden, hide); });
  m.def("stack_hash", [] { return current_stack(nullptr).hash; });
  m.def("limit_vector_width", limit_vector_width);
  m.def("scan", [](Tensor tensor) {
    const bool is_known = is_ordinary(tensor) && tensor.is_cpu() && row_adder(tensor.scalar_type());
    return is_known ? std::optional(as_tuple(scan(tensor))) : std::nullopt;
  });
  m.def("add_hold", add_hold).def("release_holds", release_holds).def("take_holds", take_holds);
  m.def("allow_holds", locked(+[](int64_t bytes) { state->hold_allowance = bytes; }));
  m.def("attach", [](const py::buffer& memory) {
    void* const address = memory.request(true).ptr;
    const Lock lock(state->mutex);
    state->ring.attach(address);
  });
  m.def("position", locked(+[] { return state->ring.position(); }));
  m.def("distrust", distrust);
  m.def("forget_sites", locked(+[] { state->sites.clear(); }));
  m.def("forget_module", locked(+[](uint64_t address) { state->modules.erase(address); }));
  m.def("storage_count", locked(+[] { return state->storages.size(); }));
  m.def("writer", locked(+[](Tensor tensor) { return of(tensor).writer; }));
  m.def("is_marked", locked(+[](Tensor tensor) { return of(tensor).marks.is_set; }));
  m.def("mark", locked(+[](Tensor tensor, bool marked) { of(tensor).marks = {marked}; }));
  m.def("locate", locate_in);
  m.def("take_news", take_news).def("take_returned", take_returned).def("looks", routine_looks);
  m.def("forget_routines", locked(+[] { state->routines.clear(), state->routine_starts.clear(); }));
  m.def("coarsen", [] { state->is_ruined = true; });
  m.def("costs", locked(+[] {
          return std::vector<std::pair<uint64_t, int64_t>>(
              state->costs.begin(), state->costs.end());
        }));
  m.def("fallbacks", [] { return state->fallbacks.load(); });
  m.def("set_writer", locked(+[](Tensor tensor, uint64_t record, bool whole) {
          set_writer(tensor, record, whole, Stats{});
        }));
  m.def("allocation", locked(+[](Tensor tensor) { return of(tensor).allocation; }));
  m.def("set_allocation", locked(+[](Tensor tensor, Allocation allocation) {
          of(tensor).allocation = allocation;
        }));
}

}  // namespace nandbg
