"""Stop a job at each thing that it does to the disk, in a forked child, and check what is left."""

import errno
import json
import os
import shutil
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

from glm_doctor.checkpoints import merge
from glm_doctor_fixes.apply import journal
from glm_doctor_fixes.folder import read_files
from glm_doctor_fixes.plan import plan_repairs
from glm_doctor_quant.checkpoint.files import writer
from glm_doctor_quant.common.text import DoctorError

from .models import snapshot

FINISHED, REFUSED = 0, 2
WRITES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def at_step(number, action, events):
    steps = count()

    def hook(event, arguments):
        is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in events and not is_reading and next(steps) >= number:
            action()

    return lambda: sys.addaudithook(hook)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def in_child(prepare, job):
    if not (child := os.fork()):
        status = 1
        try:
            prepare()
            job()
            status = FINISHED
        except DoctorError as error:
            status = REFUSED if "the disk cannot take" in str(error) else 1
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def interrupt_merge():
    import resource  # which Windows lacks

    job = *_, out = [Path(argument) for argument in sys.argv[1:]]
    writer.SHARD_BYTES = 40_000
    merge(*job)
    right, finished = snapshot(out), snapshot(out.parent)
    shutil.rmtree(out)
    before = snapshot(out.parent)

    def check(status, expected):
        assert status == expected, status
        assert status != REFUSED or snapshot(out.parent) == before
        # Only a folder with the right contents has a config.json with anything in it.
        for config in out.parent.rglob("config.json"):
            assert config.parent == job[0] or not config.stat().st_size or snapshot(config.parent) == right
        if not out.exists():
            merge(*job)
            assert snapshot(out.parent) == finished
        assert snapshot(out) == right
        for folder in (out, *out.parent.glob(".*")):
            shutil.rmtree(folder)

    steps = {}
    for name, action, events, expected in (
        ("kill", kill, WRITES, -signal.SIGKILL),
        ("full disk", fill_disk, ("open", "os.mkdir", "os.rename"), REFUSED),
    ):
        steps[name] = 0
        while (status := in_child(at_step(steps[name], action, events), partial(merge, *job))) != FINISHED:
            check(status, expected)
            steps[name] += 1
        check(status, FINISHED)
    # The system itself refuses a write that is half done.
    limit_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    check(in_child(limit_size, partial(merge, *job)), REFUSED)
    print(json.dumps(steps | {"size limit": 1}))


def interrupt_fix_and_undo():
    """Whichever of the two is killed, and wherever, either one then takes the folder to its proper end."""
    folder = Path(sys.argv[1])
    plan, original = plan_repairs(read_files(folder)), snapshot(folder)

    def fix():
        journal.recover(folder)
        if not journal.fixes(folder):
            journal.apply_plan(folder, plan)

    def undo():
        try:
            journal.undo(folder)
        except DoctorError as error:
            assert "has no fix to undo" in str(error)

    fix()
    ends, steps = {fix: snapshot(folder), undo: original}, {}
    for job, opposite in ((fix, undo), (undo, fix)):
        for step in count():
            for next_job in (job, opposite):
                opposite()
                status = in_child(at_step(step, kill, WRITES), job)
                assert status in (FINISHED, -signal.SIGKILL), status
                now = snapshot(folder)
                assert all(now[name] in (original[name], ends[fix][name]) for name in original)
                next_job()
                assert snapshot(folder) == ends[next_job], (
                    job,
                    step,
                    next_job,
                    snapshot(folder).keys() ^ ends[next_job],
                )
            if status == FINISHED:
                steps[job.__name__] = step
                break
    print(json.dumps(steps))
