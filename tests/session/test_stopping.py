"""A real run is stopped between steps, and what it then writes is whole. `test_patience.py` has the waiting times."""

import select
import sys

import numpy as np
import pytest
from conftest import TORCH
from support.jobs import wait_until
from support.users import User, said

IMPATIENT = (
    "from unleak.thresholds import stopping; stopping.QUIET_SECONDS = 1\nfrom unleak.__main__ import main; main()"
)
# With this clock, `--seconds 3600` are over as soon as the program has called `time_is_up`.
PROGRAMS_CLOCK = """\
import os, threading, time
class Timer(threading.Timer):
    def run(self):
        while self.interval == 3600 and not os.path.exists("time is up"):
            time.sleep(0.01)
        self.interval %= 3600
        super().run()
threading.Timer = Timer
from unleak.__main__ import main
main()
"""
STEPS = """
import itertools, os, time, numpy as np
kept, begun, ended = [], [], []
def step(number):
    begun.append(number)
    kept.append(np.ones(20_000)[:2])
    time.sleep(0.01)
    ended.append(number)
def time_is_up():
    open("time is up", "w").close()
def train():
    for number in itertools.count():
        step(number)
        if number == 20 and os.path.exists("is timed"):
            time_is_up(), time.sleep(200)
"""
STOPS = [("--stop-on-leak",), ("--steps", "20")]
TIMED = ("--seconds", "3600")


def run(user, *arguments):
    if TIMED[0] not in arguments:
        return user.unleak("run", "--json", "report.json", *arguments)
    user.workspace.write("", "is timed")
    return user.call(sys.executable, "-c", PROGRAMS_CLOCK, "run", "--json", "report.json", *arguments)


@pytest.fixture
def someone(workspace):
    return User(workspace, is_confined=False)


def test_a_checkpoint_that_a_step_saves_is_whole(user):
    source = """
    class Slow:
        def __array__(self, *_, **__):
            return time.sleep(0.003) or np.zeros(100)
    for number in itertools.count():
        step(number)
        np.savez("ckpt.npz", **{f"layer{i}": Slow() for i in range(10)})
    """
    outcome = user.unleak("run", "--stop-on-leak", user.workspace.write(source, prelude=STEPS))
    assert outcome.status == 3 and "Force" not in outcome.stderr, outcome.stderr
    assert len(np.load(user.folder / "ckpt.npz").files) == 10


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("every", [1, 7])
def test_a_loop_that_saves_is_not_taken_for_the_steps(someone, stop, every):
    source = f"""
    for number in itertools.count(1):
        step(number)
        if number % {every} == 0:
            with open("ckpt.txt", "w") as file:
                for layer in range(25):
                    file.write(f"{{layer}}\\n"), time.sleep({0.0008 * every})
    """
    outcome = run(someone, *stop, someone.workspace.write(source, prelude=STEPS))
    assert stop[0] in outcome.report["ending"] and "Force" not in outcome.stderr, outcome.stderr
    assert len((someone.folder / "ckpt.txt").read_text().split()) == 25


def test_a_save_after_the_loop_is_not_stopped_for_the_loops_leak(someone):
    source = """
    for number in range(48):
        step(number)
    with open("ckpt.txt", "w") as file:
        for layer in range(100):
            file.write(f"{layer}\\n"), time.sleep(0.02)
    """
    prelude = STEPS.replace("time.sleep(0.01)", "pass")
    outcome = run(someone, "--stop-on-leak", someone.workspace.write(source, prelude=prelude))
    assert outcome.status == 3, outcome.stderr
    assert not (someone.folder / "ckpt.txt").exists() or len((someone.folder / "ckpt.txt").read_text().split()) == 100


@pytest.mark.parametrize("stop", [("--steps", "20"), TIMED])
def test_cleanup_that_is_still_writing_is_waited_for(user, stop):
    source = """
    try:
        train()
    finally:
        with open("ckpt.txt", "w") as file:
            for part in range(16):
                file.write("part\\n"), file.flush(), time.sleep(0.05)
            file.write("END")
    """
    program = user.workspace.write(source, prelude=STEPS)
    # This shell ends first, at Ctrl-C. The program has none of the test's pipes, so only unleak waits for it.
    outcome = run(user, *stop, "--", "sh", "-c", f"python {program} >/dev/null 2>&1; exit")
    assert (user.folder / "ckpt.txt").read_text() == "part\n" * 16 + "END"
    assert outcome.status == 3 and "Force" not in outcome.stderr, outcome.stderr


