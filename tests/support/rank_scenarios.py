"""What the ranks of test_training_scripts.py do. Each function is a small training script."""

import builtins
import copy
import errno
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
import types

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import FileSystemWriter
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from sisyphus import runtime, training
from sisyphus.base.errors import UserError
from sisyphus.checkpoints.finding import WHOLE
from sisyphus.training import agreement, role_files

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:  # before torch 2.6
    from torch.distributed._composable.fsdp import fully_shard

torch.set_num_threads(1)
torch.cuda.is_available = lambda: False


def as_lists(module):
    whole = {name: getattr(one, "full_tensor", one.clone)() for name, one in module.state_dict().items()}
    return {name: one.tolist() for name, one in whole.items()}


def before_writing(part, action):
    """Calls it whenever this rank is about to create a file whose path has that part, in whichever thread."""

    def audit(event, arguments):
        if event == "open" and arguments[2] & os.O_CREAT and part in str(arguments[0]):
            action()

    sys.addaudithook(audit)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(
    total=20, every=4, keep=2, stop_at=None, by=signal.SIGUSR1, die_saving=None, skip_at=None, workers=0, lag=None
):
    """Five steps an epoch. It uses every kind of state that a restart could lose.

    With `lag` it saves in the background, and no file is written until that many more steps have changed the state.
    """
    world = training.init()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(world.rank)
    noise = torch.Generator().manual_seed(world.rank)
    model = nn.Sequential(nn.Linear(3, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 1))
    model.idle = nn.Parameter(torch.ones(2))  # its optimizer never has a state for it
    replicated = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9, 15], 0.5)
    data = [(index, torch.tensor([index, index % 3, 1.0])) for index in range(63)]
    sampler = training.Sampler(data, batch_size=12, seed=7)
    loader = DataLoader(data, batch_sampler=sampler, num_workers=workers)
    history, step = {"seen": {}, "evaluated": []}, None
    evaluation = training.Timer(epochs=2)
    if die_saving and world.rank == 1:
        before_writing(f"step-{die_saving}/optimizer/", die)
    may_write = threading.Event()
    if lag:
        before_writing(".distcp", may_write.wait)
    roles = {"model": replicated, "optimizer": optimizer, "schedule": schedule, "noise": noise, "history": history}
    checkpoints = training.Checkpoints(
        roles,
        every=training.Timer(steps=every),
        keep=keep,
        sampler=sampler,
        timers={"evaluation": evaluation},
        background=bool(lag),
    )
    info = checkpoints.load()
    for step, (ids, batch) in sampler.steps(loader, total=total):
        optimizer.zero_grad()
        for part in batch.chunk(2):
            target = random.random() + np.random.normal() + torch.rand(1, generator=noise)
            loss = (replicated(part) - target).square().mean()
            if (stop_at or {}).get(world.rank) == step.global_step:
                loss.register_hook(lambda _: signal_all_of_mine(by))
            loss.backward()
        optimizer.step()
        schedule.step()
        everyones = [None] * world.size
        dist.all_gather_object(everyones, ids.tolist())
        history["seen"][tuple(step)] = sorted(one for share in everyones for one in share)
        if step.global_step == skip_at:
            sampler.skip(range(world.rank * 2, world.rank * 2 + 2))
        if evaluation.is_due(step):
            history["evaluated"].append(step.global_step)
        training.log_metrics(step.global_step, loss=loss)
        if step.global_step % every == lag or step.global_step in {total, *(stop_at or {}).values()}:
            may_write.set()
        elif step.global_step % every == 0:
            checkpoints.wait()
            may_write.clear()
        checkpoints.after_step(step)
    return {"began": info.next_step.global_step, "weights": as_lists(model), **history}


def signal_all_of_mine(number):
    """From another process, as a scheduler does."""
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    os.system(f"kill -{int(number)} {' '.join(map(str, pids))}")


