"""`sis gc`."""

import logging
from collections.abc import Iterator

from sisyphus.cli.context import Context
from sisyphus.cli.text import columns, counted, some
from sisyphus.manager.removal import Removal
from sisyphus.manager.roots import shown
from sisyphus.ui.console import removing
from sisyphus.ui.console.garbage import Unused, find_unused, still_unused
from sisyphus.ui.console.removing import readable_size
from sisyphus.ui.terminal.text import ask


def run(context: Context) -> int:
    options = context.options
    configs = [*options.config, *options.configs]
    unused, kept = find_unused(configs, options.log_level)
    size = sum(one.bytes for one in unused)
    if not options.json:
        context.print(_listing(unused, kept, size, ", ".join(configs) or "the default config"))
    agreed = bool(unused) and (options.yes or (not options.json and ask("Delete them? [y/N] ") == "y"))
    doomed = still_unused(unused, configs, options.log_level) if agreed else unused
    for folder in sorted({one.folder for one in unused} - {one.folder for one in doomed}):
        kept[folder] = "it has come into use since it was listed"
        logging.warning("%s is kept: %s.", folder, kept[folder])
    paths = [removing.absolute(one.folder) for one in doomed if agreed]
    done = removing.carry_out(Removal(), paths)
    deleted = {one.folder for one in doomed if removing.absolute(one.folder) in done.gone}
    kept |= {shown(folder): reason for folder, reason in (done.kept | done.failed).items()}
    freed = sum(one.bytes for one in unused if one.folder in deleted)
    result = f"Deleted {counted(len(deleted), 'folder')}, {readable_size(freed)}." if agreed else "Nothing was deleted."
    reasons = [{"folder": folder, "reason": reason} for folder, reason in kept.items()]
    data = {"unused": unused, "bytes": size, "kept": reasons, "deleted": sorted(deleted)}
    context.answer(data, [result] if unused else [])
    removing.check_failures(done)
    return 0


def _listing(unused: list[Unused], kept: dict[str, str], size: int, configs: str) -> Iterator[str]:
    yield from columns((readable_size(one.bytes), one.folder, _notes(one)) for one in unused)
    yield from (f"{folder} is kept: {reason}." for folder, reason in kept.items())
    if not unused:
        yield f"Nothing can go: every {'other ' * bool(kept)}job folder is used by {configs}."
        return
    yield f"Not used by {configs}: {counted(len(unused), 'folder')}, {readable_size(size)}."
    if linked := sum(bool(one.outputs) for one in unused):
        yield f"Links in output/ lead into {linked} of them. If another config made those, name it too."
    if owners := sorted({one.owner for one in unused if one.owner}):
        yield f"Some belong to {some(owners)}. Name their configs too, or ask them first."


def _notes(one: Unused) -> str:
    notes = {
        "left by a removal that was cut short": one.left_over,
        "unfinished": not one.finished and not one.left_over,
        f"belongs to {one.owner}": one.owner,
        "only the link": one.link,
        f"alias {some(one.aliases)}": one.aliases,
        f"output {some(one.outputs)}": one.outputs,
    }
    return "; ".join(note for note, applies in notes.items() if applies)
