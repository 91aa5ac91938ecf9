"""The hooks on two sources of values outside any op: loading state, and NumPy's errors."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from nandbg.tracer._compat.private import persistent_buffers
from nandbg.tracer._inquiry.settings import Settings
from nandbg.tracer._journal.sites import Sites
from nandbg.tracer._lineage.outside.errors import Errors
from nandbg.tracer._probes.switch import Switch
from nandbg.tracer._torch.patches import Patches

_SHOWS_A_WARNING = "_showwarnmsg"  # unlike `showwarning`, no program replaces it
_NUMPY_ERRORS = ("invalid value encountered", "divide by zero encountered", "overflow encountered")


class SourceHooks:
    """Notes where a state was loaded, and where NumPy warned of a value that it made."""

    def __init__(self, switch: Switch, sites: Sites, settings: Settings, errors: Errors) -> None:
        self._switch, self._sites, self._settings, self._errors = switch, sites, settings, errors

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, "load_state_dict", self._load)
        patches.wrap(Optimizer, "load_state_dict", self._load)
        patches.wrap(warnings, _SHOWS_A_WARNING, self._show)

    def _load(self, load: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(owner, *args, **kwargs)
        if self._switch.is_on:
            self._switch.guarded(self._loaded, owner, getattr(result, "missing_keys", ()))
        return result

    def _loaded(self, owner: nn.Module | Optimizer, missing: list[str]) -> None:
        if isinstance(owner, Optimizer):
            states = [state for state in owner.state.values() if isinstance(state, dict)]
            values = [value for state in states for value in state.values()]
        else:
            named = dict([*owner.named_parameters(), *persistent_buffers(owner)])
            values = [named[name] for name in named.keys() - missing]
        tensors = [one for one in values if isinstance(one, Tensor)]
        self._settings.loaded(tensors, self._sites.here("load_state_dict", "input").id)

    def _show(self, show: Callable[..., Any], warning: warnings.WarningMessage) -> Any:
        is_numpys = warning.category is RuntimeWarning
        if is_numpys and self._switch.is_on and str(warning.message).startswith(_NUMPY_ERRORS):
            self._switch.guarded(self._errors.warned, str(warning.message))
        return show(warning)
