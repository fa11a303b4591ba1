"""A setup on the test bed's shared folder whose engine is the test bed's Ray."""

import re
import sys
import textwrap

from support.hosts_site import HostsSite

SETTINGS = """
from sisyphus.engines import RayEngine

JOB_AUTO_CLEANUP = False
WAIT_PERIOD_BETWEEN_CHECKS = 1
ENGINE_ENV = {}
ENGINE_ARGUMENTS = {"address": "10.77.0.100:6379"}

def engine():
    return RayEngine(env=ENGINE_ENV, **ENGINE_ARGUMENTS)
"""

AWAIT_RELEASE = """
import sys, time, ray

ray.init(address="10.77.0.100:6379", logging_level="error")
while True:
    removed = {group["name"] for group in ray.util.placement_group_table().values() if group["state"] == "REMOVED"}
    if removed.issuperset(sys.argv[1:]):
        break
    time.sleep(0.1)
"""

RELEASE = """
import sys, ray

ray.init(address="10.77.0.100:6379", namespace="uphill", logging_level="error")
for group in ray.util.placement_group_table().values():
    if group["state"] != "REMOVED" and group["name"].startswith(tuple(sys.argv[1:])):
        ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))
"""

AWAIT_IDLE_CLUSTER = """
import sys, time, ray

ray.init(address="10.77.0.100:6379", namespace="uphill", logging_level="error")
if "clear" in sys.argv:
    for name in ray.util.list_named_actors():
        ray.kill(ray.get_actor(name))
    for group in ray.util.placement_group_table().values():
        if group["state"] != "REMOVED":
            ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))
while True:
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    if not groups and not ray.util.list_named_actors() and ray.available_resources().get("GPU") == 6:
        break
    time.sleep(0.2)
"""

AWAIT_WAITING_GROUP = """
import time, ray

ray.init(address="10.77.0.100:6379", logging_level="error")
while not any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()):
    time.sleep(0.1)
"""


class RaySite(HostsSite):
    def end_processes(self):
        """Among them are those that were about to release a group, whose CPUs the later tests would lack."""
        super().end_processes()
        if groups := [*self.groups(), *(f"uphill-{booking}" for booking in self.bookings("ray"))]:
            self.sis("-c", RELEASE, *groups, command=[sys.executable])

    def settings(self, text=""):
        self.write("settings.py", SETTINGS + textwrap.dedent(text))

    def groups(self):
        """The names of the placement groups that were ever asked for."""
        return [name for log in self.submit_logs() for name in re.findall(r"uphill-\w+", log.read_text())]

    def await_idle_cluster(self, clear=False):
        """For a test that runs alone: all nodes are there, and neither groups nor actors. Earlier tests leave some."""
        self.sis("-c", AWAIT_IDLE_CLUSTER, *["clear"] * clear, command=[sys.executable])

    def await_waiting_group(self):
        self.sis("-c", AWAIT_WAITING_GROUP, command=[sys.executable])

    def await_release(self):
        """Until Ray has removed each of them. The output says nothing: Ray prints news of dead nodes at any time."""
        assert self.groups()
        self.sis("-c", AWAIT_RELEASE, *self.groups(), command=[sys.executable])
