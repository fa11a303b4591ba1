"""The limit on logs that docs/reference/limits.md states."""

import json

MIB = 1 << 20


def test_the_json_of_a_huge_log_holds_its_end(setup):
    log = setup.write("work/lab/Old.0123456789ab/info").with_name("log.run.1")
    with log.open("wb") as file:
        file.seek(10 * 10**9)
        file.write(b"\nlast\n")
    said, _, answer = setup.sis("logs", "--json", log.parent).rstrip().rpartition("\n")
    lines = json.loads(answer)["lines"]
    assert "only the last 16 MiB" in said and lines[-1] == "last" and sum(map(len, lines)) <= 16 * MIB
