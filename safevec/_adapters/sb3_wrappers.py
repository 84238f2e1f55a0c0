"""Saves and restores the state of SB3's vector wrappers, which live in the trainer."""

import base64
import pickle
from types import FrameType
from typing import Any

from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage

from safevec._replay import outputs
from safevec._warnings import warn

# These attributes of each class change as it is stepped.
_STATE: dict[type, tuple[str, ...]] = {
    VecNormalize: ("obs_rms", "ret_rms", "returns", "old_obs", "old_reward"),
    VecFrameStack: ("stacked_obs",),
    VecMonitor: ("episode_count", "episode_returns", "episode_lengths"),
    VecTransposeImage: (),
    vec_env.VecCheckNan: (),
    vec_env.VecExtractDictObs: (),
}


def wrappers_of(venv: Any) -> list[VecEnvWrapper]:
    """Return the wrappers of a vector environment, from the inside out."""
    wrappers = []
    while isinstance(venv, VecEnvWrapper):
        wrappers.append(venv)
        venv = venv.venv
    return wrappers[::-1]


def asking_through(venv: Any, frame: FrameType | None) -> list[VecEnvWrapper]:
    """Return the wrappers that are passing the question for an attribute on to ``venv``, from the inside out.

    A wrapped environment has no reference to its wrappers, so they can be found only on the stack.
    """
    outermost = None
    while frame is not None and frame.f_code.co_name in ("getattr_recursive", "getattr_depth_check", "__getattr__"):
        outermost = frame.f_locals.get("self")
        frame = frame.f_back
    return wrappers_of(outermost) if isinstance(outermost, VecEnvWrapper) and outermost.unwrapped is venv else []


def unknown_among(wrappers: list[Any]) -> list[str]:
    """Return the names of the wrappers whose state is not known. A subclass may have more than its base."""
    return [type(wrapper).__name__ for wrapper in wrappers if type(wrapper) not in _STATE]


def known_state_of(wrapper: Any) -> list[str]:
    """Return the names of the attributes that are known to change as this wrapper is stepped."""
    return [name for kind, own in _STATE.items() if isinstance(wrapper, kind) for name in own]


def states_of(wrappers: list[Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the known state of each wrapper."""
    states = []
    for wrapper in wrappers:
        state = {name: vars(wrapper)[name] for name in known_state_of(wrapper) if name in vars(wrapper)}
        if isinstance(wrapper, VecMonitor):
            state["file"] = outputs.read_files_of([wrapper])
        states.append((type(wrapper).__name__, state))
    return states


def restore_states(wrappers: list[Any], states: list[tuple[str, dict[str, Any]]]) -> bool:
    """Put back what ``states_of`` returned. Return False, and change nothing, if it is of other wrappers."""
    if [name for name, _ in states] != [type(wrapper).__name__ for wrapper in wrappers]:
        return False
    for wrapper, (_, state) in zip(wrappers, states, strict=True):
        outputs.restore_files_of([wrapper], state.get("file", ()))
        vars(wrapper).update({name: value for name, value in state.items() if name != "file"})
    return True


def save(wrappers: list[Any]) -> str:
    """Return the wrappers' state as text, which JSON can hold."""
    _warn_of_unknown(wrappers)
    return base64.b64encode(pickle.dumps(states_of(wrappers), 5)).decode()


def load(wrappers: list[Any], saved: str | None, observations: Any) -> Any:
    """Restore the wrappers. Return the innermost environment's ``observations`` as the outermost would show them."""
    if not wrappers:
        if saved is not None:
            warn(
                "this state includes that of SB3's wrappers, which is left out. Call load_state_dict on the outermost "
                "wrapper, as state_dict was.",
                stacklevel=3,
            )
        return observations
    _warn_of_unknown(wrappers)
    states = [] if saved is None else pickle.loads(base64.b64decode(saved))
    is_restored = restore_states(wrappers, states)
    names = [type(wrapper).__name__ for wrapper in wrappers if _STATE.get(type(wrapper))]
    if names and not is_restored:
        warn(
            f"this state was saved without these wrappers, so it has nothing for {', '.join(names)}. Call "
            "state_dict on the outermost wrapper, as load_state_dict is.",
            stacklevel=3,
        )
    for wrapper in wrappers:
        if not isinstance(wrapper, VecFrameStack):
            observations = shown_by(wrapper, observations)
        elif is_restored:
            observations = current_stack(wrapper.stacked_obs)
        else:
            observations = wrapper.stacked_obs.reset(observations)
    return observations


def _warn_of_unknown(wrappers: list[Any]) -> None:
    if names := unknown_among(wrappers):
        warn(f"safevec does not know the state of {', '.join(names)}. If it has any, save it too.", stacklevel=4)


def shown_by(wrapper: Any, observations: Any) -> Any:
    """Return what a wrapper makes of some observations, without changing it. Callers handle a frame stack."""
    if isinstance(wrapper, VecNormalize):
        return wrapper.normalize_obs(observations)
    if isinstance(wrapper, VecTransposeImage):
        return wrapper.transpose_observations(observations)
    return observations[wrapper.key] if isinstance(wrapper, vec_env.VecExtractDictObs) else observations


def current_stack(stack: Any) -> Any:
    """Return a copy of what one of SB3's ``StackedObservations`` holds."""
    if hasattr(stack, "sub_stacked_observations"):
        return {key: current_stack(part) for key, part in stack.sub_stacked_observations.items()}
    return stack.stacked_obs.copy()
