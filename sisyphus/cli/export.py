"""`sis export`: packs a finished job for another setup."""

import logging
import os

from sisyphus.base.errors import UserError
from sisyphus.base.notices import counted, readable_size, some
from sisyphus.cli.command import Parser, add_configs, add_job, exit_on_signals
from sisyphus.cli.context import Context, with_context
from sisyphus.cli.provenance import named_folder
from sisyphus.provenance import exports, lineage
from sisyphus.store import work_directory
from sisyphus.store.job_folder import JobFolder

_NO_PLAIN_TAR = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip")


def add_arguments(parser: Parser) -> None:
    parser.describe("sis export train -o model.tar", "`sis import` makes it finished in another setup.")
    add_job(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the tar file to write")
    parser.add_argument("--with-inputs", action="store_true", help="also all the jobs that it is made of")
    add_configs(parser)


@with_context
def run(context: Context) -> int:
    file = context.options.output
    if file == "-" or file.endswith(_NO_PLAIN_TAR):
        raise UserError(
            f"-o {file} cannot be written: an export is an uncompressed file. Give a name such as model.tar. "
            "`sis import` still takes it after gzip, bzip2 or xz."
        )
    name, folder = named_folder(context)
    if work_directory.is_set_aside(folder) or not lineage.is_job_name(name):
        raise UserError(f"{folder} is not where its id would put it, so no setup would find it. Move it back first.")
    if not JobFolder(folder).is_finished():
        raise UserError(f"{name} is not finished, so it cannot be exported. `{context.command('why', name)}` says why.")
    if os.path.lexists(file):
        raise UserError(f"{file} exists. Delete it, or give another name.")
    if not os.path.isdir(parent := os.path.dirname(os.path.abspath(file))):
        raise UserError(f"{file} cannot be written, because there is no folder {parent}.")
    if os.path.realpath(file).startswith(f"{os.path.realpath(folder)}/"):
        raise UserError(f"{file} would lie in the job that it packs. Give a name outside of it.")
    provenance, folders = lineage.trace({name: folder})
    wanted = list(provenance.behind(name).jobs) if context.options.with_inputs else [name]
    jobs = {one: folders[one] for one in wanted if one in folders and JobFolder(folders[one]).is_finished()}
    if left_out := [one for one in wanted if one not in jobs]:
        logging.warning(
            "Of its inputs, only the provenance is packed for what is not finished here: %s.", some(left_out)
        )
    outside = sorted({one.path for job in jobs for one in provenance.jobs[job].inputs if one.job is None})
    if outside and context.options.with_inputs:
        logging.warning("Inputs that no job makes are not packed: %s.", some(outside))
    exit_on_signals()
    try:
        exports.write(file, jobs, provenance)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise UserError(f"{file} was not written: {cause}. Mend that, or give a file on another disk.") from None
    size = os.path.getsize(file)
    data = {"file": file, "bytes": size, "jobs": list(jobs), "left_out": left_out}
    context.answer(data, [f"Packed {counted(len(jobs), 'job')} into {file}, {readable_size(size)}."])
    return 0
