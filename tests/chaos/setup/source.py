from lab import Source

from sisyphus import tk


def py(number):
    tk.register_output(f"side/source-{number}", Source(number).out)
