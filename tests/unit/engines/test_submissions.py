"""Which failures of sbatch and qsub are refusals, and which leave it open whether the job was taken."""

import pytest

from sisyphus.backend import Resources, Submission
from sisyphus.backend.adapter import backend_of
from sisyphus.base.errors import UserError
from sisyphus.engine import DeferSubmission
from sisyphus.engines import SlurmEngine, SonOfGridEngine
from sisyphus.engines.batch.scheduler import Command, Tag


@pytest.mark.parametrize(("kind", "command"), [(SlurmEngine, "sbatch"), (SonOfGridEngine, "qsub")])
@pytest.mark.parametrize(
    ("gateway", "errors", "outcome"),
    [
        (None, "{}: error: Invalid --time specification", UserError),
        (None, "rejected by the site", UserError),
        ("login", "Welcome\n/usr/bin/{}: unrecognized option", UserError),
        ("login", "client_loop: send disconnect: Broken pipe", DeferSubmission),
        ("login", "", DeferSubmission),
    ],
)
def test_status_255_is_doubt_only_if_it_comes_from_ssh(kind, command, gateway, errors, outcome):
    engine = kind({}, gateway=gateway)
    engine.system_call = lambda *_: ([], errors.format(command).encode().splitlines(), 255)
    batch, array = backend_of(engine).batch, Submission("a.run", "run", [1], ["sis"], "engine", Resources({}))
    with pytest.raises(outcome):
        batch._send(batch.home, Command([command], "", Tag.new(0, ["abcdefgh"])), array)
