"""Hosts, processes and time. One thread runs at a time, and the seed alone decides which."""

import heapq
import itertools
import math
import random
from collections import Counter

from greenlet import getcurrent, greenlet

EPOCH = 1_700_000_000
_MOST_CALLS = 300_000


class Violation(Exception):
    """Its first argument names the broken promise, and its second says how."""

    def __str__(self):
        return ": ".join(self.args)


class Killed(BaseException):
    """Unwinds a dead process. All its calls raise this again, so its handlers achieve nothing."""


class Host:
    def __init__(self, name, skew_s=0.0, uptime_s=0.0, cache_s=0):
        self.name, self.skew_s, self.uptime_s, self.cache_s = name, skew_s, uptime_s, cache_s
        self.listings, self.lookups = {}, {}  # by path: when it expires, and the answer


class Process:
    def __init__(self, role, pid, host, env):
        self.role, self.pid, self.host, self.env = role, pid, host, env
        self.exposure = 5 if role == "worker" else 1  # to faults, since managers make most of the calls
        self.is_alive = True
        self.is_harmed = False  # by a fault, so that its work may be lost
        self.frozen_until = 0.0
        self.received, self.is_warned = None, False  # signals
        self.has_news = False
        self.main = self.result = self.engine = None
        self.at_exit = []
        # Of a worker:
        self.job = self.output = None  # the scheduler's, or the local engine's
        self.allocation = self.attempt = self.run = None
        self.handles_signals = False

    def __str__(self):
        return f"{self.role} {self.pid}@{self.host.name}"


class Thread(greenlet):
    ticket = None  # of the one entry in the agenda that may wake it
    is_listening = False


class Kernel:
    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.process = None  # the running one
        self.processes = {}
        self.seen = Counter()
        self.trace = trace
        self.latency_s = self.random.choice([0.002, 0.005])
        self.tick_s = self.random.choice([2, 4])
        self.until_fault = math.inf  # counted down by the weight of each call
        self.on_fault = self.on_switch = None
        self._entropy = random.Random(f"entropy {seed}")
        self._agenda, self._tickets, self._pids = [], itertools.count(), itertools.count(100)
        self._threads, self._hub = [], getcurrent()
        self._calls = 0
        self._violation = None
        self._is_closed = False

    # Reporting

    def note(self, text, who=None):
        if self.trace is not None:
            self.trace(f"{self.now:8.3f}  {who or self.process or ''!s:<22}  {text}")

    def count(self, event, detail="", who=None):
        self.seen[event] += 1
        self.note(f"** {event} {detail}".rstrip(), who)

    def fail(self, promise, how):
        self._violation = Violation(promise, how)
        self.note(f"!! {self._violation}")
        if getcurrent() is self._hub:
            raise self._violation
        self._hub.switch()  # past the product's handlers

    # The world's side

    def after(self, delay_s, action):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._tickets), action))

    def to_tick(self, delay_s):
        """Stretches a delay to a common tick, which saves idle turns and makes those who wake then race."""
        return math.ceil((self.now + delay_s) / self.tick_s + 1e-9) * self.tick_s - self.now

    def new_pid(self):
        return next(self._pids)

    def spawn(self, role, host, body, env=None):
        process = Process(role, self.new_pid(), host, env or {})
        self.processes[process.pid] = process

        def main():
            process.result = body()
            self.note(f"exits with {process.result}")
            self.kill(process)

        process.main = self.start_thread(process, main)
        return process

    def start_thread(self, process, body):
        thread = Thread(body, self._hub)
        thread.process = process
        self._threads.append(thread)
        self.resume(thread, self.now)
        return thread

    def resume(self, thread, at):
        thread.ticket = next(self._tickets)
        heapq.heappush(self._agenda, (at, thread.ticket, thread))

    def wake(self, process):
        process.has_news = True
        if process.main.is_listening:
            self.resume(process.main, self.now)

    def kill(self, process):
        """If it is the running one, it gets no further than its next call."""
        if process.is_alive:
            process.is_alive = False
            del self.processes[process.pid]
            for action in process.at_exit:
                action()

    def run(self, until):
        """Returns earlier if nothing more is going to happen."""
        while self._agenda and self._agenda[0][0] < until:
            at, ticket, entry = heapq.heappop(self._agenda)
            if not isinstance(entry, Thread):
                self.now = max(self.now, at)
                entry()
            elif entry.ticket == ticket and entry.process.is_alive:
                self.now = max(self.now, at)
                if entry.process.frozen_until > self.now:
                    self.resume(entry, entry.process.frozen_until)
                else:
                    self._switch(entry, entry.switch)
            if self._violation is not None:
                raise self._violation

    def _switch(self, thread, enter):
        self.process = thread.process
        self.on_switch(thread.process)
        try:
            enter()
        finally:
            self.process = None

    def close(self):
        self._is_closed, self.trace = True, None
        for thread in self._threads:
            thread.process.is_alive = False
        for thread in filter(None, self._threads):  # those that have started and not ended
            try:
                self._switch(thread, lambda thread=thread: thread.throw(Killed))
            except Killed:
                continue

    # A process's side

    def random_bytes(self, count):
        return self._entropy.randbytes(count)

    def read_clock(self):
        self.now += 1e-6
        self._count_call()
        return self.now

    def _count_call(self):
        self._calls += 1
        if self._calls == _MOST_CALLS:
            self.fail("everything finishes", f"{self.process} is still busy after {_MOST_CALLS} calls")

    def call(self, weight, verb, subject):
        """The moment before a call to the system. Returns what is to befall its reply, if anything."""
        self._count_call()
        self.sleep(self.latency_s * 2 * self.random.random())
        self.until_fault -= weight * self.process.exposure
        return self.on_fault(verb, subject) if self.until_fault < 0 else None

    def sleep(self, seconds):
        process, until = self.process, self.now + seconds
        if process.is_alive and process.frozen_until <= until and not (self._agenda and self._agenda[0][0] <= until):
            self.now = until
        else:
            self.resume(getcurrent(), until)
            self.suspend()

    def suspend(self):
        if self._is_closed:
            raise Killed
        self._hub.switch()

    def listen(self, seconds):
        """Sleeps, unless or until there is news."""
        process = self.process
        process.main.is_listening = True
        self.sleep(0 if process.has_news else seconds)
        process.main.is_listening = process.has_news = False
