"""One attempt on one node. The command line is here, so that `sis` can describe it without loading the rest."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("jobdir", help="the job's folder")
    parser.add_argument("task_name", help="the name of the task's method")
    parser.add_argument("task_id", nargs="?", type=int, help="counted from 1; by default the engine supplies it")
    parser.add_argument("--engine", default="short", help="the name of the engine in an EngineSelector")
    parser.add_argument("--redirect_output", action="store_true", help="write only to the task's log")
    parser.add_argument(
        "--force_resume", "--fr", action="store_true", help="run even if the task has failed or cannot resume"
    )
    parser.add_argument("--allocation", help=argparse.SUPPRESS)
    parser.add_argument("--join", nargs=2, type=int, help=argparse.SUPPRESS)  # the attempt, and the request for it
