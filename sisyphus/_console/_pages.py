"""Read-only pages about jobs. They are made in the server's threads, so they call none of a job's hooks."""

import html
from collections import Counter
from collections.abc import Callable, Iterable
from urllib.parse import quote

from sisyphus import global_constants as s
from sisyphus._job_setup import argument_record
from sisyphus.job import Job
from sisyphus.job_path import AbstractPath
from sisyphus.manager._terminal import printable
from sisyphus.store import _arguments, _files, _work_directory

States = dict[Job, str]

_STYLE = "body{font-family:sans-serif;margin:2em}td,th{padding:.2em 1em .2em 0;text-align:left;vertical-align:top}"
_MENU = {"/": "Unfinished jobs", "/all": "All jobs", "/vis/": "Dependencies"}
_NOT_NEEDED = "not needed"
_MOST_LOGS = 8
_LOG_LINES = 40


class Pages:
    def __init__(self, states: Callable[[], States], token: str) -> None:
        self._known_states = states
        self._token = token

    def render(self, path: str) -> str | None:
        """None if there is no such page."""
        states = _with_ancestors(self._known_states())
        if path == "/":
            unfinished = [job for job, state in states.items() if state not in (s.STATE_FINISHED, _NOT_NEEDED)]
            return self._page(_MENU[path], self._overview(unfinished, states))
        if path == "/all":
            return self._page(_MENU[path], self._overview(states, states))
        if path in ("/vis", "/vis/"):
            rows = ((self._job(job), _text(states[job]), self._inputs(job)) for job in sorted(states))
            return self._page(_MENU["/vis/"], _table(("Job", "State", "Inputs"), rows))
        job = next((job for job in states if path == f"/info/{job._sis_id()}"), None)
        return None if job is None else self._page(job._sis_id(), self._info(job, states[job]))

    def _page(self, title: str, body: str) -> str:
        menu = " | ".join(self._link(path, name) for path, name in _MENU.items())
        return (
            f'<!DOCTYPE html><html lang="en"><meta charset="utf-8"><title>{_text(title)}</title>'
            f"<style>{_STYLE}</style><nav>{menu}</nav><h1>{_text(title)}</h1>{body}</html>"
        )

    def _overview(self, jobs: Iterable[Job], states: States) -> str:
        counts = " ".join(f"{state}({count})" for state, count in sorted(Counter(states.values()).items()))
        ordered = sorted(jobs, key=lambda job: (states[job], job._sis_id()))
        rows = ((_text(states[job]), self._job(job), _names(job)) for job in ordered)
        return f"<p>{_text(counts)}</p>{_table(('State', 'Job', 'Names'), rows)}"

    def _info(self, job: Job, state: str) -> str:
        folder = job._sis_folder().path
        outputs = "<br>".join(_text(path.path) for path in list(job._sis_outputs.values()))
        facts = {"State": _text(state), "Names": _names(job), "Folder": _text(folder)}
        facts |= {"Inputs": self._inputs(job), "Outputs": outputs}
        recorded = argument_record(job)["arguments"]
        arguments = ((_text(name), _text(_arguments._text(value))) for name, value in recorded.items())
        logs = "".join(
            f"<h2>{_text(log.removeprefix(folder + '/'))}</h2><pre>{_text(_files.tail(log, _LOG_LINES))}</pre>"
            for log in _work_directory.logs(folder)[:_MOST_LOGS]
        )
        return _table((), facts.items()) + _table(("Argument", "Value"), arguments) + logs

    def _inputs(self, job: Job) -> str:
        return "<br>".join(
            _text(path.path) + ("" if path.creator is None else f" from {self._job(path.creator)}")
            for path in sorted(_inputs_of(job))
        )

    def _job(self, job: Job) -> str:
        return self._link(f"/info/{job._sis_id()}", job._sis_id())

    def _link(self, path: str, text: str) -> str:
        return f'<a href="{quote(path)}?token={self._token}">{_text(text)}</a>'


def _inputs_of(job: Job) -> list[AbstractPath]:
    return list(job._sis_inputs)  # in one step, because an update() in the manager's thread may add to them


def _with_ancestors(known: States) -> States:
    """Nobody has looked at the jobs behind finished ones."""
    states = dict(known)
    stack = list(states)
    while stack:
        for path in _inputs_of(stack.pop()):
            if path.creator is not None and path.creator not in states:
                states[path.creator] = s.STATE_FINISHED if path.creator._sis_folder().is_finished() else _NOT_NEEDED
                stack.append(path.creator)
    return states


def _names(job: Job) -> str:
    return _text(", ".join(map(str, filter(None, [*sorted(job._sis_aliases or ()), job._sis_vis_name]))))


def _text(text: str) -> str:
    return html.escape(printable(text))


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{name}</th>" for name in heads)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"