def test_cleanup_that_hangs_is_forced_and_the_report_says_so(someone):
    source = """
    import signal
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        train()
    finally:
        while True:
            print("still here", flush=True), time.sleep(0.1)
    """
    program = someone.workspace.write(source, prelude=STEPS)
    outcome = someone.call(sys.executable, "-c", IMPATIENT, "run", "--json", "report.json", "--steps", "20", program)
    assert (
        outcome.status == 3
        and "Force was needed: the program did not exit, so unleak sent SIGTERM" in outcome.report["ending"]
    )


@pytest.mark.parametrize("stop", [*STOPS, TIMED])
@pytest.mark.parametrize("handler", ["finally: print(begun == ended)", "except BaseException: print(begun == ended)"])
def test_a_stopped_python_exits_with_a_failure_even_if_it_catches_the_stop(someone, stop, handler):
    source = f"left_open = open('log', 'w')\nleft_open.write('flushed')\ntry:\n    train()\n{handler}"
    someone.workspace.write(source, prelude=STEPS)
    outcome = run(someone, *stop, "--", "bash", "-ec", "python program.py; echo went on")
    assert outcome.status == 3 and outcome.stdout == "True\n", outcome.stderr
    assert (someone.folder / "log").read_text() == "flushed"


@pytest.mark.parametrize("arguments", [("run", "--steps", "20"), ("run", "--stop-on-leak"), ("peak", "--in-place")])
def test_a_stopped_program_is_not_restarted_but_another_still_runs(someone, arguments):
    source = """
    import itertools
    print("started")
    kept, optimizer = [], torch.optim.SGD(model.parameters(), 0.1)
    for number in itertools.count():
        kept.append(model(batch()).mean())
        model(batch()).mean().backward(), optimizer.step()
    """
    if "peak" in arguments:  # it measures only PyTorch
        someone.workspace.write(source, prelude=TORCH)
    else:
        someone.workspace.write("print('started')\ntrain()", prelude=STEPS)
    script = "for try in 1 2 3; do python program.py && break; done; python -c 'print(\"uploaded\")'"
    outcome = someone.unleak(*arguments, "--", "bash", "-c", script)
    assert outcome.stdout == "started\nuploaded\n" and "Force" not in outcome.stderr, outcome.stderr


def test_a_job_that_ignores_ctrl_c_is_stopped_between_steps(someone):
    source = """
    try:
        for number in itertools.count():
            step(number)
            number < 20 or time_is_up()
    finally:
        print(begun == ended)
    """
    someone.workspace.write(source, prelude=STEPS)
    outcome = run(someone, *TIMED, "--", "sh", "-c", "trap '' INT; exec python program.py")
    assert outcome.stdout == "True\n" and "Force" not in outcome.stderr, outcome.stderr


def test_seconds_stops_the_job_as_ctrl_c_would(someone):
    source = """
    try:
        time_is_up()
        while True:
            time.sleep(0.01)
    except KeyboardInterrupt:
        print("saved")
    """
    someone.workspace.write(source, prelude=STEPS)
    outcome = run(someone, *TIMED, "--", "bash", "-c", "python program.py; true")
    assert (outcome.status, outcome.stdout) == (0, "saved\n") and "--seconds" in outcome.report["ending"]


@pytest.mark.parametrize("stop", STOPS)
def test_steps_in_a_thread_end_the_main_thread_once_it_has_saved(someone, stop):
    source = """
    import threading
    from unleak.agent.loop_agent import LoopAgent
    def save(file):
        file.write("first ")
        while not LoopAgent.at_work.connection.status.has_stopped:
            time.sleep(0.3)
        time.sleep(0.3)  # a chance for unleak to interrupt the save, which it must not take
        file.write("second")
    trainer = threading.Thread(target=train)
    try:
        with open("ckpt.txt", "w") as file:
            trainer.start(), save(file)
        trainer.join()
        print("went on")
    finally:
        print(begun == ended)
    """
    outcome = run(someone, *stop, someone.workspace.write(source, prelude=STEPS))
    assert outcome.stdout == "True\n" and "Force" not in outcome.stderr, outcome.stderr
    assert (someone.folder / "ckpt.txt").read_text() == "first second"


