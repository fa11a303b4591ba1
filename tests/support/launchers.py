"""The launchers that need no scheduler."""

import shutil

import pytest

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
each_launcher = pytest.mark.parametrize("launcher", ["direct", "torchrun", pytest.param("mpirun", marks=needs_mpi)])
