"""How much is accepted. docs/reference/limits.md states these figures."""

MOST_HOSTS = 100_000  # in a list or a file
LONGEST_HOST_NAME = 255
MOST_IN_A_COUNT = 100_000  # nodes, processes, jobs of a chain, tasks of a job
MOST_TASK_IDS = 1_000_000
LARGEST_TEXT_FILE = 16 << 20
LONGEST_LOG_LINE = 1 << 20
LONGEST_LOG_TAIL = 16 << 20
