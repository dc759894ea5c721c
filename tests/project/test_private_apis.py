"""Only clipcheck/torch_private.py uses a private API of torch. This reads the source, and imports none of it.

Source code does not say whose object `x` is in `x._name`. So every private name that a file does not keep to its
own objects counts as torch's, unless it is listed here.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("benchmarks", "clipcheck", "fixtures", "matrix", "reports", "runners", "suites")
HOME = "clipcheck/torch_private.py"

OF_PYTHON = {"_replace", "_asdict", "_fields", "_make", "_exit", "_current_frames", "_Py_DumpTraceback"}
OF_PYTHON |= {"_bootstrap_inner", "_getframe"}
PLACEMENT_NAME = "_StridedShard"
"""Results and messages call the placement by this name, so it may appear as text."""

OF_FRAMEWORKS = {
    "clipcheck/adapters/accelerate_fsdp.py": {"_reset_state"},
    "clipcheck/adapters/automodel.py": {"_nemo_ep_local_expert_params"},
    "clipcheck/adapters/olmo_core.py": {"_clip_grad_norm"},
    "clipcheck/adapters/transformers.py": {"_clip_grad_norm", "_get_grad_norm"},
    "clipcheck/adapters/veomni.py": {"_extra_parallel_param_groups"},
    "clipcheck/capture/holders.py": {"_hp_grad", "_main_grad_fp32"},
    "clipcheck/recording/rank/losses.py": {"_VocabParallelCrossEntropy"},
}
PATCHED_BY_SIM = {
    "clipcheck/sim/attention.py": {
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG",
        "_flash_attention_backward",
        "_flash_attention_forward",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_backward",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    },
    "clipcheck/sim/autocast.py": {
        "_convolution",
        "_scaled_dot_product_flash_attention",
        "_thnn_fused_gru_cell",
        "_thnn_fused_lstm_cell",
    },
    "clipcheck/sim/cuda_module.py": {
        "_is_in_bad_fork",
        "_lazy_call",
        "_lazy_init",
        "_record_memory_history",
        "_set_allocator_settings",
    },
    "clipcheck/sim/gpu_operators.py": {"_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"},
    "clipcheck/sim/device.py": {"_has_compatible_shallow_copy_type", "_local_scalar_dense", "_to_copy", "_unique2"},
    "clipcheck/sim/groups.py": {
        "_end_coalescing",
        "_get_sequence_number_for_group",
        "_get_split_source",
        "_start_coalescing",
    },
}
"""The simulator is a backend of torch, and replaces these internals."""
HOOKED_BY_THE_RECORDER = {
    "clipcheck/capture/frameworks/__init__.py": {"_PipelineStageBase"},
    "clipcheck/capture/frameworks/deepspeed.py": {"_dp_group", "_hp_mapping", "_z3_optimizer"},
    "clipcheck/capture/frameworks/megatron.py": {"_get_model_param_range_map"},
    "clipcheck/capture/frameworks/torchrec.py": {
        "_max_gradient",
        "_model_parallel_name_to_sharded_tensor",
        "_norm_type",
    },
    "clipcheck/capture/heap.py": {"_BaseDataLoaderIter", "_PipelineStageBase", "_modules"},
}
"""The recorder finds these by name, since it must import nothing into a job that the job does not use."""
CHANGED_IN_A_TRIAL = {
    "clipcheck/aligning/rank/dropout.py": {
        "_efficient_attention_forward",
        "_flash_attention_forward",
        "_scaled_dot_product_attention_math",
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_flash_attention",
    },
    "clipcheck/aligning/rank/writes.py": {"_C"},
}
ALLOWED = OF_FRAMEWORKS | PATCHED_BY_SIM | HOOKED_BY_THE_RECORDER | CHANGED_IN_A_TRIAL


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def own_attributes(tree):
    """Return the names that the file's classes define, or assign through `self`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_self(node.value) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.FunctionDef):
                    names.add(statement.name)
                elif isinstance(statement, ast.AnnAssign):
                    names.add(ast.unparse(statement.target))
                elif isinstance(statement, ast.Assign):
                    names.update(map(ast.unparse, statement.targets))
    return names


def dotted_names(node, own):
    """Return the names by which this node could reach into another module or object."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases):
            return [f"{module}.{alias.name}" for alias in aliases]
        case ast.Attribute(value=owner, attr=name) if not (is_self(owner) and name in own):
            return [name]
        case ast.keyword(arg=str(name)):
            return [name]
        case ast.Constant(value=str(text)) if text != PLACEMENT_NAME and re.fullmatch(r"_\w+|torch\.[\w.]+", text):
            return [text]
    return []


def private_names(source):
    tree = ast.parse(source)
    own = own_attributes(tree)
    fragments = {piece for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for piece in node.values}
    nodes = (node for node in ast.walk(tree) if node not in fragments)
    parts = {part for node in nodes for name in dotted_names(node, own) for part in name.split(".")}
    return {part for part in parts if re.match(r"_[A-Za-z]", part)} - OF_PYTHON


@pytest.fixture(scope="module")
def found():
    """Map each source file to its private names. Files are read where they are, and not through the symlinks."""
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py") if path == path.resolve()]
    return {path.relative_to(ROOT).as_posix(): private_names(path.read_text(encoding="utf-8")) for path in paths}


def test_private_apis_of_torch_are_used_in_one_module(found):
    assert "_local_tensor" in found[HOME]
    strays = {path: names - ALLOWED.get(path, set()) for path, names in found.items() if path != HOME}
    assert {path: names for path, names in strays.items() if names} == {}, f"Move these uses into {HOME}."


def test_every_listed_exception_is_still_needed(found):
    assert {path: names - found[path] for path, names in ALLOWED.items() if names - found[path]} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", {"_dynamo"}),
        ("from torch.utils._pytree import tree_leaves", {"_pytree"}),
        ("from torch.distributed.tensor.placement_types import _StridedShard", {"_StridedShard"}),
        ("torch._C._to_dlpack(x)", {"_C", "_to_dlpack"}),
        ("self._spec = grad._spec", {"_spec"}),
        ("getattr(grad, '_local_tensor')", {"_local_tensor"}),
        ("importlib.import_module('torch._dynamo')", {"_dynamo"}),
        ("vars(torch.cuda).update(_lazy_init=None)", {"_lazy_init"}),
        ("class A(nn.Module):\n def f(self): return self._modules", {"_modules"}),
        ("class A(Stage):\n def _greet(self): return super()._greet()", {"_greet"}),
        ("f'{stem}_copy of {grad._spec}'", {"_spec"}),
        ("class A:\n def _f(self): self._n = self._f()._replace(x=torch.__version__)", set()),
    ],
)
def test_each_way_to_reach_a_private_name_is_seen(source, expected):
    assert private_names(source) == expected
