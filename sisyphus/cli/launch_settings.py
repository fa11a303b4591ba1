"""The last settings file of the workers of `sis launch --hostfile`, whatever engine the setup itself has."""


def engine() -> object:
    from sisyphus.engines import HostsEngine

    return HostsEngine(hosts=())  # only a manager needs to know them
