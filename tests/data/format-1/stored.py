import os
import time

from sisyphus import Job, Task, gs


class Stored(Job):
    def __init__(self, name, after=None, ids=1):
        self.name = name
        self.after = after
        self.ids = ids
        self.out = self.output_var("out")

    def tasks(self):
        yield Task("run", resume="run", args=range(1, self.ids + 1))

    def run(self, task_id):
        name = f"{self.name}.{task_id}"
        with open(os.path.join(gs.BASE_DIR, "runs.log"), "a") as log:
            print(name, file=log)
        assert not (self.name == "failed" and os.path.exists(os.path.join(gs.BASE_DIR, "fail")))
        while name in ("interrupted.1", "lost.1", "array.2") and os.path.exists(os.path.join(gs.BASE_DIR, "stall")):
            time.sleep(0.05)
        self.out.set([self.name, *([] if self.after is None else self.after.get())])
