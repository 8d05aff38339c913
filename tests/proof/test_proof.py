"""Each diagnosis is tested in a copy of the process, and the program never notices."""

import pytest
from conftest import TORCH, WAIT_FOR_SNAPSHOTS

PER_STEP = 128 * (64 + 256) * 4
LOOP = """
    first, second, total = [], {{}}, 0
    alias = first
    for step in range(30):
        loss = model(batch()).mean()
        first.append(loss)
        {also}
"""


def test_the_proof_is_shown_and_saved(workspace):
    outcome = workspace.diagnose(LOOP.format(also=""))
    finding = outcome.finding
    assert finding["proved_bytes"] == pytest.approx(PER_STEP * finding["proved_step"], rel=0.1)
    assert "Proof: Emptying `first` in a copy of the process" in outcome.stderr
    assert finding["other_holders"] == []  # another name for the same list is no second holder


@pytest.mark.parametrize(("also", "name"), [("second[step] = loss", "second"), ("total = total + loss", "total")])
def test_a_second_holder_is_found_with_its_line(workspace, also, name):
    outcome = workspace.diagnose(LOOP.format(also=also))
    finding = outcome.report["findings"][0]
    (other,) = finding["other_holders"]
    lines = {holder["chain"][0]["via"]: holder["blame"]["source"] for holder in (finding, other)}
    assert lines == {"first": "first.append(loss)", name: also}, outcome.stderr
    assert "freed only" in finding["proof"] and "Change both" in outcome.stderr
    assert finding["proved_bytes"] == pytest.approx(PER_STEP * finding["proved_step"], rel=0.1)


def test_a_holder_that_cannot_be_seen_is_admitted(workspace):
    outcome = workspace.diagnose(
        "import ctypes\nif 1:" + LOOP.format(also="ctypes.pythonapi.Py_IncRef(ctypes.py_object(loss))")
    )
    assert outcome.finding["proved_bytes"] < PER_STEP and "cannot see holds the rest" in outcome.finding["proof"]


@pytest.mark.parametrize(("statement", "verdict"), [("INSERT INTO rows VALUES (?)", "leak"), ("SELECT ?", "clean")])
def test_the_experiment_names_a_holder_with_a_compiled_inside(workspace, statement, verdict):
    outcome = workspace.diagnose(
        f"""
        import io, sqlite3
        innocent = io.BytesIO(b"x" * 100_000)
        class Log:
            def __init__(self):
                self.database = sqlite3.connect(":memory:", cached_statements=0)
                self.database.execute("CREATE TABLE rows (data)")
        log = Log()
        for step in range(40):
            output = model(batch()).detach()
            log.database.execute("{statement}", [output.numpy().tobytes() * 50])
        """
    )
    assert outcome.verdict == verdict, outcome.stderr
    if verdict == "leak":
        assert outcome.path == "log.database" and "log.database.execute" in outcome.finding["blame"]["source"], (
            outcome.stderr
        )


def test_growth_with_no_holder_gives_the_command_to_run_next(workspace):
    source = "import ctypes\nfor step in range(40):\n    model(batch())\n    ctypes.CDLL(None).malloc(100_000)"
    outcome = workspace.run(workspace.write(source, "my program.py", TORCH), "--size", "2")
    assert "unleak native -- " in outcome.finding["fix"] and " 'my program.py' --size 2`" in outcome.finding["fix"]
    assert outcome.finding["proved_bytes"] is None


def test_the_copy_runs_no_finalizer_and_touches_nothing(workspace):
    outcome = workspace.diagnose(
        """
        import mmap, os, sqlite3, tempfile, weakref
        shared = mmap.mmap(-1, 16)
        def mark(*_):
            shared[0] = 1
            os._exit(9)  # which would also spoil the proof
        class Record:
            __del__ = mark
        def unfinished():
            try:
                yield
            finally:
                mark()
        records, references = [], []
        for step in range(20):
            record = Record()
            record.loss = model(batch()).mean()
            record.folder = tempfile.TemporaryDirectory(dir=".")
            record.file = open(f"{record.folder.name}/log", "w")
            record.file.write("still in the buffer")
            record.database = sqlite3.connect(f"{record.folder.name}/db")
            record.database.executescript("PRAGMA synchronous=OFF; PRAGMA journal_mode=WAL; CREATE TABLE t (x)")
            record.tensor = torch.ones(4).share_memory_()
            record.generator = unfinished()
            next(record.generator)
            references.append(weakref.ref(record, mark))
            weakref.finalize(record, mark)
            records.append(record)
        del record
        wait_for_snapshots()
        assert shared[0] == 0
        for record in records:
            assert os.path.getsize(record.file.name) == 0 and os.path.exists(f"{record.folder.name}/db-wal")
            assert record.tensor.tolist() == [1] * 4
        os._exit(0)
        """,
        prelude=TORCH + WAIT_FOR_SNAPSHOTS,
    )
    finding = outcome.report["findings"][0]
    assert finding["proved_bytes"] >= 0.9 * PER_STEP * finding["proved_step"], outcome.stderr


def test_without_a_sandbox_nothing_is_cut(workspace):
    source = "import unleak.proof.sandbox as sandbox\nsandbox._FILTER = 99\nif 1:" + LOOP.format(also="")
    outcome = workspace.run(workspace.write(source, prelude=TORCH))
    assert outcome.finding["proved_bytes"] is None
    assert "cannot confine a process with seccomp" in outcome.report["limits"][0]


def test_a_sum_that_only_compiled_code_holds_is_not_disproved(workspace):
    source = "import functools\ndef add(total, x):\n    return total + model(x).mean(){}\nfunctools.reduce(add, [batch()] * 60, 0)"
    outcome = workspace.diagnose(source.format(""))
    assert outcome.verdict == "leak" and "freed only" not in outcome.stderr, outcome.stderr
    assert workspace.diagnose(source.format(".item()")).verdict == "clean"


def test_small_blocks_count_as_freed_while_the_allocator_caches_them(workspace):
    program = """
        from unleak.proof.meter import ExactMeter, _free, _malloc
        meter = ExactMeter()
        sizes = [size for size in range(600, 1_000, 16) for _ in range(7)]
        meter.read()
        blocks = list(map(_malloc, sizes))  # which empties glibc's cache of these sizes
        before = meter.read()
        for block in blocks:
            _free(block)
        print((before - meter.read()) / sum(sizes))
    """
    assert float(workspace.python(workspace.write(program)).stdout) == pytest.approx(1, abs=0.05)
