"""Ray: passing the run on to actors and tasks, telling Tune's trials apart, and seeing failures.

This file does not import torch, since a driver may not.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from nandbg._base.notices import swallowing
from nandbg._format.evidence import OTHER_MACHINES
from nandbg._store.launch import VARIABLE, Launch
from nandbg.tracer._frameworks import ray_script
from nandbg.tracer._torch.patches import Patches

_Original = Callable[..., Any]
_TRIAL_INFO = "__trial_info__"  # where Tune puts it in a trainable's config


class Traced(Protocol):
    """What the follower needs of this process's tracer."""

    is_root: bool

    def note_unwatched(self, what: str) -> None: ...

    def part_ended(self, error: BaseException | None) -> None: ...

    def class_loaded(self) -> None: ...


class RayFollower:
    """Wraps Ray's calls for the life of the process, so that its workers join the current run."""

    def __init__(
        self, session: Callable[[], Traced | None], enter_trial: Callable[[str], None]
    ) -> None:
        self._session, self._enter_trial = session, enter_trial
        self._is_worker = "RAY_RAYLET_PID" in os.environ
        # What a new worker has in its environment anyway. A worker's children get what it got.
        self._given = os.environ.get(VARIABLE) if self._is_worker else None
        self._machines: int | None = None
        self._patches = patches = Patches()
        patches.after_import("ray", self._patch_core)
        patches.after_import("ray.tune.trainable.trainable", self._patch_tune)
        if self._is_worker:
            patches.after_import("torch", _fetch_script)

    def _patch_core(self, ray: Any) -> None:
        self._patches.wrap(ray.actor.ActorClass, "_remote", self._create_actor)
        self._patches.wrap(ray.remote_function.RemoteFunction, "_remote", self._submit_task)
        self._patches.wrap(ray.exceptions.RayTaskError, "__init__", self._task_failed)
        self._patches.after_import(
            "ray._private.node",
            lambda node: self._patches.wrap(node.Node, "start_raylet", self._start_raylet),
        )
        self._patches.after_import(
            "ray._private.function_manager",
            lambda module: self._patches.wrap(
                module.FunctionActorManager, "_load_actor_class_from_gcs", self._load_actor_class
            ),
        )

    def _patch_tune(self, module: Any) -> None:
        self._patches.wrap(module.Trainable, "reset", self._reuse_actor)

    def _start_raylet(self, start: _Original, *args: Any, **kwargs: Any) -> Any:
        self._given = os.environ.get(VARIABLE)
        return start(*args, **kwargs)

    def _load_actor_class(self, load: _Original, *args: Any, **kwargs: Any) -> Any:
        """An actor may itself be an environment, and Ray is about to take its methods for good."""
        loaded = load(*args, **kwargs)
        if session := self._session():
            session.class_loaded()
        return loaded

    def _create_actor(self, create: _Original, *args: Any, **options: Any) -> Any:
        # Ray explains a bad runtime_env better.
        with swallowing("passing the run on to an actor"):
            trial = _trial_in((options.get("kwargs") or {}).get("config"))
            if joined := self._with_the_run(options.get("runtime_env") or {}, trial):
                options["runtime_env"] = sys.modules["ray.runtime_env"].RuntimeEnv(**joined)
        return create(*args, **options)

    def _submit_task(self, submit: _Original, *args: Any, **options: Any) -> Any:
        with swallowing("passing the run on to a task"):
            info = json.loads(options.get("serialized_runtime_env_info") or "{}")
            if joined := self._with_the_run(json.loads(info.get("serializedRuntimeEnv", "{}"))):
                info["serializedRuntimeEnv"] = json.dumps(joined, sort_keys=True)
                options["serialized_runtime_env_info"] = json.dumps(info)
        return submit(*args, **options)

    def _with_the_run(
        self, runtime_env: dict[str, Any], trial: str | None = None
    ) -> dict[str, Any] | None:
        """None where the worker joins the run unaided, and can be one that Ray has ready."""
        ray, launch = sys.modules["ray"], Launch.inherited()
        if launch is None or not ray.is_initialized():
            return None
        self._allow_for_other_machines(ray)
        own = runtime_env.get("env_vars") or {}
        inherited = {**(ray.get_runtime_context().runtime_env.get("env_vars") or {}), **own}
        if os.environ[VARIABLE] == self._given and not (trial or "PYTHONPATH" in inherited):
            return None
        # On another machine, the id of this run's parent process may be anyone's.
        launch = replace(launch, trial=trial or launch.trial, parent=None)
        added = launch.variables({"PYTHONPATH": "${PYTHONPATH}", **inherited})
        return {**runtime_env, "env_vars": {**own, **added}}

    def _allow_for_other_machines(self, ray: Any) -> None:
        session = self._session()
        if self._is_worker and not (session and session.is_root):  # a worker starts a job's driver
            return
        if self._machines is None:
            alive = [node for node in ray.nodes() if node["Alive"]]
            self._machines = len({node["NodeManagerHostname"] for node in alive})
            if self._machines > 1:
                ray_script.publish(ray)
        if self._machines > 1 and session:
            session.note_unwatched(OTHER_MACHINES)

    def _reuse_actor(self, reset: _Original, trainable: Any, *args: Any, **kwargs: Any) -> Any:
        if trial := _trial_in(args[0] if args else kwargs.get("new_config")):
            self._enter_trial(trial)
        return reset(trainable, *args, **kwargs)

    def _task_failed(self, wrap: _Original, wrapped: Any, *args: Any, **kwargs: Any) -> None:
        """Ray hands the exception to the caller, and the worker lives on."""
        wrap(wrapped, *args, **kwargs)
        error, session = sys.exception(), self._session()
        if error is not None and session is not None:
            session.part_ended(error)


def _fetch_script(_torch: object) -> None:
    ray = sys.modules.get("ray")
    if ray and hasattr(ray, "is_initialized") and ray.is_initialized():
        ray_script.fetch(ray)


def _trial_in(config: object) -> str | None:
    info = config.get(_TRIAL_INFO) if isinstance(config, dict) else None
    return getattr(info, "trial_id", None)
