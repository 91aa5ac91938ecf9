// A hash of this thread's Python stack, and the innermost module that is being called.
#pragma once

#include <Python.h>

#include <cstdint>

#include "portable.h"

// Reading the interpreter's own frames needs no GIL and makes no objects, but their layout is
// private. Other versions take the public way, which is slower.
#if PY_MINOR_VERSION <= 14 && !defined(Py_GIL_DISABLED) && !defined(NANDBG_PUBLIC_FRAMES)
#define NANDBG_DIRECT_FRAMES
#define Py_BUILD_CORE
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#endif

namespace nandbg {

inline uint64_t mixed(uint64_t hash, uint64_t value) {
  return folded_product(hash ^ value, 0x9E3779B97F4A7C15u);
}

inline uint64_t mixed(uint64_t hash, const void* pointer) {
  return mixed(hash, reinterpret_cast<uintptr_t>(pointer));
}

struct Stack {
  uint64_t hash = 1;
  PyObject* module = nullptr;  // borrowed from its running frame
};

#ifdef NANDBG_DIRECT_FRAMES

#if PY_MINOR_VERSION >= 14
// The low bits say how the reference is counted.
inline PyObject* object_in(_PyStackRef slot) {
  return reinterpret_cast<PyObject*>(slot.bits & ~uintptr_t{3});
}
#else
inline PyObject* object_in(PyObject* slot) { return slot; }
#endif

// Safe without the GIL: only this thread changes its frames, and it is here.
inline Stack current_stack(const PyObject* module_call) {
  Stack stack;
  const PyThreadState* const thread = PyGILState_GetThisThreadState();
  if (!thread) return stack;
#if PY_MINOR_VERSION >= 13
  const _PyInterpreterFrame* frame = thread->current_frame;
#else
  const _PyInterpreterFrame* frame = thread->cframe->current_frame;
#endif
  for (; frame; frame = frame->previous) {
#if PY_MINOR_VERSION >= 14
    if (frame->owner >= FRAME_OWNED_BY_INTERPRETER) continue;
#elif PY_MINOR_VERSION >= 12
    if (frame->owner == FRAME_OWNED_BY_CSTACK) continue;
#endif
#if PY_MINOR_VERSION >= 13
    const void *code = object_in(frame->f_executable), *instruction = frame->instr_ptr;
#else
    const void *code = frame->f_code, *instruction = frame->prev_instr;
#endif
    stack.hash = mixed(stack.hash, instruction);  // it lies inside its code object
    if (code == module_call && !stack.module) {
      PyObject* const self = object_in(frame->localsplus[0]);
      stack.module = self && PyCell_Check(self) ? PyCell_GET(self) : self;
    }
  }
  return stack;
}

#else

inline Stack current_stack(const PyObject* module_call) {
  Stack stack;
  if (!PyGILState_GetThisThreadState()) return stack;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame) {
    PyObject* const code = reinterpret_cast<PyObject*>(PyFrame_GetCode(frame));
    stack.hash = mixed(mixed(stack.hash, code), uint64_t(PyFrame_GetLasti(frame)));
    if (code == module_call && !stack.module) {
      PyObject* const locals = PyFrame_GetLocals(frame);
      stack.module = locals ? PyMapping_GetItemString(locals, "self") : nullptr;
      if (!stack.module) PyErr_Clear();
      Py_XDECREF(stack.module);
      Py_XDECREF(locals);
    }
    PyFrameObject* const caller = PyFrame_GetBack(frame);
    Py_DECREF(code);
    Py_DECREF(frame);
    frame = caller;
  }
  PyGILState_Release(gil);
  return stack;
}

#endif

}  // namespace nandbg
