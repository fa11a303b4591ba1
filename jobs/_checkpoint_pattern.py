"""How a script that knows nothing of us names its checkpoints."""

from collections.abc import Sequence
from typing import Any

from sisyphus._errors import BadValue
from sisyphus.store import _checkpoint_names
from sisyphus.store._records import CheckpointLayout


class CheckpointPattern:
    """Files or folders below `out_dir`, such as "checkpoint-{step}" or "epoch=*-step={step}.ckpt".

    `complete` names what a folder holds once it is whole; a name with `{rank}` must be there for every rank.
    """

    __module__ = "sisyphus.jobs"

    def __init__(self, pattern: str, complete: str | Sequence[str] = ()) -> None:
        wanted = complete if isinstance(complete, list | tuple) else [complete]
        self.pattern = _checked("pattern", pattern, "step", "checkpoint-{step}")
        self.complete = tuple(_checked("complete", name, "rank", "rng_state_{rank}.pth") for name in wanted)
        if _checkpoint_names.fields(self.pattern) != ["step"]:
            raise BadValue(
                f"CheckpointPattern got pattern={pattern!r}, which must hold {{step}} exactly once to tell the newest. "
                'Write it as in "checkpoint-{step}", with * for any other part that varies.'
            )

    def _layout(self, world_size: int) -> CheckpointLayout:
        return CheckpointLayout(self.pattern, self.complete, world_size)

    def __repr__(self) -> str:
        return f"CheckpointPattern({self.pattern!r}, complete={self.complete!r})"


def _checked(argument: str, text: Any, field: str, example: str) -> str:
    def refusal(cause: str) -> BadValue:
        return BadValue(f'CheckpointPattern got {argument}={text!r}, which {cause}. Write it as in "{example}".')

    if not isinstance(text, str):
        raise refusal("is not a string")
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if not parts:
        raise refusal("names nothing")
    if text.startswith("/") or ".." in parts:
        raise refusal(f"must be a relative path inside {'out_dir' if field == 'step' else 'the checkpoint'}")
    try:
        others = [name for name in _checkpoint_names.fields(text) if name != field]
        if not others:
            text.format(**{field: 0})
    except (ValueError, LookupError) as error:
        raise refusal(f"has unusable braces ({error})") from None
    if others:
        raise refusal(f"holds {{{others[0]}}}, but only {{{field}}} is known; * stands for any other part that varies")
    return "/".join(parts)
