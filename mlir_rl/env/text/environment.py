"""The v1 environment with a string in and a string out."""

from __future__ import annotations

import copy
import re
import string
from typing import Any

import gymnasium

from mlir_rl.env.environment import MlirRLEnv, Pending
from mlir_rl.env.text.moves import legal_moves
from mlir_rl.env.text.observation import describe
from mlir_rl.errors import MlirRLError, ScheduleError
from mlir_rl.registry import DEFAULT_ID
from mlir_rl.schedule.schedule import Schedule, scan

MOST_OBSERVED, MOST_READ = 1 << 16, 1 << 16
"""Characters."""
_CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"
_MARKUP = re.compile(r"\A.*</think>|```[a-z]*\r?\n|[`*\"]|^[ \t]*- ", re.IGNORECASE | re.DOTALL | re.MULTILINE)
"""What a chat model puts around its answer."""
_VERSION = re.compile(r"\s*v[0-9]", re.IGNORECASE)


class TextEnv(gymnasium.Env[str, str]):
    """Schedule one linalg program for the CPU, in words. `docs/language-models.md` has the details.

    ## Actions
    One transformation, such as `vectorize(d1=16, d0=6)`, or a whole schedule, which ends the episode.

    ## Observations
    The ops, the current loop nest, the machine, the legal moves, and why the last action was refused if it was.

    ## Rewards and episode end
    Those of `MlirRL-v1`. Text that is malformed or illegal costs 0.05, and changes nothing.

    ## Arguments
    Those of `MlirRL-v1`. Or else `like`, an environment of that id whose programs, workers and budget this one shares.
    """

    metadata = MlirRLEnv.metadata

    def __init__(self, like: gymnasium.Env[Any, Any] | None = None, **arguments: Any) -> None:
        inner = like.unwrapped if like else MlirRLEnv(**gymnasium.spec(DEFAULT_ID).kwargs | arguments)
        if not isinstance(inner, MlirRLEnv) or inner.menu.feature_version < 2:
            raise MlirRLError("the text environment needs the spaces of a v1 id")
        self._env = inner.fork() if like else inner
        self.render_mode = inner.render_mode
        self.observation_space = gymnasium.spaces.Text(MOST_OBSERVED, charset=_CHARACTERS)
        self.action_space = gymnasium.spaces.Text(MOST_READ, min_length=0, charset=_CHARACTERS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observed(self._env.reset(seed=seed, options=options)[1], "")

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        try:
            pending, refusal = self._begin(action), ""
        except ScheduleError as error:
            pending, refusal = self._env.begin_refused(), str(error)
        _, reward, terminated, truncated, info = self._env.end_step(pending)
        observation, info = self._observed(info, refusal, terminated)
        return observation, reward, terminated, truncated, info

    @property
    def measurements_left(self) -> int:
        """Of an environment that `evaluate` handed out."""
        return self._env.measurements_left  # type: ignore[attr-defined]

    def fork(self) -> TextEnv:
        """An independent copy of the episode, which shares this environment's workers and cache."""
        fork = copy.copy(self)
        fork._env = self._env.fork()
        return fork

    def render(self) -> str | None:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _begin(self, action: object) -> Pending:
        if not isinstance(action, str) or len(action) > MOST_READ:
            raise ScheduleError(f"an action is a string of at most {MOST_READ:,} characters")
        text = _MARKUP.sub(" ", action).strip().removesuffix(".")
        steps = list(scan(text))
        if _VERSION.match(text) or len(steps) > 1:
            tagged = (f"{tag or self._env.last_op}: {step}" for tag, step in steps if str(step) != "stop")
            try:
                return self._env.begin_schedule(Schedule.parse(" ".join(tagged)))
            except ScheduleError as error:
                raise ScheduleError(f"it is read as a whole schedule, from the outside in: {error}") from None
        if not steps:
            raise ScheduleError("it holds no transformation")
        return self._env.begin_transformation(*steps[0])

    def _observed(self, info: dict[str, Any], refusal: str, ended: bool = False) -> tuple[str, dict[str, Any]]:
        del info["action_mask"]
        cursor = self._env.cursor
        moves = [] if ended else legal_moves(cursor)
        # A program's path is of no use to a model, and would make equal programs look different.
        refusal = refusal.replace(f"{cursor.plan.state.program.origin}: ", "")
        text = describe(cursor, self._env.target, moves, refusal, info if ended else None)
        info["legal_moves"] = tuple(example for move in moves for example in move.examples)
        return text.encode("ascii", "backslashreplace").decode()[:MOST_OBSERVED], info
