"""The parts of `unleak native` that need no program: reading, judging, naming and showing."""

import gzip
import io
import itertools
import json
import math
import random
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.packages import needs
from support.reports import MARKUP, Document, leak, text

from unleak.findings import Finding, Frame, Kind, Location, Report, Severity, Verdict
from unleak.native import CannotRecord, recording, symbols
from unleak.native.events import NativeRun, ProgramRecording
from unleak.native.history import CondensedRecording
from unleak.native.judge import assessment, trends
from unleak.native.judge.suspects import suspected_leaks
from unleak.native.modules import Modules
from unleak.native.scan import MemoryScan
from unleak.plain_data import InvalidData
from unleak.report import saved
from unleak.report.html import page
from unleak.report.terminal import print_reports
from unleak.sizes import size

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

# Two stacks that end in one function, each with allocations of 100 bytes.
HEADER = "v 10400 3\ns 7 trainer\ns 7 forward\ni 1000 1 2\ni 2000 1 2\nt 1 0\nt 2 0\na 64 1\na 64 2\n"


def recorded(*series):
    """Each series gives the number of allocations that one stack holds at each tick. At None the clock stands."""
    lines, held = [HEADER], [0] * len(series)
    for tick, counts in enumerate(zip(*series, strict=True), 1):
        if None in counts:
            continue
        for sort, count in enumerate(counts):
            lines.append(f"+ {sort}\n" * (count - held[sort]) + f"- {sort}\n" * (held[sort] - count))
        lines.append(f"c {10 * tick:x}\n")
        held = counts
    return gzip.compress("".join(lines).encode(), 1)


def judge_recording(content, seconds, events=b""):
    """`events` are the raw ones, with addresses. No holders are searched for, since there is no memory to search."""
    condensed = CondensedRecording(recording.read(io.BytesIO(content), seconds), Modules())
    suspects = [suspect._replace(stacks=frozenset()) for suspect in suspected_leaks(condensed.history, ())]
    inspections = MemoryScan(condensed, None, recording.RawEvents(io.BytesIO(events)), None).inspect(suspects)
    program = ProgramRecording("trainer", "trainer", seconds, condensed.history, False, 10**9, inspections=inspections)
    return assessment.judge(NativeRun((program,)))


def judge(*series, events=b""):
    return judge_recording(recorded(*series), len(series[0]) / 100, events)


@st.composite
def healthy(draw, ticks):
    size, share = draw(st.integers(50, 400)), draw(st.floats(0.02, 0.45))
    noise, period = random.Random(draw(st.integers(0, 999))), max(2, int(share * ticks))
    shape = draw(
        st.sampled_from(
            [
                lambda tick: size * min(tick, 1.7 * period) / period,
                lambda tick: size * (1 - math.exp(-2 * tick / period)),
                lambda tick: size * (tick > 2 * period),
                lambda tick: size * (tick % period) / period,
                lambda tick: noise.randrange(size),
            ]
        )
    )
    return [int(shape(tick)) for tick in range(ticks)]


@seeded
@given(st.data(), st.integers(150, 1500), st.floats(1.5, 5), st.floats(0, 0.6))
def test_a_leak_is_found_beside_any_healthy_pattern_and_only_then(data, ticks, per_tick, start):
    background = data.draw(healthy(ticks))
    assert judge(background).verdict is Verdict.CLEAN
    report = judge(background, [int(max(0, tick - start * ticks) * per_tick) for tick in range(ticks)])
    assert report.verdict is Verdict.LEAK
    assert report.allocations_per_second == pytest.approx(100 * per_tick, rel=0.1)
    assert report.bytes_per_second == pytest.approx(100 * report.allocations_per_second, rel=0.01)


