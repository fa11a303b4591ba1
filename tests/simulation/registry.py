"""Drives the real registry code from a seed, on a simulated filesystem and network with a simulated clock.

Between any two file operations of a node, other nodes may act, and the node may crash. Listings and entries come from
stale caches, a name once missed stays missing, and there are no locks. An elastic attempt may start short of nodes, and
further ones join it at any time.
"""

import contextlib
import os
import random
from collections import defaultdict
from unittest import mock

from sisyphus.attempts.policy import RESIZED
from sisyphus.base import versioned_json
from sisyphus.base.process import ProcessId
from sisyphus.rendezvous.master import Rules
from sisyphus.rendezvous.registry_gang import RegistryGang
from sisyphus.store import gang_files
from sisyphus.store.gang_files import NodeEntry, RegistryFiles
from sisyphus.store.records import Cause, Outcome
from sisyphus.store.task_files import TaskFiles

TIMEOUT_S = 30
FAULTS_END_S = 300
SETTLED_S = 600  # by then an elastic attempt has taken in all that it can


class Violation(Exception):
    pass


class Crash(BaseException):
    pass


class Filesystem:
    """Stands in for store/_files.py."""

    def __init__(self, world):
        self.world, self.folders = world, defaultdict(dict)
        self.operations = self.listed_names = 0

    def _cached(self, key, limit_s, fetch):
        world, cache = self.world, self.world.acting[-1].cache
        if key not in cache or cache[key][0] <= world.now:
            cache[key] = (world.now + world.random.uniform(0, limit_s), fetch())
        return cache[key][1]

    def _step(self):
        self.operations += 1
        self.world.between_operations()

    def make_subfolder(self, path):
        pass

    def listing(self, folder):
        self._step()
        names = self._cached(folder, self.world.listing_cache_s, lambda: frozenset(self.folders[folder]))
        self.listed_names += len(names)
        return names

    def read_published(self, path):
        self._step()
        folder, name = os.path.split(path)
        if name not in self.folders[folder]:
            raise Violation(f"{name} was looked up before it existed")
        return self._cached(path, min(self.world.listing_cache_s, 8), lambda: self.folders[folder][name])

    def write_atomically(self, path, data):
        self._step()
        if self.world.acting[-1].gang is not None and self.world.acting[-1].gang.is_presumed_dead:
            raise Violation("a dropped node wrote")
        folder, name = os.path.split(path)
        self.folders[folder][name] = data

    def publish(self, path, data):
        self._step()
        folder, name = os.path.split(path)
        return self.folders[folder].setdefault(name, data) == data


class Network:
    def __init__(self, node):
        self.node, self.addresses, self._probe = node, [f"10.0.{node.index // 250}.{node.index % 250 + 1}/16"], None

    def fresh_port(self):
        return self.node.world.random.randrange(1024, 65536)

    def open_beacon(self, master_id):
        return self.fresh_port()

    def start_probe(self, master_id, addresses, port, deadline):
        self._probe = self.node.world.nodes[int(master_id)], addresses

    def probe_result(self, now):
        master, addresses = self._probe
        return [] if any(one.is_cut or one.is_dead or one.is_frozen for one in (self.node, master)) else addresses

    def answer_calls(self):
        pass

    hang_up = answer_calls


class Node:
    """Does what a supervisor does with its gang."""

    def __init__(self, world, index, request=0):
        self.world, self.index, self.request, self.cache, self.gang = world, index, request, {}, None
        self.is_dead = self.is_cut = self.is_frozen = False
        self.ranks_of = None  # the generation whose ranks are alive here
        self.served = -1
        self.stops_at = None

    def step(self):
        world = self.world
        if self.gang is None:
            entry = NodeEntry(str(self.index), ProcessId(f"host{self.index}", "", 1, 1), Network(self).addresses, "")
            entry = entry._replace(request=self.request)
            self.gang = RegistryGang(RegistryFiles(TaskFiles("/job", "run", 1), 1), entry, world.rules, Network(self))
        gang = self.gang
        gang.advance(world.now + self.index * 1000)  # no two clocks agree
        self.is_frozen = False  # its ranks wake with it, and it has now seen what happened meanwhile
        world.record(self)
        latest = gang.latest
        if gang.is_presumed_dead:
            self.ranks_of, self.is_dead = None, True
        elif self.ranks_of is not None:
            self._look_after_ranks(latest)
        elif latest is not None and latest.number > self.served:
            self.served = latest.number
            if latest.node_rank is not None and latest.end is None:
                self.ranks_of = latest.number
            elif latest.node_rank is not None:
                gang.confirm_stop()
        elif gang.is_dropped:
            gang.leave()
            self.is_dead = True
        elif gang.all_stopped is not None:
            outcome = gang.all_stopped.outcome
            if gang.obstacle is None and outcome.cause is not Cause.SUCCEEDED:
                gang.allow_restart()
            else:
                world.give_verdict(outcome or gang.obstacle)

    def _look_after_ranks(self, latest):
        world, chance = self.world, self.world.random.random()
        if latest.end is not None:
            self.stops_at = self.stops_at or world.now + world.random.choice([0, 1, 45])
            if world.now >= self.stops_at:
                self.ranks_of = self.stops_at = None
                self.gang.confirm_stop()
        elif world.now > (SETTLED_S if world.is_elastic else FAULTS_END_S):
            world.check_size(latest.roster)
            self.gang.report_success()
        elif latest.requests and chance < 0.3:
            self.gang.report_failure(RESIZED)
        elif world.now > FAULTS_END_S:
            pass
        elif self.request and chance > 0.998:
            self.gang.give_up(Outcome(Cause.INTERRUPTED, "its allocation is preempted"))
        elif chance < (0.005 if world.is_elastic else 0.02):
            self.gang.report_failure(Outcome(Cause.FAILED, "a rank failed"), is_unfit=chance < 0.002)


