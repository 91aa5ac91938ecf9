// Keeping torch from work that the observer has no use for, such as calls for an op's inner ops.
//
// Torch boxes the arguments of every inner op for a callback that then ignores them. Its own switch
// for that rebuilds the thread's lists of callbacks each time, which costs more than most ops save.
// So each thread finds the list that the dispatcher reads, and empties it for the length of an op.
#pragma once

#include <ATen/record_function.h>

#include <cstring>

namespace nandbg {

class Mute {
 public:
  // Does nothing while a profiler or another observer wants to see them.
  void begin(at::RecordFunctionCallback::StartCallback ours) {
    if (!std::exchange(has_searched_, true)) list_ = find_list(ours, has_searched_);
    is_on_ = list_ && list_->size() == 1 && list_->front().start_ == ours;
    if (is_on_) list_->set_size(0);
  }

  // Torch may have rebuilt the list meanwhile, and it is then left as it is.
  void end() {
    if (std::exchange(is_on_, false) && list_->empty()) list_->set_size(1);
  }

 private:
  using List = at::StepCallbacks::StartEndPairs;
  // The list is in the object that begins with the thread's settings, which has over 2 kB.
  static constexpr size_t kSearchedBytes = 1024;

  // It is private to torch, so it counts as found only once emptying it has been seen to work.
  [[gnu::cold, gnu::noinline]] static List* find_list(
      at::RecordFunctionCallback::StartCallback ours, bool& is_final) {
    const auto active = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
    if (!(is_final = active && active->callbacks_.size() == 1)) return nullptr;
    const auto* settings = reinterpret_cast<const char*>(&at::get_record_function_tls_());
    const size_t header = reinterpret_cast<const char*>(active->callbacks_.data()) -
                          reinterpret_cast<const char*>(&active->callbacks_);
    for (size_t offset = 0; offset < kSearchedBytes; offset += alignof(List)) {
      List* const list = reinterpret_cast<List*>(const_cast<char*>(settings) + offset);
      const bool is_inline = reinterpret_cast<char*>(list->data()) == settings + offset + header;
      if (!is_inline || list->size() != 1 || list->front().start_ != ours) continue;
      list->set_size(0);
      const bool works = !at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
      list->set_size(1);
      if (works) return list;
    }
    return nullptr;
  }

  List* list_ = nullptr;
  bool has_searched_ = false, is_on_ = false;
};

// A call's own copy of the callbacks is private, but an explicit instantiation may name it.
at::StepCallbacks& callbacks_of(at::RecordFunction& function);

template <at::StepCallbacks at::RecordFunction::* member>
struct CallbacksOf {
  friend at::StepCallbacks& callbacks_of(at::RecordFunction& function) { return function.*member; }
};
template struct CallbacksOf<&at::RecordFunction::step_callbacks_>;

// Torch asks whether to box the results only after the start callbacks. Others may want them.
inline void spare_results(const at::RecordFunction& function) {
  at::StepCallbacks& callbacks = callbacks_of(const_cast<at::RecordFunction&>(function));
  if (callbacks.callbacks_.size() == 1) callbacks.needs_outputs_ = false;
}

}  // namespace nandbg
