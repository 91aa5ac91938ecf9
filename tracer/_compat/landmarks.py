"""The names of torch's own files, functions and nodes that the tracer patches or looks for.

If torch renames one that is only looked for, nothing fails: a phase or a line is silently wrong.
So `survey.py` looks for each, in a test and in the self-check for an untested torch.
"""

from typing import NamedTuple

# Patched

ENGINE = "_engine_run_backward"  # in torch.autograd: every backward pass goes through it
STORAGE_FOR_PICKLING = "_typed_storage"  # Tensor's
INDUCTOR_MODULE, INDUCTOR_GRAPH = "torch._inductor.output_code", "CompiledFxGraph"
GRAPH_FIELDS = ("mutated_input_idxs", "fx_kwargs", "inductor_post_grad_graph_str", "cudagraph_info")
INDUCTOR_BACKEND = "_TorchCompileInductorWrapper"  # in torch: it gets each of Dynamo's graphs
# It is called with each frame that Dynamo might compile, before the dispatch modes are set aside.
DYNAMO_MODULE, DYNAMO_ENTRY = "torch._dynamo.convert_frame", "CatchErrorsWrapper"

# Looked for on the stack. A file is given by its path inside torch, or by the start of that.


class Functions(NamedTuple):
    """Some of the functions in one of torch's files."""

    file: str
    names: tuple[str, ...]


BACKWARD_FILE = "autograd/__init__.py"
VMAP_FILE = "_functorch/vmap.py"
CUSTOM_FUNCTION_FILE, CUSTOM_APPLY = "autograd/function.py", "Function.apply"
CLIPPING_FILE = "nn/utils/clip_grad.py"
OPTIMIZER_FILES = ("optim/", CLIPPING_FILE, "amp/grad_scaler.py")
LOSS_SCALING = Functions("amp/grad_scaler.py", ("scale",))  # part of the forward pass
RECOMPUTING = Functions("utils/checkpoint.py", ("backward", "recompute_fn"))
COMPILED_CALL = Functions("_dynamo/eval_frame.py", ("compile_wrapper",))
PICKLERS = ("reduce_tensor", "_reduce_ex_internal")
AMP_FOLDER, DISTRIBUTED_FOLDER = "amp/", "distributed/"
GRAPH_RUNNERS = ("_functorch/_aot_autograd/", "_inductor/")
FX_SOURCE, INDUCTOR_CACHE = "<eval_with_key>", "torchinductor_"  # where generated code is
RESUMED_FUNCTION = r"torch_dynamo_resume_in_|_at_\d+"  # what dynamo adds to a function's name
# Classes and methods whose names would not tell the user what they called.
CONTAINERS = ("Tensor", "Module", "Sequential")
PLUMBING = ("__call__", "apply", "backward", "forward", "wrapper", "inner")

# Autograd's nodes

LEAF_NODE = "AccumulateGrad"
BUILT_IN_NODE = r"(\w+)Backward\d+"  # its op's name in camel case, and the overload's number
# Autograd makes these after an in-place op on a view has returned, so the next op notices them.
NODES_MADE_AFTERWARDS = ("torch::autograd::CopySlices", "AsStridedBackward0")
# Under any dispatch mode torch takes another formula for these, which rounds differently.
MODE_SENSITIVE_NODES = (
    "ProdBackward0",
    "ProdBackward1",
    "CumprodBackward0",
    "MaskedFillBackward1",
    "OrmqrBackward0",
)
# And it decomposes these otherwise, as though their operand needed a gradient.
MODE_SENSITIVE_OPS = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals", "max_pool1d")
