"""A training without torch that goes on until it is asked to stop, and jobs that use it."""

from support import evaluation_lab, training_lab

# It saves step 1 first, unless it is "unsaved". Once told.end exists, it runs to its end.
SCRIPT = """
def keep(step):
    if RANK == 0:
        os.makedirs(f"{OUT}/draft/model")
        with open(f"{OUT}/draft/model/weights", "w") as file:
            file.write(str(step))
        os.rename(f"{OUT}/draft", f"{OUT}/ckpt-{step}" if "pattern" in sys.argv else f"{CHECKPOINTS}/step-{step}")

if RUN == 0 and "unsaved" not in sys.argv:
    keep(1)
meet()
if "fails" in sys.argv:
    sys.exit("diverged")
while "told.end" not in os.listdir(SETUP):
    if "deaf" not in sys.argv and runtime.stop_requested():
        keep(STEP + 5)
        sys.exit(0)
    time.sleep(0.05)
keep(9)
"""

RECIPE = """
class Export(Job):
    def __init__(self, folder):
        self.folder, self.out = folder, self.output_var("names")

    def run(self):
        self.out.set(os.listdir(self.folder))

class Blocker(Job):
    def __init__(self):
        self.out = self.output_var("out")

    def run(self):
        note("blocker")
        wait_for("go")
        self.out.set(1)
"""

CONFIG = """
train = TrainingJob("train.py", {words!r}, {arguments})
train.add_alias("train")
tk.register_output("last", score(train.last_checkpoint))
"""


def prepare(setup, words=(), arguments="", more=""):
    setup.write("train.py", training_lab.HEADER + SCRIPT)
    setup.recipe(evaluation_lab.RECIPE + RECIPE)
    setup.config(CONFIG.format(words=list(words), arguments=arguments) + more)
