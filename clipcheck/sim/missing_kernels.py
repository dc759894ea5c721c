"""Lets a script import a library of GPU kernels that is not installed, and names the kernel if it then calls one.

Only an import that would end the script gets a placeholder. Code that looks for the library, or catches the
ImportError, still finds it missing, and takes its own fallback. So no placeholder is ever in `sys.modules`.
"""

import ast
import builtins
import functools
import linecache
import sys
from types import FrameType, ModuleType
from typing import Any, NoReturn

from clipcheck.core.importing import after_import
from clipcheck.core.rank_states import NotSimulated

_LIBRARIES = ("triton", "flash_attn", "flash_attn_interface", "flash_attn_3", "xformers", "liger_kernel")
_IMPORT_ERRORS = frozenset({"ImportError", "ModuleNotFoundError"})
_ANY_ERROR = _IMPORT_ERRORS | {"Exception", "BaseException"}


def _refuse(kernel: str) -> NoReturn:
    raise NotSimulated(f"the GPU kernel `{kernel}` cannot run")


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


class _Placeholder:
    """Stands for a module, a class, a decorator or a kernel. Definitions may use it, and training may not."""

    def __init__(self, name: str, is_kernel: bool = False) -> None:
        self.__name__, self._is_kernel = name, is_kernel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return _Placeholder(f"{self.__name__}.{name}")

    def __getitem__(self, grid: Any) -> Any:
        return self

    __or__ = __ror__ = __getitem__

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (type(self.__name__, (), {"__init__": lambda *args, **kwargs: _refuse(self.__name__)}),)

    def __instancecheck__(self, instance: Any) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.__name__.startswith("triton.") and not self._is_kernel:
            return self._call_triton(*args)
        if self._is_kernel or not _is_importing(sys._getframe()):
            _refuse(self.__name__)
        return self

    def _call_triton(self, *args: Any) -> Any:
        """Triton's own functions only define kernels and size their grids. A kernel takes its function's name."""
        if self.__name__ == "triton.cdiv":
            return -(-args[0] // args[1])
        if self.__name__ == "triton.next_power_of_2":
            return 1 << (args[0] - 1).bit_length()
        if len(args) == 1 and callable(args[0]):
            return _Placeholder(args[0].__name__, is_kernel=True)
        return self


@functools.cache
def _guarded_lines(file: str, errors: frozenset[str]) -> set[int]:
    """Return the lines of a source file on which one of these errors is caught, and not raised again."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Try):
            caught = [handler.type for handler in node.handlers if not _ends_the_script(handler.body[-1])]
        elif isinstance(node, ast.With):
            caught = [item.context_expr for item in node.items if "suppress(" in ast.unparse(item)]
        else:
            continue
        if any(errors & _names_in(expression) for expression in caught):
            lines.update(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return lines


def _ends_the_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Raise) or "exit(" in ast.unparse(statement)


def _names_in(caught: ast.expr | None) -> set[str]:
    return {node.id for node in ast.walk(caught) if isinstance(node, ast.Name)} if caught else {"BaseException"}


def _would_be_caught(frame: FrameType | None) -> bool:
    """A handler of any error counts only around the import itself. Further out, it reports a crash of the script."""
    errors = _ANY_ERROR
    while frame is not None:
        file = frame.f_code.co_filename
        if file.endswith(".py") and file != __file__:
            if frame.f_lineno in _guarded_lines(file, errors):
                return True
            if frame.f_code.co_name != "<module>":
                errors = _IMPORT_ERRORS
        frame = frame.f_back
    return False


def _refuse_triton_launches(module: ModuleType) -> None:
    """Where Triton is installed, its kernels are defined as usual."""
    module.KernelInterface.__getitem__ = lambda kernel, grid: _refuse(_name_of(kernel))


def _name_of(kernel: Any) -> str:
    while hasattr(kernel, "fn"):  # an autotuner holds a kernel, which holds a function
        kernel = kernel.fn
    return kernel.__name__


def _refuse_cuda_extensions(module: ModuleType) -> None:
    """An extension that is compiled on first use, as DeepSpeed's FusedAdam is, has no compiler here."""

    def refusing(load: Any) -> Any:
        @functools.wraps(load)
        def load_unless_for_cuda(name: str, sources: Any = (), *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("cuda_sources") or any(str(source).endswith(".cu") for source in sources):
                _refuse(name)
            return load(name, *([sources] if sources or args else []), *args, **kwargs)

        return load_unless_for_cuda

    vars(module).update(load=refusing(module.load), load_inline=refusing(module.load_inline))


def install() -> None:
    """Make the import statement give placeholders."""
    real_import = builtins.__import__

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        try:
            return real_import(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            library = name.partition(".")[0]
            is_missing = not level and library in _LIBRARIES and error.name == library
            is_for_torch = (globals or {}).get("__name__", "").startswith("torch.")  # which always has a fallback
            if not is_missing or is_for_torch or _would_be_caught(sys._getframe()):
                raise
        return _Placeholder(name if fromlist else library)

    vars(builtins).update(__import__=import_)
    after_import("triton.runtime.jit", _refuse_triton_launches)
    after_import("torch.utils.cpp_extension", _refuse_cuda_extensions)
