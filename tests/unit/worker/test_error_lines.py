import pytest

from sisyphus.worker.error_lines import with_cause


def traceback(exception, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 3, in <module>', "    step()", "    ^^^^^^"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, *exception.splitlines()])


BAR = "\r 10%|█         | 1/10 [00:01<00:09,  1.00it/s]"
AFTERMATH = """\
[rank0]:[W101 12:00:00.1 ProcessGroupNCCL.cpp:1250] Warning: WARNING: process group has NOT been destroyed
Exception raised from check at c10/cuda/CUDAException.cpp:43 (most recent call first):
frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96 (0x7f in libc10.so)
resource_tracker.py:254: UserWarning: There appear to be 2 leaked semaphores, an error of sorts
  warnings.warn('resource_tracker: There appear to be %d '
"""
OWN = traceback("ValueError: bad")
CASES = {
    "plain": (OWN, "ValueError: bad"),
    "no message": (traceback("AssertionError"), "AssertionError"),
    "any name": (traceback("lab.data.Empty: no rows"), "lab.data.Empty: no rows"),
    "torch's prefix and aftermath": (traceback("ValueError: bad", "[rank0]: ") + AFTERMATH * 20, "ValueError: bad"),
    "chained": (traceback("KeyError: 1") + "\nDuring handling, another occurred:\n\n" + OWN, "ValueError: bad"),
    "several lines": (traceback("RuntimeError: CUDA error: assert\nPass this.\n"), "RuntimeError: CUDA error: assert"),
    "announced": (traceback("RuntimeError: In Net:\n\tMissing key\n\tMore"), "RuntimeError: In Net: Missing key"),
    "data loader": (traceback("ValueError: Caught in worker 0.\nOriginal " + OWN), "ValueError: bad"),
    "bars": (BAR * 500 + OWN + BAR * 500, "ValueError: bad"),
    "colours": (traceback("\x1b[1;35mValueError\x1b[0m: \x1b[35mbad\x1b[0m"), "ValueError: bad"),
    "at exit": (OWN + "Exception ignored in: <function f>\n" + traceback("TypeError: None"), "ValueError: bad"),
    "a thread later": (OWN + "Exception in thread Thread-1:\n" + traceback("EOFError"), "ValueError: bad"),
    "torchrun": (OWN + traceback("torch.errors.ChildFailedError: \n=====\ntrain.py FAILED"), "ValueError: bad"),
    "group": ("  + Exception Group " + traceback("ExceptionGroup: two", "  | ")[4:], "ExceptionGroup: two"),
    "syntax": ('  File "t.py", line 1\n    (\n    ^\nSyntaxError: never closed\n', "SyntaxError: never closed"),
    "survived": (OWN + "step\n" * 100 + "cp: cannot stat 'x'\nbye\n", "cp: cannot stat 'x'"),
    "C++": ("terminate called after throwing\n  what():  timeout\n" + AFTERMATH, "what():  timeout"),
    "long": (traceback("ValueError: " + "x" * 10**6), "ValueError: " + "x" * 288 + "..."),
}


@pytest.mark.parametrize(("output", "cause"), CASES.values(), ids=CASES)
def test_the_cause_is_found(output, cause):
    assert with_cause("it ended", output, trust_last_line=False) == f"it ended: {cause}"


def test_an_ordinary_last_line_is_not_passed_off_as_an_error():
    assert with_cause("it ended", "step 1\nstep 2\n", trust_last_line=False) == "it ended"
    assert with_cause("it ended", "step 1\nno data\n", trust_last_line=True) == "it ended. Its last line: no data"
    assert with_cause("it ended", BAR, trust_last_line=True) == "it ended"