def train_sharded(total, timeout=None, background=False):
    world = training.init(timeout=timeout)
    torch.manual_seed(0)
    model = fully_shard(nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 1)), mesh=world.mesh["data"])
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    checkpoints = training.Checkpoints({"model": model, "optimizer": optimizer}, background=background)
    for step in range(checkpoints.load().next_step.global_step, total + 1):
        optimizer.zero_grad()
        if torch.__version__ >= "2.6":
            model(torch.ones(2, 4)).square().mean().backward()
        else:  # its fully_shard computes only on GPUs
            for one in model.parameters():
                one.grad = one.detach().square()
        optimizer.step()
        checkpoints.save(step)
    moments = [optimizer.state[one]["exp_avg"].full_tensor().tolist() for one in model.parameters()]
    return as_lists(model), moments


def evaluate_sharded(path):
    model = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 1))
    return training.load_checkpoint(path, model=model).last_step.global_step, as_lists(model)


def groups(parallel=None, timeout=None):
    world = training.init(parallel, timeout=timeout)
    members = {name: dist.get_process_group_ranks(world.mesh.get_group(name)) for name in ("pipe", "data", "model")}
    backends = {name: dist.get_backend(world.mesh.get_group(name)) for name in members}
    _, share = next(training.Sampler(8, 4, shuffle=False).steps())
    return {"place": (world.rank, world.size, world.local_rank), "share": share, "backends": backends, **members}


def stages(seed, background=False):
    world = training.init(training.Parallel(pipe=2))
    torch.manual_seed(seed + world.rank)
    stage = nn.Linear(2, 2)
    checkpoints = training.Checkpoints({"model": stage}, background=background)
    checkpoints.load()
    checkpoints.save(1)
    return as_lists(stage)


def save_steps(steps, permanent=(), keep=2):
    checkpoints = training.Checkpoints({"model": nn.Linear(1, 1)}, keep=keep)
    for step in steps:
        checkpoints.save(step, permanent=step in permanent)


def ask_a_clock(seconds_by_step):
    """Only rank 0's clock moves."""
    world, now = training.init(), [0.0]
    time.monotonic = lambda: now[0]
    timer = training.Timer(seconds=60)
    checkpoints = training.Checkpoints({}, timers={"evaluate": timer}, every=training.Timer(seconds=100), keep=None)
    due = []
    for step, seconds in enumerate(seconds_by_step, checkpoints.load().next_step.global_step):
        now[0] += seconds * (world.rank == 0)
        due += [step] * timer.is_due(step)
        checkpoints.after_step(step)
    return due


def complaints():
    training.init()
    training.Checkpoints({"model": nn.Linear(1, 1)}).save(1)

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        training.Checkpoints({"model": nn.Linear(300, 300)}).save(2)

    def start_over():
        checkpoints = training.Checkpoints({"model": nn.Linear(1, 1)})
        checkpoints.load()
        checkpoints.after_step(next(training.Sampler(8, 4).steps())[0])

    mistakes = {
        "forgotten sampler": start_over,
        "another role": lambda: training.Checkpoints({"critic": nn.Linear(1, 1)}).load(),
        "another shape": lambda: training.Checkpoints({"model": nn.Linear(2, 2)}).load(),
        "no state": lambda: training.Checkpoints({"best": 0.5}),
        "no timer": lambda: training.Checkpoints({}, every=100),
        "no truth": lambda: training.Checkpoints({}, background="no"),
        "no checkpoint": lambda: training.load_checkpoint("checkpoints/step-7"),
        "little data": lambda: training.Sampler(3, 4),
        "another order": lambda: next(training.Sampler(8, 4).steps(DataLoader(range(8)))),
        "no number": lambda: training.log_metrics(1, loss=torch.ones(2)),
        "full disk": fill_the_disk,
    }
    said = {}
    for name, mistake in mistakes.items():
        try:
            mistake()
        except UserError as error:
            said[name] = str(error)
    return said


def count_up(total, width=64):
    """Each rank has a shard, whose weights are the number of the step. Returns them as they were loaded."""
    world = training.init()
    model = fully_shard(nn.Linear(width, width, bias=False), mesh=world.mesh["data"])
    nn.init.zeros_(model.weight)
    notes = {}
    checkpoints = training.Checkpoints({"model": model, "notes": notes}, keep=None)
    first = checkpoints.load().next_step.global_step
    loaded = (first - 1, model.weight.full_tensor().unique().tolist(), list(notes))
    for step in range(first, total + 1):
        nn.init.constant_(model.weight, step)
        notes[step] = "seen"
        checkpoints.save(step)
    return loaded


