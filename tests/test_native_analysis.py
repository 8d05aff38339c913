"""The parts of `unleak native` that need no program: reading, judging, naming and showing."""

import gzip
import io
import json
import math
import random
import shutil
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_html import MARKUP, Document
from test_report import leak
from test_terminal import text

from unleak import saved
from unleak.findings import Finding, Frame, Kind, Location, Report, Severity, Verdict
from unleak.native import CannotRecord, recording, symbols
from unleak.native.assessment import Circumstances, assess
from unleak.native.modules import Modules
from unleak.render.html import page
from unleak.render.terminal import print_reports

needs_binutils = pytest.mark.skipif(not shutil.which("c++filt"), reason="needs the system package binutils")
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

# Two stacks that end in one function, each with allocations of 100 bytes.
HEADER = "v 10400 3\ns 7 trainer\ns 7 forward\ni 1000 1 2\ni 2000 1 2\nt 1 0\nt 2 0\na 64 1\na 64 2\n"


def recorded(*series):
    """Each series gives the number of allocations that one stack holds at each tick."""
    lines, held = [HEADER], [0] * len(series)
    for tick, counts in enumerate(zip(*series, strict=True), 1):
        for sort, count in enumerate(counts):
            lines.append(f"+ {sort}\n" * (count - held[sort]) + f"- {sort}\n" * (held[sort] - count))
        lines.append(f"c {10 * tick:x}\n")
        held = counts
    return gzip.compress("".join(lines).encode(), 1)


def judge(*series):
    read = recording.read(io.BytesIO(recorded(*series)), len(series[0]) / 100)
    return assess(read, Circumstances(Modules(), has_exited=False, free_memory=10**9))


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


@needs_binutils
@seeded
@given(st.data(), st.integers(150, 1500), st.floats(1.5, 5), st.floats(0, 0.6))
def test_a_leak_is_found_beside_any_healthy_pattern_and_only_then(data, ticks, per_tick, start):
    background = data.draw(healthy(ticks))
    assert judge(background).verdict is Verdict.CLEAN
    report = judge(background, [int(max(0, tick - start * ticks) * per_tick) for tick in range(ticks)])
    assert report.verdict is Verdict.LEAK
    assert report.allocations_per_second == pytest.approx(100 * per_tick, rel=0.1)
    assert report.bytes_per_second == pytest.approx(100 * report.allocations_per_second, rel=0.01)


@needs_binutils
@pytest.mark.parametrize(
    ("count", "verdict", "note"),
    [
        (lambda tick: 300 * math.sqrt(tick), Verdict.LEAK, None),  # a leak that slows the program down
        (lambda tick: 9000 * (1 - math.exp(-tick / 200)), Verdict.INCONCLUSIVE, "more and more slowly"),
        (lambda tick: 50 * min(tick, 300), Verdict.CLEAN, "levelled off"),
        (lambda tick: 100 * (tick // 50), Verdict.LEAK, None),  # once an epoch
    ],
)
def test_growth_that_changes_its_pace(count, verdict, note):
    report = judge([int(count(tick)) for tick in range(400)])
    assert report.verdict is verdict
    assert note is None or note in report.findings[0].explanation


def pool(seed, slots, ticks=150, steps_per_tick=5):
    """Each step replaces a random slot with something of a random size."""
    noise, sizes = random.Random(seed), {}
    for _ in range(ticks):
        sizes.update((noise.randrange(slots), noise.randint(1, 100)) for _ in range(steps_per_tick))
        yield sum(sizes.values())


@needs_binutils
@pytest.mark.parametrize(("slots", "fewest_leaks", "most_leaks"), [(375, 0, 2), (10**9, 50, 50)])
def test_chance_seldom_makes_a_pool_that_is_filling_look_steady(slots, fewest_leaks, most_leaks):
    verdicts = [judge(list(pool(seed, slots))).verdict for seed in range(50)]
    assert fewest_leaks <= verdicts.count(Verdict.LEAK) <= most_leaks


@needs_binutils
@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_leak_is_found_after_a_warm_up_on_the_same_stack(seed):
    counts = [count + 1000 * min(tick, 30) for tick, count in enumerate(pool(seed, 10**9))]
    assert judge(counts).verdict is Verdict.LEAK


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


@needs_binutils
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
    with pytest.raises(saved.UnreadableReport, match="seconds is out of range"):
        saved.load(path)
