"""Saves and restores an SB3 model: its networks, optimisers, counters, replay buffer and log."""

import os
import zipfile
from numbers import Number
from typing import Any

import torch
from stable_baselines3.common.save_util import recursive_getattr

from safevec._inheritance.carried import global_generators
from safevec._training.attributes import Attributes, Saved
from safevec._training.replay_buffer import SavedBuffer

# These attributes of a model belong to one process.
_NOT_SAVED = ("start_time", "_total_timesteps", "_num_timesteps_at_start", "device", "verbose", "tensorboard_log")
_ALWAYS_SAVED = ("_last_obs", "_last_original_obs", "_last_episode_starts")
_NOISE = ("exploration_mat", "exploration_matrices")


class SavedLearner:
    """Is made when ``learn`` begins, and so knows the hyperparameters as the script has given them."""

    def __init__(self, model: Any) -> None:
        self._model = model
        networks, self._variables = model._get_torch_save_params()
        own_names = {name.partition(".")[0] for name in (*networks, *self._variables)}
        # SB3's own list of what not to save is of no use here: it has state on it, such as a recurrent policy's memory.
        parts = set(map(id, model.policy.modules()))
        aliases = [name for name, value in vars(model).items() if id(value) in parts or "batch_norm_stats" in name]
        skipped = {*own_names, *_NOT_SAVED, *aliases}
        self._attributes = Attributes(model, "model", skipped, _ALWAYS_SAVED)
        self._network_settings = _settings_of(model)
        buffer = getattr(model, "replay_buffer", None)
        self._buffer = None if buffer is None else SavedBuffer(buffer)
        self._noise: list[dict[str, torch.Tensor]] = []  # ``read`` finds this, for ``restore_random_state``.

    def describe(self) -> dict[str, str]:
        """Return what must be the same for a checkpoint to be of this run."""
        policy = self._model.policy
        layers = []
        for module in policy.modules():
            shapes = ["x".join(map(str, each.shape)) for each in module.parameters(recurse=False)]
            if shapes or not any(module.children()):
                layers.append(f"{type(module).__name__}({', '.join(shapes)})")
        return {"algorithm": type(self._model).__name__, "network": " ".join(layers)}

    def write(self, archive: zipfile.ZipFile) -> Saved:
        """Add the large parts to the checkpoint, and return all else."""
        model = self._model
        variables = {name: recursive_getattr(model, name).detach() for name in self._variables}
        noise = [{name: getattr(each, name).detach() for name in _NOISE} for each in _noise_sources(model)]
        with archive.open("networks.pt", "w", force_zip64=True) as file:
            torch.save({"states": model.get_parameters(), "variables": variables, "noise": noise}, file)
        return {
            "attributes": self._attributes.save(),
            "settings_at_first": self._network_settings,
            "settings": _settings_of(model),
            "replay_buffer": None if self._buffer is None else self._buffer.write(archive),
            "log": _read_log(model.logger),
            "generators": global_generators.save(),
            "cuda_generators": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        }

    def changed_by_script(self, saved: Saved) -> list[str]:
        """Return the names of the hyperparameters that the script now gives differently."""
        return self._attributes.changed_by_script(saved["attributes"])

    def read(self, archive: zipfile.ZipFile, saved: Saved) -> list[str]:
        """Restore all but the random state. Return the names of what could not be brought back."""
        model = self._model
        with archive.open("networks.pt") as file:
            networks = torch.load(file, map_location=model.device, weights_only=False)
        for name, state in networks["states"].items():
            _load_state(recursive_getattr(model, name), state)
        for name in networks["variables"].keys() & self._variables:
            if (variable := recursive_getattr(model, name)).requires_grad:  # Any other is a constant of the script's.
                variable.detach().copy_(networks["variables"][name])
        self._noise = networks["noise"]
        lost = self.restore_attributes(saved)
        if self._buffer is not None:
            lost += self._buffer.read(archive, saved["replay_buffer"])
        _restore_log(model.logger, saved["log"])
        return lost

    def restore_attributes(self, saved: Saved) -> list[str]:
        """Restore the model's counters, and whatever a callback has changed in it."""
        lost = self._attributes.restore(saved["attributes"])
        for key, value in saved["settings"].items():
            if saved["settings_at_first"].get(key) == self._network_settings.get(key):  # Otherwise the script wins.
                _put_setting(self._model, key, value)
        self._model._num_timesteps_at_start = self._model.num_timesteps  # SB3 counts its steps a second from here.
        return lost

    def restore_random_state(self, saved: Saved, had_drawn_noise: bool) -> None:
        """Restore the global generators. SB3 has just drawn the noise of ``use_sde``, which is drawn or put back."""
        global_generators.restore(saved["generators"])
        for device, state in enumerate(saved["cuda_generators"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state, device)
        model = self._model
        if had_drawn_noise:
            for source, noise in zip(_noise_sources(model), self._noise, strict=False):
                vars(source).update(noise)
        elif model.use_sde:
            getattr(model, "actor", model.policy).reset_noise(model.n_envs)


def _noise_sources(model: Any) -> list[Any]:
    """Return the distributions that keep the noise of ``use_sde``."""
    distributions = (getattr(module, "action_dist", None) for module in model.policy.modules())
    return [each for each in distributions if hasattr(each, _NOISE[0])]


def _settings_of(model: Any) -> dict[tuple[Any, ...], Any]:
    """Return what a callback may change beside the weights: which are frozen, and each optimiser's settings."""
    settings: dict[tuple[Any, ...], Any] = {
        ("requires_grad", name): each.requires_grad for name, each in model.policy.named_parameters()
    }
    for name in model._get_torch_save_params()[0]:
        for number, group in enumerate(getattr(recursive_getattr(model, name), "param_groups", ())):
            settings.update({(name, number, key): value for key, value in group.items() if key != "params"})
    return settings


def _put_setting(model: Any, key: tuple[Any, ...], value: Any) -> None:
    if key[0] == "requires_grad":
        model.policy.get_parameter(key[1]).requires_grad_(value)
    elif (optimizer := recursive_getattr(model, key[0])) is not None:
        optimizer.param_groups[key[1]][key[2]] = value


def _load_state(target: Any, state: dict[str, Any]) -> None:
    if target is None:  # The script no longer learns the entropy coefficient.
        return
    if isinstance(target, torch.optim.Optimizer):  # Its settings come later, since the script may have changed some.
        state = {**state, "param_groups": target.state_dict()["param_groups"]}
    target.load_state_dict(state)


def _files_of(logger: Any) -> dict[str, Any]:
    """Return the writers of ``progress.csv`` and the like, which empty their files when the script starts."""
    files = {getattr(getattr(each, "file", None), "name", None): each for each in logger.output_formats}
    return {os.path.basename(path): each for path, each in files.items() if type(path) is str and os.path.isfile(path)}


def _read_log(logger: Any) -> Saved:
    files = {}
    for name, writer in _files_of(logger).items():
        writer.file.flush()
        with open(writer.file.name, "rb") as file:
            files[name] = file.read(), getattr(writer, "keys", None)
    # The figures of the last update are written out only after the next rollout.
    pending = {key: value for key, value in logger.name_to_value.items() if isinstance(value, Number | str)}
    return {"files": files, "pending": [(key, value, logger.name_to_excluded[key]) for key, value in pending.items()]}


def _restore_log(logger: Any, saved: Saved) -> None:
    for name, writer in _files_of(logger).items():
        if name in saved["files"]:
            content, columns = saved["files"][name]
            writer.file.flush()
            with open(writer.file.name, "wb") as file:
                file.write(content)
            writer.file.seek(0, os.SEEK_END)
            if columns is not None:
                writer.keys = columns
    for key, value, excluded in saved["pending"]:
        logger.record(key, value, excluded)