def evaluate_count(path, width=64):
    model = nn.Linear(width, width, bias=False)
    training.load_checkpoint(path, model=model)
    return model.weight.unique().tolist()


def evaluate_a_step_each():
    return evaluate_count(f"step-{training.init().rank + 1}")


def count_up_with_a_failing_disk(total):
    """Root may read anything, so permissions would not do."""
    real = builtins.open

    def failing(path, *args, **kwargs):
        if str(path).endswith(".distcp") and os.environ["RANK"] == "1":
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        return real(path, *args, **kwargs)

    builtins.open = failing
    return count_up(total)


def use_numpys_numbers():
    training.init(timeout=np.int64(100))
    every = training.Timer(steps=np.int64(2), seconds=np.float32(1000))
    checkpoints = training.Checkpoints({}, every=every, keep=np.int64(1))
    for step in np.arange(1, 6):
        checkpoints.after_step(training.StepInfo(np.int64(1), step, step, step == 9))
    return training.Checkpoints({}).load().next_step


def load_fixture(save=False):
    """tests/data/checkpoint-1 was written by this function with save=True."""
    training.init()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(int(save))
    model = nn.Linear(2, 1)
    nn.init.constant_(model.weight, int(save))
    optimizer = torch.optim.SGD(model.parameters(), 0.25, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    notes, sampler = {}, training.Sampler(10, 2, seed=3)
    roles = {"model": model, "optimizer": optimizer, "schedule": schedule, "notes": notes}
    checkpoints = training.Checkpoints(roles, sampler=sampler, every=training.Timer(steps=2))
    checkpoints.load()
    for step, indices in sampler.steps(total=2 if save else 3):
        optimizer.zero_grad()
        model(torch.ones(2)).backward()
        optimizer.step()
        schedule.step()
        sampler.skip([0])
        notes[step.global_step] = indices
        checkpoints.after_step(step)
    draws = [random.getrandbits(16), int(np.random.randint(2**16)), int(torch.randint(2**16, ()))]
    return {"step": tuple(step), "weight": model.weight.tolist(), "notes": notes, "draws": draws}


def load_another_shape(width):
    training.Checkpoints({"model": nn.Linear(4, 4, bias=False)}).save(1)
    model = nn.Linear(width, width, bias=False)
    before = as_lists(model)
    try:
        training.load_checkpoint("checkpoints/step-1", model=model)
    except UserError as error:
        return str(error), as_lists(model) == before


def count_up_as_torch_2_10_would(total):
    finish = FileSystemWriter.finish
    FileSystemWriter.finish = lambda self, metadata, results: finish(self, copy.copy(metadata), results)
    return count_up(total)


def timeouts(**arguments):
    """Of the groups as they were made, in seconds. To wait for a short one would also cut a slow start short."""
    world = training.init(**arguments)
    groups = [dist.group.WORLD, agreement.group(), *map(world.mesh.get_group, ("pipe", "data", "model"))]
    return [group._get_backend(world.device).options._timeout.total_seconds() for group in groups]


def pretend_gpus(count, uuid):
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: count
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(**({"uuid": uuid} if uuid else {}))


def join_on_pretended_gpus(count, backend=None):
    """Returns the refusal, or the GPU with which the rank would have made its process group."""
    pretend_gpus(count, uuid=os.environ.get("UUID"))
    chosen = []
    torch.cuda.set_device = chosen.append

    def instead(_, *, store, **options):
        store.set(f"came/{options['rank']}", "")
        if options["rank"] == 0:
            store.wait([f"came/{rank}" for rank in range(options["world_size"])])
        raise InterruptedError

    dist.init_process_group = instead
    try:
        training.init(backend=backend)
    except UserError as error:
        return str(error)
    except InterruptedError:
        return str(*chosen)


class Average:
    """A custom role."""

    state = None

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def save_as_from_a_gpu(device="cuda:0", background=False):
    """torch writes a storage's device as a tag. Those of three floats get a GPU's, and the counter stays on the CPU."""
    torch.serialization.register_package(0, lambda storage: device if storage.nbytes() == 12 else None, lambda *_: None)
    average = Average()
    average.state = {"shadow": [torch.full((3,), 2.0)]}
    ema = {"weight": torch.ones(3), "count": torch.tensor(7)}
    training.Checkpoints({"ema": ema, "average": average}, background=background).save(1)


def load_from_a_gpu(gpus=0):
    """Returns the values, and the GPUs to which torch was told to restore them."""
    world, restored_to = training.init(), []

    def restore(storage, location):
        if gpus and location.startswith("cuda"):
            restored_to.append(location)
            return storage

    torch.serialization.register_package(0, lambda _: None, restore)
    ema, average = {}, Average()
    checkpoints = training.Checkpoints({"ema": ema, "average": average})
    if gpus:
        cuda = types.SimpleNamespace(
            is_available=lambda: True, device_count=lambda: gpus, current_device=lambda: world.rank
        )
        role_files.torch = types.SimpleNamespace(**vars(torch) | {"cuda": cuda})  # Gloo must not believe it
    checkpoints.load()
    return [ema["weight"].tolist(), ema["count"].item(), average.state["shadow"][0].tolist()], restored_to


def whole_steps():
    names = os.listdir("checkpoints")
    return sorted(int(name.removeprefix("step-")) for name in names if os.path.exists(f"checkpoints/{name}/{WHOLE}"))


def sharded_and_replicated():
    world = training.init()
    sharded = fully_shard(nn.Linear(4, 4, bias=False), mesh=world.mesh["data"])
    return {"sharded": sharded, "replicated": nn.Linear(4, 4, bias=False), "notes": {"seen": [], "sum": torch.zeros(1)}}


def change_while_saving():
    """Returns what was whole during and after each save, what each holds, and what this rank had to copy."""
    roles, may_write, whole, held = sharded_and_replicated(), threading.Event(), [], []
    checkpoints = training.Checkpoints(roles, keep=1, background=True)
    before_writing(".distcp", may_write.wait)

    def change(number):
        for name in ("sharded", "replicated"):
            nn.init.constant_(roles[name].weight, number)
        roles["notes"]["seen"].append(number)
        roles["notes"]["sum"] += number

    os.makedirs("checkpoints", exist_ok=True)
    for step in (1, 2):
        may_write.clear()
        change(step)
        path = checkpoints.save(step)
        assert checkpoints.save(step) == path
        change(10)
        child = multiprocessing.Process(target=training.done)  # it has no save to wait for
        child.start()
        child.join()
        during = whole_steps()
        dist.barrier()
        may_write.set()
        loaded = {"sharded": nn.Linear(4, 4, bias=False), "replicated": nn.Linear(4, 4, bias=False), "notes": {}}
        training.load_checkpoint(path, **loaded)
        notes = loaded.pop("notes")
        held.append([*(one.weight.unique().item() for one in loaded.values()), notes["seen"], notes["sum"].item()])
        whole.append((during, whole_steps()))
    return whole, held, [name for name, copies in checkpoints._copies.items() if copies]


def fill_the_disk_of_rank_1(part):
    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if dist.get_rank() == 1:
        before_writing(part, fail)


def fail_in_the_background():
    """Every odd step fails. Returns what each call that must wait for a save then said, and what is whole."""
    roles = sharded_and_replicated()
    checkpoints = training.Checkpoints(roles, background=True)
    checkpoints.save(0)

    def step_on(step):
        while True:
            checkpoints.after_step(step := step + 1)

    calls = {
        "after_step": step_on,
        "the next save": lambda step: checkpoints.save(step + 1),
        "a plain save": lambda step: training.Checkpoints({}).save(step + 1),
        "permanent": lambda step: checkpoints.save(step, permanent=True),
        "load": lambda _: checkpoints.load(),
        "wait": lambda _: checkpoints.wait(),
        "done": lambda _: training.done(),
    }
    said = {}
    for step, (name, call) in zip(range(1, 99, 2), calls.items(), strict=False):
        fill_the_disk_of_rank_1(f"step-{step}/sharded/")
        checkpoints.save(step)
        try:
            call(step)
        except UserError as error:
            said[name] = str(error)
    roles["notes"]["lock"] = threading.Lock()
    checkpoints.save(100)
    try:
        checkpoints.wait()
    except UserError as error:
        said["no copy"] = str(error)
    whole = whole_steps()
    del roles["notes"]["lock"]
    checkpoints.save(100)
    checkpoints.wait()
    return said, whole, whole_steps()


def end_while_saving(fails=False, destroys=False):
    """The save goes on only when the script has ended."""
    checkpoints = training.Checkpoints(sharded_and_replicated(), background=True)
    has_ended = threading.Event()
    before_writing("checkpoints/", has_ended.wait)
    if fails:
        fill_the_disk_of_rank_1("sharded/")
    checkpoints.save(1)
    if destroys:
        dist.destroy_process_group()
    has_ended.set()


def save_in_and_after_an_evaluation():
    checkpoints = training.Checkpoints({"model": nn.Linear(1, 1)}, background=True)
    with torch.inference_mode():
        checkpoints.save(1)
    checkpoints.save(2)
    checkpoints.wait()
    return whole_steps()


def pause(total, asks=None, reporters=(0, 1), background=False):
    """Returns the step after which `asks` was first true. Without that, `after_step` decides."""
    world = training.init()
    checkpoints = training.Checkpoints({"notes": {}}, background=background)
    sampler = training.Sampler(20, 2)
    counted = range(1, total + 1)
    for step in counted if reporters else (step.global_step for step, _ in sampler.steps(total=total)):
        if world.rank in reporters:
            runtime.report_progress(step, total)
        if asks is None:
            checkpoints.after_step(step)
        elif {"runtime": runtime.stop_requested, "training": training.should_stop}[asks]():
            return step
    return "ended"


def tune(total, lr=0.1, schedule=None, sets_after_load=False, end=None, reports=False, **options):
    """A loop that only counts its steps. `end` names what follows it."""
    world = training.init()
    torch.manual_seed(0)
    model, notes = nn.Linear(2, 1), {"steps": 0}
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    roles = {"model": model, "optimizer": optimizer, "notes": notes}
    if schedule == "cosine":
        roles["schedule"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    checkpoints = training.Checkpoints(roles, every=training.Timer(steps=3), **options)
    first = checkpoints.load().next_step.global_step
    began = {"step": first, "weights": as_lists(model), "momenta": len(optimizer.state), "notes": dict(notes)}
    if sets_after_load:
        optimizer.param_groups[0]["lr"] = lr
    began |= {"lr": optimizer.param_groups[0]["lr"], "draw": torch.rand(1).item()}
    for step in range(first, total + 1):
        optimizer.zero_grad()
        model(torch.ones(2)).square().backward()
        optimizer.step()
        if schedule == "cosine":
            roles["schedule"].step()
        elif schedule == "by hand":
            optimizer.param_groups[0]["lr"] /= 2
        notes["steps"] += 1
        if reports:
            runtime.report_progress(step, total)
        checkpoints.after_step(step)
    ended = {"weights": as_lists(model), "draw": torch.rand(1).item()}
    for action in end or ():
        if action == "done" or (action == "done on 0" and world.rank == 0):
            training.done()
        elif action == "average":
            model.weight.data.mul_(0.5)
        elif action == "note":
            notes["steps"] = -1
        elif action == "save":
            checkpoints.save(total)
        elif action == "barrier":
            dist.barrier()
        elif action == "leave":
            dist.destroy_process_group()
    return began, ended


def count_sharded():
    world = training.init()
    checkpoints = training.Checkpoints({"model": fully_shard(nn.Linear(4, 4), mesh=world.mesh["data"])})
    checkpoints.after_step(1)
    if world.rank == 0:
        training.done()
    dist.barrier()
