"""Looking for each landmark in the installed torch, and for the other names that fail in silence.

Each function gives the names that are not where the tracer expects them.
"""

import ast
import importlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nandbg.tracer._compat import landmarks, private
from nandbg.tracer._compat.landmarks import Functions

_TORCH = Path(torch.__file__).parent


def moved_for_lines() -> Iterator[str]:
    yield from _absent(landmarks.BACKWARD_FILE, landmarks.CUSTOM_FUNCTION_FILE, landmarks.VMAP_FILE)
    yield from _absent(landmarks.AMP_FOLDER, landmarks.DISTRIBUTED_FOLDER)
    yield from _absent(*landmarks.OPTIMIZER_FILES)
    yield from _undefined(
        landmarks.LOSS_SCALING,
        landmarks.RECOMPUTING,
        Functions(landmarks.CLIPPING_FILE, ("clip_grad_norm_",)),
        Functions("autograd/graph.py", (landmarks.ENGINE,)),
        Functions("_tensor.py", (landmarks.STORAGE_FOR_PICKLING, landmarks.PICKLERS[1])),
        Functions("multiprocessing/reductions.py", landmarks.PICKLERS[:1]),
    )
    leaf = torch.ones(2, 2, requires_grad=True)
    base = leaf * 1
    view = base[0].mul_(2)
    yield from _unlike(landmarks.NODES_MADE_AFTERWARDS, (base, view))
    summed = leaf.sum().grad_fn
    if not (summed and re.fullmatch(landmarks.BUILT_IN_NODE, summed.name())):
        yield "SumBackward0"
    elif type(summed.next_functions[0][0]).__name__ != landmarks.LEAF_NODE:
        yield landmarks.LEAF_NODE


def moved_for_the_mode() -> Iterator[str]:
    """Without these the Python probe could change the program's results."""
    leaf = torch.ones(2, 2, requires_grad=True)
    results = [leaf.prod(), leaf.prod(0), leaf.cumprod(0), leaf.masked_fill(leaf > 0, leaf[0, 0])]
    yield from _unlike(landmarks.MODE_SENSITIVE_NODES, [*results, torch.ormqr(leaf, leaf[0], leaf)])
    yield from _lacking(torch.ops.aten, *landmarks.MODE_SENSITIVE_OPS)


def moved_for_compiling(probe: str) -> Iterator[str]:
    yield from _absent(*landmarks.GRAPH_RUNNERS)
    yield from _undefined(landmarks.COMPILED_CALL)
    yield from _lacking(torch, landmarks.INDUCTOR_BACKEND)
    yield from _lacking(torch._C._dynamo.eval_frame, "set_code_exec_strategy", "_FrameExecStrategy")
    if probe == "python":
        hooks = ("ignore_compile_internals", "supports_higher_order_operators")
        yield from _lacking(TorchDispatchMode, *hooks)
    graph = getattr(importlib.import_module(landmarks.INDUCTOR_MODULE), landmarks.INDUCTOR_GRAPH)
    yield from (name for name in landmarks.GRAPH_FIELDS if name not in graph.__annotations__)
    generated = torch.fx.symbolic_trace(lambda x: x + 1).forward.__code__
    if not generated.co_filename.startswith(landmarks.FX_SOURCE):
        yield landmarks.FX_SOURCE
    cache = importlib.import_module("torch._inductor.runtime.cache_dir_utils").default_cache_dir()
    if landmarks.INDUCTOR_CACHE not in cache:
        yield landmarks.INDUCTOR_CACHE


def moved_for_samples() -> Iterator[str]:
    if "fetch" not in private.worker_loop().co_names:
        yield "the call of fetch in a DataLoader's worker"


def _absent(*paths: str) -> Iterator[str]:
    return (path for path in paths if not (_TORCH / path).exists())


def _undefined(*expected: Functions) -> Iterator[str]:
    for file, names in expected:
        tree = ast.parse((_TORCH / file).read_bytes() if (_TORCH / file).exists() else "")
        defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        yield from (f"{name} in {file}" for name in names if name not in defined)


def _lacking(owner: object, *names: str) -> Iterator[str]:
    return (name for name in names if not hasattr(owner, name))


def _unlike(nodes: Iterable[str], results: Iterable[torch.Tensor]) -> Iterator[str]:
    for name, result in zip(nodes, results, strict=True):
        if result.grad_fn is None or result.grad_fn.name() != name:
            yield name