@pytest.mark.parametrize(
    ("count", "verdict", "note"),
    [
        (lambda tick: 300 * math.sqrt(tick), Verdict.INCONCLUSIVE, "more and more slowly"),
        (lambda tick: 2 ** math.ceil(math.log2(1 + 11 * tick)), Verdict.LEAK, None),  # a table, just after a resize
        (lambda tick: 2 ** math.ceil(math.log2(1 + 10 * tick)), Verdict.LEAK, None),  # and just before one
        (lambda tick: 2 ** math.ceil(math.log2(1 + 10 * min(tick, 100))), Verdict.CLEAN, None),
        (lambda tick: 100 * (tick % 20) + 4 * tick, Verdict.LEAK, None),  # it gains less than one tooth
        (lambda tick: 9000 * (1 - math.exp(-tick / 200)), Verdict.INCONCLUSIVE, "more and more slowly"),
        (lambda tick: 50 * min(tick, 300), Verdict.CLEAN, "levelled off"),
        (lambda tick: 100 * (tick // 50), Verdict.LEAK, None),  # once an epoch
    ],
)
def test_growth_that_changes_its_pace(count, verdict, note):
    report = judge([int(count(tick)) for tick in range(400)])
    assert report.verdict is verdict
    assert note is None or note in report.findings[0].explanation


@pytest.mark.parametrize("seed", range(20))
def test_a_leak_whose_two_stacks_take_turns_has_its_whole_rate(seed):
    turns = random.Random(seed).choices(range(8, 35), k=9)
    active = [index % 2 for index, ticks in enumerate(turns) for _ in range(ticks)]
    report = judge(*(list(itertools.accumulate(5 * (which == stack) for which in active)) for stack in (0, 1)))
    assert report.verdict is Verdict.LEAK
    assert report.allocations_per_second == pytest.approx(500, rel=0.1)


def test_a_leak_that_slows_the_program_down():
    steps = [int(300 * math.sqrt(tick)) for tick in range(400)]
    lines = [HEADER]
    for tick, (before, after) in enumerate(itertools.pairwise(steps), 1):
        lines.append("+ 0\n+ 1\n- 1\n" * (after - before) + f"c {10 * tick:x}\n")
    assert judge_recording(gzip.compress("".join(lines).encode()), 4).verdict is Verdict.LEAK


def test_an_undecided_stack_is_named_with_what_would_decide_it():
    reason = judge([int(9000 * (1 - math.exp(-tick / 200))) for tick in range(400)]).reason
    assert reason.startswith("Memory allocated in `forward` was still growing") and "twice as long" in reason


def test_a_clean_report_bounds_a_drift_that_is_too_small_to_see():
    noise = random.Random(0)
    report = judge([noise.randrange(1000) + tick // 20 for tick in range(400)])
    assert report.verdict is Verdict.CLEAN
    assert 500 <= report.most_bytes_per_second < 100_000
    assert f"No call stack grows by more than {size(report.most_bytes_per_second)} per second" in " ".join(
        text(report).split()
    )


def judge_steps(choose_key, seed, warm_up=0, ticks=150):
    """Each step stores something of a random size under a key, and frees what was there. Five make a tick."""
    noise, stored, addresses = random.Random(seed), {}, itertools.count(1)
    counts, raw = [], []
    for tick in range(1, ticks + 1):
        for step in range(5 * tick - 5, 5 * tick):
            key, freed = choose_key(noise, step)
            raw += [f"- {address:x}\n" for address in stored.pop(freed, ())]
            stored[key] = list(itertools.islice(addresses, noise.randint(1, 100)))
            raw += [f"+ 64 1 {address:x}\n" for address in stored[key]]
        raw.append(f"c {10 * tick:x}\n")
        counts.append(sum(map(len, stored.values())) + warm_up * min(tick, 30))
    return judge(counts, events=gzip.compress("".join(raw).encode(), 1)).verdict


@pytest.mark.parametrize(
    ("choose_key", "seeds", "is_leak"),
    [
        (lambda noise, step: (noise.randrange(375),) * 2, 140, False),
        (lambda noise, step: (step, None), 20, True),
        (lambda noise, step: (step, step - 1 if step % 3 == 0 else None), 20, True),
        (lambda noise, step: (step, step // 4), 20, True),
    ],
    ids=["a pool", "a leak", "a leak among brief blocks", "a backlog"],
)
def test_chance_does_not_make_a_pool_that_is_filling_look_steady(choose_key, seeds, is_leak):
    assert [seed for seed in range(seeds) if (judge_steps(choose_key, seed) is Verdict.LEAK) != is_leak] == []


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_leak_is_found_after_a_warm_up_on_the_same_stack(seed):
    assert judge_steps(lambda noise, step: (step, None), seed, warm_up=1000) is Verdict.LEAK


def test_a_count_that_grows_is_a_leak_however_few_its_bytes():
    def report(count):
        lines = (HEADER.replace("a 64", "a 8"), *("+ 0\n" * count(tick) + f"c {10 * tick:x}\n" for tick in range(400)))
        return judge_recording(gzip.compress("".join(lines).encode()), 4)

    leaking = report(lambda tick: tick % 10 == 0)
    assert (leaking.verdict, leaking.bytes_per_second) == (Verdict.LEAK, 80) and "140 days" in text(leaking)
    assert report(lambda tick: tick % 10 == 0 and tick < 150).verdict is Verdict.CLEAN


@pytest.mark.parametrize(("lost_from", "verdict"), [(0, Verdict.CLEAN), (388, Verdict.LEAK)])
def test_only_a_lasting_loss_excuses_growth_at_the_same_rate(lost_from, verdict):
    shrinking = [400 - max(0, tick - lost_from) for tick in range(400)]
    assert judge(list(range(400)), shrinking).verdict is verdict


def test_small_steady_steps_are_never_taken_for_a_table():
    for seed in range(400):
        noise = random.Random(seed)
        levels = itertools.accumulate(24 * (noise.random() < 0.45) for _ in range(200))
        assert not trends.measure(list(levels)).doubles, seed


def test_the_time_for_which_the_program_was_stopped_does_not_count():
    report = judge([*range(0, 900, 3), *[None] * 70, *range(900, 960, 3)])
    assert report.verdict is Verdict.LEAK and report.allocations_per_second == pytest.approx(300, rel=0.02)


@seeded
@given(st.floats(0, 1))
def test_a_recording_cut_anywhere_reads_as_its_beginning(share):
    whole = recorded([(tick * 37) % 101 for tick in range(300)])
    full, cut = (recording.read(io.BytesIO(part), 3) for part in (whole, whole[: int(share * len(whole))]))
    assert cut.intervals[:-1] == full.intervals[: len(cut.intervals) - 1]
    assert share < 0.8 or cut.milliseconds > 1000


def test_an_unknown_version_says_what_to_do():
    with pytest.raises(CannotRecord, match=r"only format 3.*upgrade unleak"):
        recording.read(io.BytesIO(gzip.compress(b"v 20000 4\n")), 1)


def test_memory_does_not_follow_the_number_of_events():
    def peak(ticks):
        file = io.BytesIO(recorded([tick % 7 * 5 for tick in range(ticks)]))
        tracemalloc.start()
        try:
            recording.read(file, ticks / 100)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(80_000) < 1.2 * peak(20_000)


@needs("binutils")
def test_rust_names_read_as_in_the_source():
    names = {
        "_$LT$a..Graph$LT$T$GT$$u20$as$u20$a..Step$GT$::step::h0123456789abcdef": "<a::Graph<T> as a::Step>::step",
        "_ZN1a3new28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE.llvm.42": "a::new::{{closure}}",
        "_RNvNtCs1234_4burn5graph8register.llvm.42": "burn::graph::register",
        "_Really_a_C_function": "_Really_a_C_function",
        "forward.constprop.0": "forward",
    }
    assert symbols.readable(list(names)) == list(names.values())


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("void std::vector<a::Node>::_M_realloc_insert<int>(int&&)", "std::vector::_M_realloc_insert"),
        ("std::shared_ptr<a::Node> a::make<float>(std::function<void (int)>) const", "a::make"),
        ("(anonymous namespace)::Tape::operator<<(Node const&)", "Tape::operator<<"),
        ("main::{lambda(int)#1}::operator()(int) const", "main::{lambda#1}::operator()"),
        ("operator new[](unsigned long)", "operator new[]"),
    ],
)
def test_cpp_names_lose_their_types(name, short):
    assert symbols.without_parameters(name) == short


@pytest.mark.parametrize(
    ("shorten", "name", "short"),
    [
        (symbols.short_function, "burn_autodiff::tensor::AutodiffTensor<B,_>::new", "AutodiffTensor::new"),
        (symbols.short_function, "<a::Graph<[u8; 2]> as a::Step>::step::{{closure}}", "Graph::step"),
        (symbols.short_function, "main::{lambda#1}::operator()", "main"),
        (
            symbols.short_type,
            "class std::map<int, a::Node, std::less<int>, std::allocator<std::pair<int, a::Node> > >",
            "map<int, Node>",
        ),
        (
            symbols.short_type,
            "struct alloc::vec::Vec<alloc::rc::Rc<a::Node, alloc::alloc::Global>, alloc::alloc::Global>",
            "Vec<Rc<Node>>",
        ),
    ],
)
def test_a_chain_has_short_names(shorten, name, short):
    assert shorten(name) == short


BLAME = Location("graph.rs", 21, "self.nodes.insert(id, node);")
NATIVE = Finding(
    Severity.LEAK,
    Kind.NATIVE_GROWTH,
    "allocates memory that piles up.",
    "Remove it.",
    BLAME,
    bytes_per_second=340_000,
    allocations_per_second=1502.5,
    stack=(Frame("Server<T>::register", "app", BLAME), Frame("fit", "libfit.so"), Frame("", "app", offset=0x1F)),
    timeline=((0, 0), (1500, 510_000)),
)
LEAKING = Report(Verdict.LEAK, (NATIVE,), seconds=1.52, seconds_left=70_000)


def test_the_whole_native_report(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert (
        text(LEAKING)
        == """
unleak: LEAK, 340.0 kB per second, in 1,500 allocations per second. At this rate
memory runs out in about 19 hours.

  graph.rs:21   self.nodes.insert(id, node);
  allocates memory that piles up.

    in Server<T>::register   graph.rs:21
  from fit   libfit.so
  from app+0x1f

  Fix: Remove it.
"""
    )


def test_seconds_and_steps_keep_their_own_columns_and_charts(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    reports = {"native": LEAKING, "fixed": Report(Verdict.CLEAN, seconds=600), "python": leak()}
    print_reports(reports, stream := io.StringIO())
    assert [" ".join(line.split()) for line in stream.getvalue().splitlines()[2:6]] == [
        "Report Verdict Per step Steps Per second Allocations/s Time",
        "native LEAK - - 340.0 kB 1,500 1.5 s",
        "fixed clean - - - - 10 minutes",
        "python LEAK 765.2 kB 60 - - -",
    ]
    document = Document(page(reports))
    assert len(document.find("svg")) == 2 and "Memory held against time" in document.texts("h2")
    assert "510.0 kB at 1.5 s in native" in document.texts("title")


def test_a_function_name_stays_text_on_the_page():
    finding = replace(NATIVE, blame=None, stack=(Frame(MARKUP, MARKUP),))
    document = Document(page({"": replace(LEAKING, findings=(finding,))}))
    assert not document.find("script") and MARKUP in document.texts("b") and MARKUP in document.texts("a")


def test_a_saved_native_report_comes_back_whole(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(LEAKING.to_json())
    assert saved.load(path) == LEAKING
    path.write_text(json.dumps(json.loads(LEAKING.to_json()) | {"seconds": 2}))
    assert saved.load(path).seconds == 2
    path.write_text(replace(LEAKING, seconds=math.nan).to_json())
    with pytest.raises(InvalidData, match="seconds is out of range"):
        saved.load(path)
