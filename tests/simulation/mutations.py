"""Safeguards to take out of the product, to show that the simulation can fail."""

from simulation import judge, system
from sisyphus.attempts import claims
from sisyphus.manager import outbox
from sisyphus.store.records import Claim, Intent
from sisyphus.store.task_files import TaskFiles
from sisyphus.task import files_of


def _no_claim():
    """A worker that saw no claim runs, even if another was faster."""
    publish = TaskFiles.publish
    TaskFiles.publish = lambda self, number, record: (
        publish(self, number, record) or (isinstance(record, Claim) and record.allocation is not None)
    )
    TaskFiles.is_current = lambda self, number, _: (
        not any(attempt.verdict for attempt in self.attempts() if attempt.number == number)
    )


def _no_write_ahead_intent():
    """It is written once the engine has answered."""
    publish, settle, withheld = TaskFiles.publish, outbox.Outbox._settle, {}

    def withhold(self, number, record):
        if not isinstance(record, Intent):
            return publish(self, number, record)
        withheld[system.world.kernel.process, self.log] = record
        return True

    def settle_and_publish(self, batch, task_ids, *args):
        for files in (files_of(batch.task, task_id) for task_id in task_ids):
            publish(files, batch.attempts[files.task_id], withheld.pop((system.world.kernel.process, files.log)))
        return settle(self, batch, task_ids, *args)

    TaskFiles.publish, outbox.Outbox._settle = withhold, settle_and_publish


def _no_fencing():
    """A worker that was given up never notices."""
    TaskFiles.is_current = lambda *_: True


def _no_fencing_wait():
    """Its successor gives it no time to."""
    claims.fencing_wait_s = lambda *_: 0


# With the promise that each must be seen to break.
MUTATIONS = {
    "claim": (_no_claim, judge.NO_OVERLAP),
    "intent": (_no_write_ahead_intent, judge.ON_RECORD),
    "fencing": (_no_fencing, judge.NO_OVERLAP),
    "fencing-wait": (_no_fencing_wait, judge.NO_OVERLAP),
}
