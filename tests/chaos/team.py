"""What the two users do besides running managers: short side experiments, and commands that remove or retry jobs."""

import re
import subprocess
from collections import Counter

from chaos.checker import Violation

_MOST_AT_ONCE = 3


class Team:
    def __init__(self, site, dice):
        self.counts = Counter()
        self._site, self._dice = site, dice
        self._running = {}  # the log, by process
        self._round = 0

    def act(self, violations):
        self.collect(violations)
        if len(self._running) < _MOST_AT_ONCE and self._dice.random() < 0.4:
            self._dice.choice([self._side_experiment, self._side_experiment, self._gc, self._retry, self._fresh])()

    def _side_experiment(self):
        self._round += 1
        self._start("side managers", "manager", "-r", f"side.py({self._round})")

    def _gc(self):
        """It names no side experiment, so only being read keeps a source."""
        self._start("gc", "gc", "--yes", "config.py")

    def _retry(self):
        self._start("retry --all", "retry", "--all", "config.py")

    def _fresh(self):
        self._start("retry --fresh", "retry", "--fresh", f"source-{self._round}", f"source.py({self._round})")

    def _start(self, kind, *words):
        self.counts[kind] += 1
        log = self._site.records / f"{words[0]}-command.{self.counts.total()}.log"
        self._running[self._site.start(self._dice.choice(self._site.users), words, log)] = log

    def collect(self, violations, wait=False):
        for process, log in list(self._running.items()):
            try:
                process.wait(120 if wait else 0)
            except subprocess.TimeoutExpired:
                continue
            del self._running[process]
            text = log.read_text(errors="replace")
            self.counts["folders taken"] += len(re.findall(r"INFO: Removed |^Cleared ", text, re.MULTILINE))
            self.counts["spared for a reader"] += text.count("a queued or running job reads from it")
            if "Traceback" in text:
                violations.append(Violation("command showed a traceback", str(log)))
