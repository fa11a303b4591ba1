"""One job's folder in the work directory."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from sisyphus import global_constants as names
from sisyphus.base import filesystem, versioned_json
from sisyphus.base.errors import UserError
from sisyphus.base.process import host_name
from sisyphus.base.settings_files import PRIVATE
from sisyphus.store import literals, task_files
from sisyphus.store.records import OutputSizes, Rqmt
from sisyphus.store.task_files import History, TaskFiles

if TYPE_CHECKING:
    from sisyphus.job import Job

HOLD = "hold"
LAUNCHED = "STARTED BY: sis launch"  # a line of the info file
ARGUMENTS = f"{PRIVATE}/arguments.json"
_OUTPUT_SIZES = f"{PRIVATE}/outputs.json"
_RUN = f"{PRIVATE}/run.json"
_MOST_OUTPUTS_CHECKED = 1000
_LONGEST_NAME = 255


class JobFolder:
    __slots__ = ("path",)

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def containing(cls, output: str) -> tuple[JobFolder, str] | None:
        """The job folder in which a file lies, and the file's name under output/, going by its path alone."""
        separator = f"/{names.JOB_OUTPUT}/"
        end = output.find(separator)
        while end != -1:
            folder = cls(output[:end])
            if "." in os.path.basename(folder.path) and os.path.exists(f"{folder.path}/{names.JOB_INFO}"):
                return folder, output[end + len(separator) :]
            end = output.find(separator, end + 1)
        return None

    def names(self) -> frozenset[str]:
        return filesystem.listing(self.path)

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def is_finished(self, listed: Container[str] | None = None) -> bool:
        listed = filesystem.glance(self.path) if listed is None else listed
        return names.JOB_FINISHED_MARKER in listed or names.JOB_FINISHED_ARCHIVE in listed

    def has_finished_tasks(self, listed: frozenset[str]) -> bool:
        return any(name.startswith("finished.") for name in listed)

    def was_submitted(self, listed: frozenset[str]) -> bool:
        return any(name.startswith(("submit_log.", "log.", "finished.")) for name in listed)

    def has_archive(self) -> bool:
        return names.JOB_FINISHED_ARCHIVE in filesystem.glance(self.path)

    def is_cleaned(self) -> bool:
        listed = self.names()
        return names.JOB_FINISHED_ARCHIVE in listed and names.JOB_FINISHED_MARKER not in listed

    def finished_age_s(self) -> float:
        markers = (names.JOB_FINISHED_MARKER, names.JOB_FINISHED_ARCHIVE)
        return min(filesystem.age_s(f"{self.path}/{marker}") for marker in markers)

    def is_held(self) -> bool:
        return os.path.lexists(f"{self.path}/{HOLD}")

    def mark_finished(self) -> bool:
        """True if this call made the marker."""
        try:
            os.close(os.open(f"{self.path}/{names.JOB_FINISHED_MARKER}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            return False
        return True

    @property
    def work(self) -> str:
        return f"{self.path}/{names.JOB_WORK_DIR}"

    @property
    def engine_logs(self) -> str:
        return f"{self.path}/{names.JOB_LOG_ENGINE}"

    # Tasks

    def task(self, task_name: str, task_id: int) -> TaskFiles:
        return TaskFiles(self.path, task_name, task_id)

    def histories(self, task_name: str, task_ids: Iterable[int]) -> dict[int, History]:
        """The histories of many ids for the price of one listing, plus the attempts of those that have any."""
        files = [self.task(task_name, task_id) for task_id in task_ids]
        listed = None if len(files) == 1 else filesystem.glance(self.path, filesystem.CROWDED * len(files))
        if listed is None or isinstance(listed, filesystem.LookUps):  # a few ids of many
            return {one.task_id: one.history() for one in files}
        private = filesystem.listing(f"{self.path}/{PRIVATE}")
        unfinished = [one for one in files if one.name(task_files.FINISHED) not in listed]
        attempts = {one.task_id: one.attempts() for one in unfinished if one.has_records(private)}
        if any(found and found[-1].marked for found in attempts.values()):
            filesystem.refresh(self.path)
            listed = self.names()
        submissions = task_files.submissions_of(self.path, task_name, listed)
        return {one.task_id: one.history_from(listed, submissions, attempts.get(one.task_id, ())) for one in files}

    def refresh_records(self) -> None:
        """Of the listing that tells which ids have any."""
        filesystem.refresh(f"{self.path}/{PRIVATE}")

    def record_submission(self, task_name: str, task_ids: list[int], entry: Rqmt) -> None:
        literals.add_to_submit_log(task_files.submit_log(self.path, task_name), task_ids, entry)

    # Set-up

    def set_up(
        self, saved_job: bytes, info: str, arguments: dict[str, Any], folders: Iterable[str], inputs: Mapping[str, str]
    ) -> None:
        """Creates or refreshes the folder. `inputs` maps the ids of upstream jobs to their folders."""
        if os.path.islink(self.path) and not os.path.exists(self.path):
            os.unlink(self.path)
        filesystem.make_folder(self.path)
        for name in (names.JOB_OUTPUT, names.JOB_WORK_DIR, names.JOB_INPUT, names.JOB_LOG_ENGINE, PRIVATE):
            filesystem.make_folder(f"{self.path}/{name}")
        for folder in folders:
            filesystem.make_folder(folder)
        self.link_inputs(inputs)
        filesystem.write_atomically(f"{self.path}/{ARGUMENTS}", versioned_json.encode(arguments))
        filesystem.write_atomically(f"{self.path}/{names.JOB_INFO}", info.encode(errors="backslashreplace"))
        filesystem.write_atomically(f"{self.path}/{names.JOB_SAVE}", saved_job)

    def link_inputs(self, inputs: Mapping[str, str]) -> None:
        for job_id, folder in inputs.items():
            name = job_id.replace("/", "_") if len(job_id) <= _LONGEST_NAME else os.path.basename(job_id)
            self._link_input(f"{self.path}/{names.JOB_INPUT}/{name}", folder)

    @staticmethod
    def _link_input(link: str, folder: str) -> None:
        try:
            os.symlink(folder, link)
        except FileExistsError:
            if os.path.islink(link):
                filesystem.point_link(link, folder)

    def load_job(self) -> Any:
        data = self.read(names.JOB_SAVE)
        if data is None:
            raise UserError(f"{self.path} holds no {names.JOB_SAVE}. Give the folder of a job that has been set up.")
        path = f"{self.path}/{names.JOB_SAVE}"
        with contextlib.suppress(literals.Damaged):
            return literals.unpickled(data, path)
        filesystem.forget_size(path)  # the manager may just have replaced it with a longer one
        try:
            return literals.unpickled(self.read(names.JOB_SAVE) or data, path)
        except literals.Damaged:
            raise UserError(f"{path} is damaged. A manager writes it anew when it next submits the job.") from None

    def arguments(self) -> dict[str, Any] | None:
        """The record that set-up made, if it was ours."""

        def parse(record: dict[str, Any]) -> dict[str, Any]:
            return record | {"arguments": dict(record["arguments"])}

        path, data = f"{self.path}/{ARGUMENTS}", self.read(ARGUMENTS)
        with versioned_json.passing_over_newer():
            record = versioned_json.decode(data, parse, path)
            if record is None and data is not None:
                versioned_json.warn_of_damage(path)
            return record
        return None

    def read(self, name: str) -> bytes | None:
        """A file of the job, from the clean-up archive if it has moved there."""
        data = filesystem.read_published(f"{self.path}/{name}")
        if data is not None or not self.has_archive():
            return data
        import tarfile  # slow to import

        archive = f"{self.path}/{names.JOB_FINISHED_ARCHIVE}"
        with contextlib.suppress(KeyError, tarfile.TarError, *literals.GZIP_ERRORS), tarfile.open(archive) as tar:
            file = tar.extractfile(name)
            return None if file is None else file.read()
        return None

    def run_id(self) -> str:
        """The same on every node and across restarts, and new once the job is cleared."""
        path = f"{self.path}/{_RUN}"
        filesystem.publish(path, versioned_json.encode({"id": os.urandom(8).hex()}), durable=True)
        return versioned_json.read(path, lambda record: str(record["id"])) or os.path.basename(self.path)

    # Outputs

    def record_output_sizes(self, outputs: Iterable[str] | None) -> None:
        """None withdraws the record, for a task whose ids write side by side and cannot vouch for each other."""
        path = f"{self.path}/{_OUTPUT_SIZES}"
        if outputs is None:
            filesystem.remove(path)
            return
        sizes = {name: output_size(f"{self.path}/{names.JOB_OUTPUT}/{name}") for name in outputs}
        filesystem.write_atomically(path, versioned_json.encode(OutputSizes(host_name(), sizes, time.time())))

    def outputs_are_stale(self) -> bool:
        """Whether this host still remembers as missing an output that a listing shows."""
        folder = f"{self.path}/{names.JOB_OUTPUT}"
        shown = sorted(filesystem.listing(folder))[:_MOST_OUTPUTS_CHECKED]
        return not all(os.path.lexists(f"{folder}/{name}") for name in shown)

    def output_sizes(self) -> OutputSizes | None:
        path = f"{self.path}/{_OUTPUT_SIZES}"
        with versioned_json.passing_over_newer():
            return versioned_json.read_flat(path, OutputSizes) if filesystem.is_visible(path) else None
        return None

    def output_may_still_appear(self, name: str, lag_s: float) -> bool:
        """Whether an output that this host cannot see may just be late on a shared filesystem."""
        record = self.output_sizes()
        if record is not None and (record.host == host_name() or record.sizes.get(name, 0) is None):
            return False
        return self.finished_age_s() < lag_s or not self.is_finished()


def output_size(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else -1


def folder_of(job: Job) -> JobFolder:
    return JobFolder(job._sis_path(abspath=True))
