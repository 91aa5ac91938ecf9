// What the threads of one traced process share, and the way to its Python side.
//
// Locking: take `mutex` for a few lookups at a time. Never call Python or wait for the GIL while
// holding it, since a thread that has the GIL may be waiting for it.
#pragma once

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "holds.h"
#include "records.h"
#include "storages.h"
#include "timing.h"

namespace nandbg {

namespace py = pybind11;

// A spin lock. It is taken several times for each op and held for nanoseconds, so it is kept out of
// libc.
class Mutex {
 public:
  void lock() {
    while (taken_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      std::this_thread::yield();
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> taken_{false};
};
using Lock = std::lock_guard<Mutex>;

// tracer/_torch/ops.py's Op. Arguments are given by their position in the schema.
struct Op {
  using Positions = c10::SmallVector<int16_t, 4>;

  Effect effect;
  bool is_builtin, per_item, risky_in_place, only_picks, is_lift, is_set;
  bool is_marker, is_index_put, draws, asserts, gives_a_number, returns_what_it_writes;
  uint64_t tape_reads;  // a bit for each position
  Cut cut;
  Reach reach;
  Scaling scaling;
  int source, writes_if, non_blocking, pole;  // or -1
  size_t argument_count;
  c10::DispatchKeySet autocast;  // the keys under which it casts and calls itself again
  Positions reads, writes, fresh, dtypes;
  int number;         // Python's name for it
  py::handle python;  // never freed, like this
  std::string name;
};

struct Site {
  uint32_t id = 0;
  bool in_node = false;      // its records link to the autograd node that is running
  bool is_in_torch = false;  // that node is one of torch's own, and no hook is running
  bool is_forward = false;
  bool is_for_a_kernel = false;  // it allocates what a Function's own kernel may write
};

// An autograd node's site, and its record if it has one.
struct Node {
  uint32_t site = 0;
  uint64_t record = 0;
};

// The op that made the autograd node with this number.
struct Maker {
  uint64_t sequence = -1, record = 0;
  uint32_t thread = 0, site = 0;
};

// tracer/_probes/routines.py's Lesson.
struct Lesson {
  bool is_repeatable = false, is_born = false, is_input = false;
  int provenance = 0;
  bool is_deliberate = false, is_mask = false, is_linked = false;
};

// A routine test of a non-finite value.
struct Look {
  SharedLabel label;
  uint32_t site = 0;
  int64_t step = 0;
  uint64_t position = 0;
};

// How often Python has handled one kind of op on non-finite values. routines.h has the rules.
struct Routine {
  Lesson lesson;
  int sightings = 0;
  int64_t step = 0;  // of the last
  int in_step = 0, most_in_a_step = 0;
  Look look;  // the latest
};

template <class Value>
using ByHash = ska::flat_hash_map<uint64_t, Value>;
using Graph = ska::flat_hash_map<const void*, Node>;

// Everything that one install() has learnt.
struct State {
  py::object python;  // callbacks.py's Callbacks
  const PyObject* module_call = nullptr;
  std::atomic<bool> recording{false};
  std::atomic<int64_t> step{0};
  std::atomic<bool> is_ruined{false};    // so elements are no longer told apart
  std::atomic<uint64_t> fallbacks{0};    // ops that were handed to Python
  std::optional<uint64_t> calm_at;       // their number when Python last found nothing to judge
  std::atomic<bool> is_updating{false};  // calmly, in one of torch's own optimizers
  bool defers_cpu = false;

  Mutex mutex;
  Ring ring;
  Storages storages;
  Tape tape;
  Holds holds;
  int64_t hold_allowance = 0;   // so Python hears of the first
  bool has_far_values = false;  // since early warning last asked
  uint64_t ordinary_at = 0;     // the number of fallbacks then
  uint64_t trusted_since = 0;   // older statistics may have missed a write from outside torch
  uint64_t watched_since = 0;   // and these a write by an op, while the tracer was paused
  ByHash<Routine> routines;
  ska::flat_hash_set<uint64_t> routine_starts;
  ByHash<std::weak_ptr<const Birth>> lent;  // the births that Python keeps for C++, by their keys
  ska::flat_hash_map<const char*, const Op*> ops;  // by the address of the schema's name
  ByHash<int64_t> costs;  // nanoseconds by site, and under 0 those of the hooks
  ByHash<Site> sites;
  ByHash<uint32_t> modules, layouts, input_sites;
  ByHash<std::pair<uint32_t, bool>> node_sites;    // and whether it is a custom Function's
  std::vector<std::pair<uint64_t, Graph>> passes;  // the backward passes that are running
};

// Never freed, since another thread may be in a callback when the tracer stops.
inline State* state = nullptr;
// Under the state's mutex too. In a larger graph, the oldest nodes lose their forward line.
inline std::array<Maker, 1 << 17> makers;

inline uint64_t device_key(at::Device device) {
  return int(device.type()) << 8 | uint8_t(device.index());
}

// With the time that this thread has spent in Python since it was last charged.
[[gnu::noinline]] inline void charge(uint32_t site, int64_t cost) {
  cost += std::exchange(Stopwatch::mine().in_python, 0);
  const Lock lock(state->mutex);
  state->costs[state->costs.size() < kMaxEntries ? site : 0] += cost;
}

// Runs `call` with the GIL, leaving alone any Python exception that is on its way up.
template <class Call>
[[gnu::cold, gnu::noinline]] auto with_python(Call call) {
  const py::gil_scoped_acquire gil;
  const py::error_scope in_flight;
  const InPython timed;
  return call();
}

// Looks a key up, and on a miss has Python define it. Programs that keep making new shapes or
// code start over.
template <class Value, class Define>
[[gnu::cold, gnu::noinline]] Value defined(ByHash<Value>& known, uint64_t key, Define define) {
  const Value value = with_python(define);
  const Lock lock(state->mutex);
  if (known.size() >= kMaxEntries) known.clear();
  return known[key] = value;
}

template <class Value, class Define>
Value interned(ByHash<Value>& known, uint64_t key, Define define) {
  {
    const Lock lock(state->mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second;
  }
  return defined(known, key, define);
}

}  // namespace nandbg