@pytest.mark.parametrize("stop", STOPS)
def test_a_thread_that_saves_is_left_to_finish(someone, stop):
    source = """
    import threading
    def save():
        with open("ckpt.txt", "w") as file:
            file.write("layer\\n"), threading.main_thread().join()
            for layer in range(7):
                file.write("layer\\n"), file.flush(), time.sleep(0.05)
    threading.Thread(target=save).start()
    train()
    """
    outcome = run(someone, *stop, someone.workspace.write(source, prelude=STEPS))
    assert (someone.folder / "ckpt.txt").read_text() == "layer\n" * 8 and "Force" not in outcome.stderr, outcome.stderr


def test_a_pool_is_stopped_between_its_tasks(someone):
    source = """
    import multiprocessing
    def task(number):
        with open(f"out/{number}", "w") as file:
            step(number), file.write("whole")
    os.mkdir("out")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(task, range(100_000), chunksize=1)
    """
    program = someone.workspace.write(source, prelude=STEPS)
    outcome = someone.unleak("run", "--stop-on-leak", program)
    assert outcome.status == 3 and "Force" not in outcome.stderr, outcome.stderr
    assert {path.read_text() for path in (someone.folder / "out").iterdir()} == {"whole"}


def test_a_server_that_gets_no_more_requests_is_stopped(workspace):
    source = """
    import asyncio
    def answer():
        step(os.read(0, 1))
        print(flush=True)
    async def serve():
        asyncio.get_running_loop().add_reader(0, answer)
        while True:
            await asyncio.sleep(0.1)
    asyncio.run(serve())
    """
    process = workspace.start_run("--stop-on-leak", workspace.write(source, prelude=STEPS))
    while not select.select([process.stderr], [], [], 0.05)[0]:  # until the leak is announced
        process.stdin.write("?"), process.stdin.flush(), process.stdout.readline()
    process.wait(100)
    outcome = workspace.finish(process)
    assert outcome.status == 3 and outcome.report["ending"] == "The program was stopped, as --stop-on-leak asks."


@pytest.mark.parametrize("stop", STOPS)
def test_ranks_stop_at_one_step_and_none_is_killed_while_it_saves(someone, stop):
    source = """
    import itertools, time
    torch.distributed.init_process_group("gloo")
    rank, kept = torch.distributed.get_rank(), []
    try:
        for number in itertools.count():
            loss = model(batch()).mean()
            kept.append(loss if rank else None)
            torch.distributed.all_reduce(loss.detach().clone())
            done = number
    finally:
        time.sleep(0 if rank else 1)  # a slow save. torchrun looks at its ranks ten times a second
        open(f"saved{rank}", "w").write(f"{number} {done}")
    """
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    outcome = someone.unleak("run", *stop, "--", *torchrun, someone.workspace.write(source, prelude=TORCH))
    assert outcome.status == 3 and "Force" not in outcome.stderr, outcome.stderr
    assert len({step for rank in "01" for step in (someone.folder / f"saved{rank}").read_text().split()}) == 1


@pytest.mark.parametrize(
    ("arguments", "how"),
    [
        (("run",), "sh -c"),
        (("run", "--steps", "20"), "sh -c"),
        (("run", *TIMED), "setsid sh -c"),
        (("run", *TIMED), "nohup sh -c"),
        (("fix", "--in-place"), "sh -c"),
    ],
)
def test_what_the_job_leaves_running_is_left_alone(someone, arguments, how):
    source = f"""
    import subprocess
    upload = "while [ ! -e go ]; do sleep 0.1; done; echo done > uploaded"
    subprocess.Popen([*"{how}".split(), upload], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    {"train()" if "--steps" in arguments or TIMED[0] in arguments else "step(0)"}
    """
    command, *options = *arguments, someone.workspace.write(source, prelude=STEPS)
    outcome = run(someone, *options) if command == "run" else someone.unleak(command, *options)
    (someone.folder / "go").touch()
    wait_until((someone.folder / "uploaded").exists, seconds=20)
    assert "Force" not in said(outcome)
