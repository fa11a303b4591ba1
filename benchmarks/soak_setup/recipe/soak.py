from sisyphus import Job, Task


class Short(Job):
    def __init__(self, name, inputs, ids=1):
        self.name, self.inputs, self.ids = name, inputs, ids
        self.out = self.output_path("out")

    def tasks(self):
        yield Task("run", args=range(self.ids))

    def run(self, index):
        if index == 0:
            with open(self.out, "w") as file:
                file.write("done\n")
