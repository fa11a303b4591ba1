import sys

open(sys.argv[1] + "/model", "w").write("trained")
