"""The command lines of the commands that look after a whole setup."""

from __future__ import annotations

import argparse

from sisyphus.cli.declare import add_command, add_configs, count


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    web = add_command(
        commands,
        "web",
        "show the graph, logs and curves in a browser",
        "sis web --port 8080 config.py",
        "The page is read-only, on loopback, and behind the token in the address that is printed.",
        prints_data=False,
    )
    web.add_argument("--port", type=count, default=0, help="by default any free one")
    add_configs(web)

    gc = add_command(
        commands,
        "gc",
        "list the jobs that no config uses, and offer to delete them",
        "sis gc config/asr.py config/lm.py",
        "Name every config whose jobs you want to keep. Queued and running jobs and their inputs always stay.",
    )
    gc.add_argument("--yes", action="store_true", help="delete without asking")
    add_configs(gc)

    doctor = add_command(
        commands,
        "doctor",
        "check the settings, the filesystem and the cluster",
        "sis doctor --rendezvous config.py",
        "Exits with 1 if it finds an error.",
    )
    doctor.add_argument("--rendezvous", action="store_true", help="also run a short task on two nodes")
    doctor.add_argument("--partition", metavar="NAME", help="run that task in this partition; implies --rendezvous")
    add_configs(doctor)