class World:
    def __init__(self, seed, nodes=None, spares=None, has_faults=True, is_elastic=False):
        self.random, self.now, self.acting, self.verdict = random.Random(seed), 0.0, [], None
        nodes, spares = nodes or self.random.randint(1, 4), self.random.randint(1, 4) if spares is None else spares
        sizes, workers = [nodes], nodes + spares
        if is_elastic:
            sizes = sorted(self.random.sample(range(1, 7), self.random.randint(2, 4)))
            workers = self.random.randint(sizes[0], sizes[-1] + 1)
        self.is_elastic, self.rules = is_elastic, Rules(sizes, workers, TIMEOUT_S, 600)
        self.nodes = [Node(self, index) for index in range(workers)]
        self.files = Filesystem(self)
        self.has_faults, self.has_checked_size = has_faults, False
        self.listing_cache_s = self.random.choice([0, 3, 20, 60]) * has_faults
        self.crash_chance = self.random.choice([0, 0.0003, 0.003])
        self.masters, self.rosters = defaultdict(set), defaultdict(list)

    @contextlib.contextmanager
    def in_place(self):
        with (
            mock.patch.object(gang_files, "filesystem", self.files),
            mock.patch.object(versioned_json, "read_published", self.files.read_published),
        ):
            yield

    def run(self):
        with self.in_place():
            while self.verdict is None and not all(node.is_dead for node in self.nodes):
                if self.now > 3000:
                    raise Violation("no verdict came")
                self.now += self.random.uniform(0.2, 2)
                self._inject_faults()
                for node in self.random.sample(self.nodes, len(self.nodes)):
                    self.act(node)
        return self

    def _inject_faults(self):
        node, chance = self.random.choice(self.nodes), self.random.random()
        if self.now > FAULTS_END_S:
            for one in self.nodes if self.is_elastic else [node]:
                one.is_cut = False
        elif self.is_elastic and chance > 0.985:
            self.nodes.append(Node(self, len(self.nodes), request=len(self.nodes)))
        elif chance < 0.004:
            node.is_cut = not node.is_cut
        elif chance < 0.008:
            node.is_frozen, node.wakes_at = True, self.now + self.random.choice([10, 50, 100])
            node.cache.clear()  # they would not all run out in a short freeze, but a long one is what matters

    def act(self, node):
        if node.is_dead or node in self.acting or self.verdict or (node.is_frozen and self.now < node.wakes_at):
            return
        self.acting.append(node)
        try:
            node.step()
        except Crash:
            node.is_dead, node.ranks_of = True, None
        self.acting.pop()
        alive = {one.ranks_of for one in self.nodes if not one.is_frozen} - {None} if self.has_faults else set()
        if len(alive) > 1:
            raise Violation(f"ranks of the generations {sorted(alive)} are alive at once")

    def between_operations(self):
        if not self.has_faults:
            return
        if self.now < FAULTS_END_S and self.random.random() < self.crash_chance:
            raise Crash
        while self.random.random() < 0.15:
            self.act(self.random.choice(self.nodes))

    def record(self, node):
        gang = node.gang
        if gang.master_id is not None and not gang.is_dropped:
            self.masters[gang._number].add(gang.master_id)
        if gang.latest is not None and gang.latest.roster not in self.rosters[gang.latest.number]:
            self.rosters[gang.latest.number].append(gang.latest.roster)
        if len(self.masters[gang._number]) > 1 or (gang.latest and len(self.rosters[gang.latest.number]) > 1):
            raise Violation("one generation has two masters or two rosters")
        if gang.latest is not None and len(set(gang.latest.roster.ids)) not in self.rules.sizes:
            raise Violation("a roster has a size that the task cannot use")

    def check_size(self, roster):
        """Long after the last fault. Ranks that have reported their success may have left already."""
        if self.is_elastic and not self.has_checked_size:
            self.has_checked_size, alive = True, sum(not node.is_dead for node in self.nodes)
            if len(roster.ids) != max(size for size in self.rules.sizes if size <= alive):
                raise Violation(f"it runs on {len(roster.ids)} nodes, with {alive} alive")

    def sizes_used(self):
        return [len(rosters[0].ids) for _, rosters in sorted(self.rosters.items()) if rosters]

    def give_verdict(self, outcome):
        if any(node.ranks_of is not None and not node.is_frozen for node in self.nodes):
            raise Violation("the verdict came while ranks were alive")
        self.verdict = outcome


def cost_of_meeting(nodes):
    """File operations and listed names until all know the roster, when all nodes poll in step."""
    world = World(0, nodes, spares=0, has_faults=False)
    with world.in_place():
        while any(node.gang is None or node.gang.latest is None for node in world.nodes):
            world.now += 0.1
            for node in world.nodes:
                world.act(node)
    return world.files.operations, world.files.listed_names
