from lab import Reader, Source

from sisyphus import tk


def py(number):
    reader = Reader(number, Source(number).out)
    reader.add_alias(f"reader-{number}")
    tk.register_output(f"side/{number}", reader.out)
