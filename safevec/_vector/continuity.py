"""What a learner must be told about an episode that a crash cut short."""

from collections.abc import Sequence
from typing import Any

from safevec._supervisor.seat import Seat
from safevec._transport.messages import CRASH_MARKER, Autoreset, Ended, Results, Revival
from safevec._vector.round import Round
from safevec._vector.store import Store

Info = dict[str, Any]


class Continuity:
    """Holds infos by reference: doors copy an info before they change it or hand it out."""

    def __init__(self, store: Store, autoreset: Autoreset, crash_reward: float) -> None:
        self._store, self._autoreset, self._crash_reward = store, autoreset, float(crash_reward)
        self.ever_reset: set[int] = set()
        self._step_infos: dict[int, Info] = {}
        self._reset_infos: dict[int, Info] = {}
        self._final_infos: dict[int, Info] = {}
        self._owed: dict[int, Ended] = {}  # real last steps that are not delivered yet
        self._reward_owed: dict[Seat, float] = {}  # for a step that must be invented
        self.has_leftovers = False  # if not, a step that brings no records need not be noted

    def note(self, envs: Sequence[int], results: Results | None, ended: Sequence[Ended], stepped: bool) -> None:
        """A step or a reset of ``envs`` has finished."""
        if self._owed:
            for env in envs:
                self._owed.pop(env, None)
        if stepped and self._step_infos and (results is None or len(results.infos) < len(envs)):
            for env in envs:
                self._step_infos.pop(env, None)
        for last in ended:
            self._final_infos[last.env] = last.info
        if results is not None:
            self._step_infos.update(results.infos)
            self._reset_infos.update(results.reset_infos)
            for env, parts in results.loose.items():
                self._store.loose[env] = parts
        self.has_leftovers = bool(self._owed or self._step_infos)

    def note_step_of_all(self, finished: Round) -> None:
        """``note``, where no observation is loose."""
        self._owed.clear()
        self._step_infos = finished.infos
        self._reset_infos |= finished.reset_infos
        for last in finished.ended:
            self._final_infos[last.env] = last.info
        self.has_leftovers = bool(finished.infos)

    def salvage(self, seat: Seat, records: list[Any], crashed: bool) -> None:
        self._reward_owed[seat] = self._crash_reward if crashed else 0.0
        for record in records:
            if type(record) is Ended:
                marker = {CRASH_MARKER: True} if crashed else {}
                self._owed[record.env] = record._replace(info={**record.info, **marker})
                self.has_leftovers = True

    def revival(self, seat: Seat, env: int) -> Revival:
        if env not in self.ever_reset:
            return Revival(None, ever_reset=False)
        if env in self._owed:
            return Revival(self._owed[env], ever_reset=True)
        observation, done = self._store.last_good(seat, env)
        if done and self._autoreset is Autoreset.NEXT_STEP:
            return Revival(None, ever_reset=True)
        invented = Ended(env, observation, self._reward_owed[seat], False, True, self._crash_info(env))
        return Revival(invented, ever_reset=True)

    def _crash_info(self, env: int) -> Info:
        """Learners read keys from every last step, some of which only a last step has."""
        final = {key: value for key, value in self._final_infos.get(env, {}).items() if key != CRASH_MARKER}
        info = {**final, **self._step_infos.get(env, {})} or dict(self._reset_infos.get(env, {}))
        info.pop("episode", None)
        if "is_success" in info:
            info["is_success"] = False
        return {**info, CRASH_MARKER: True}
