"""`sis shortcut`: common console work in one command."""

import argparse
import logging
import sys
import time
from collections.abc import Callable

from sisyphus import cleaner, toolkit
from sisyphus.base.errors import UserError
from sisyphus.cli.command import Parser, load_configs, warn_of_overrides
from sisyphus.cli.gc import append_used
from sisyphus.views.search import place_to_load


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Example: sis shortcut clean_unused"
    shortcuts = parser.add_subparsers(title="shortcuts", metavar="SHORTCUT", required=True)

    def add(name: str, command: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        shortcut = shortcuts.add_parser(name, help=text, description=text)
        shortcut.set_defaults(shortcut=command)
        if command is not _show:
            shortcut.add_argument("configs", nargs="*", metavar="CONFIG", help="default: as for the manager")
        return shortcut

    _add_cleaning_options(add("clean_unused", _clean_unused, "remove the jobs that none of the configs uses"))
    by_value = add("clean_by_keep_value", _clean_by_keep_value, "remove finished jobs that nothing waits for")
    by_value.add_argument("--keep_value", type=int, default=0, metavar="N", help="the lowest keep value that stays")
    _add_cleaning_options(by_value)
    add("clean_jobs", _clean_jobs, "delete the work/ folders of finished jobs, and pack their logs")

    importing = add("import_from_dir", _import, "link finished jobs from other work directories")
    importing.add_argument("--dir", action="append", required=True, help="a work directory; repeatable")
    importing.add_argument("--use_alias", action="store_true", help="the directories are alias folders")

    removing = add("remove_job_and_descendants", _remove, "remove jobs and all that depend on them")
    removing.add_argument("--path", action="append", default=[], metavar="TEXT", help="a part of an input's path")
    removing.add_argument("--job", action="append", default=[], metavar="TEXT", help="a part of a folder or alias")

    showing = add("show_jobs_in_webserver", _show, "serve pages about job folders, on loopback")
    showing.add_argument("--port", type=int, required=True, help="0 takes any free one")
    showing.add_argument("--job", action="append", required=True, metavar="JOBDIR", help="repeatable")


def _add_cleaning_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--used_path", metavar="FILE", help="append the folders in use to this file")
    parser.add_argument("--load_used_path", metavar="FILE", help="read them from this file, and load no config")
    parser.add_argument("--to_remove", metavar="FILE", help="write the folders that can go to this file")
    parser.add_argument("--only_find_used_paths", action="store_true", help="stop after writing the first file")
    parser.add_argument("--skip_remove", action="store_true", help="stop after writing the second file")
    parser.add_argument("--mode", choices=["remove", "move", "dryrun"], default="remove")
    parser.add_argument("--move_postfix", default=".cleanup", metavar="TEXT", help="ends the names of moved folders")


def run(options: argparse.Namespace) -> int:
    status: int = options.shortcut(options)
    return status


def _check_cleaning_options(options: argparse.Namespace) -> None:
    if options.load_used_path is not None and (options.config or options.configs):
        raise UserError(
            "--load_used_path loads no config, so the jobs of the named ones would not be kept. Give one or the other."
        )
    rules = {
        "load_used_path": ["used_path", "only_find_used_paths"],
        "only_find_used_paths": ["to_remove", "skip_remove", "mode", "move_postfix", "keep_value"],
        "skip_remove": ["mode", "move_postfix"],
    }
    if "move_postfix" in warn_of_overrides(options, rules) and options.mode != "move":
        logging.warning("--move_postfix has no effect without --mode move.")


def _clean_unused(options: argparse.Namespace) -> int:
    _check_cleaning_options(options)
    used = options.load_used_path or _save_used(options, "used_paths", "list_all_graph_directories")
    if not options.only_find_used_paths:
        _offer_removal(options, cleaner.search_for_unused(used), "Unused directories:")
    return 0


def _clean_by_keep_value(options: argparse.Namespace) -> int:
    _check_cleaning_options(options)
    used = options.load_used_path or _save_used(options, "used_keep_values", "extract_keep_values_from_graph")
    if not options.only_find_used_paths:
        found = cleaner.find_too_low_keep_value(used, options.keep_value)
        _offer_removal(options, found, f"Jobs with a keep value below {options.keep_value}:")
    return 0


def _save_used(options: argparse.Namespace, stem: str, lister: str) -> str:
    file: str = options.used_path or _stamped(stem)
    append_used(file, [*options.config, *options.configs], lister, options.log_level)
    print(f"The folders in use are listed in {file}.", file=sys.stderr)
    return file


def _offer_removal(options: argparse.Namespace, folders: set[str], message: str) -> None:
    file = options.to_remove or _stamped("to_remove")
    cleaner.save_remove_list(folders, file)
    print(f"The folders that can go are listed in {file}.", file=sys.stderr)
    if not options.skip_remove:
        cleaner.remove_directories(folders, message, move_postfix=options.move_postfix, mode=options.mode)


def _stamped(stem: str) -> str:
    return f"{stem}.{time.strftime('%Y%m%d%H%M%S')}.txt"


def _clean_jobs(options: argparse.Namespace) -> int:
    load_configs(options)
    cleaner.cleanup_jobs()
    return 0


def _import(options: argparse.Namespace) -> int:
    load_configs(options)
    toolkit.import_work_directory(options.dir, mode="symlink", use_alias=options.use_alias)
    return 0


def _remove(options: argparse.Namespace) -> int:
    if not (options.path or options.job) or "" in (*options.path, *options.job):
        raise UserError("Nothing was named to remove. Give --job TEXT or --path TEXT.")
    load_configs(options)
    paths = [path for text in options.path for path in toolkit.find_path(text)]
    toolkit.remove_job_and_descendants([*paths, *(job for text in options.job for job in toolkit.find_job(text))])
    return 0


def _show(options: argparse.Namespace) -> int:
    toolkit.show_jobs_in_webserver(options.port, [toolkit.load_job(place_to_load(path)) for path in options.job])
    return 0
