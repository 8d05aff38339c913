"""From the summaries of real snapshots to growth and a verdict, with no process and no clock."""

from dataclasses import replace

import pytest
from judge import recordings

from unleak.findings import Finding, Kind, Location, Severity
from unleak.heap.shape import Role
from unleak.host_memory import ALLOCATED, RESIDENT
from unleak.judge.events import Criteria, Diagnosed, Outcome, ProcessStarted, ProofsMade, SnapshotEnded
from unleak.judge.growth import find_growth
from unleak.judge.process import ProcessJudge
from unleak.protocol import NATIVE, Draft, Proof, Totals, Used

RECORDED = {name: recordings.summaries(name) for name in recordings.PROGRAMS}
INPUT_BYTES = 100 * 256 * 4  # which each step's graph saves
DRAFT = Draft(Finding(Severity.LEAK, Kind.KEPT_GRAPH, "keeps.", "Fix.", Location("train.py", 5, "kept.append(loss)")))


def replay(summaries, draft=DRAFT, accepted=(), freed_share=1.0):
    """As the supervisor would, with a snapshot that gives `draft` for all that is large. Also the steps at which a
    leak was announced."""
    judge, announced = ProcessJudge(ProcessStarted(1, "node", Criteria(frozenset(accepted)))), []
    for summary in summaries:
        judge.take(summary)
        large = [growth for growth in judge.to_explain if draft and growth.trend.rate > 1_000]
        judge.take(Diagnosed({growth.key: draft(growth) if callable(draft) else draft for growth in large}))
        held = {growth.key: growth.history[-1][1] for growth in judge.to_prove}
        judge.take(ProofsMade({k: Proof("Emptying `kept`", round(freed_share * n), n) for k, n in held.items()}))
        judge.take(SnapshotEnded(Outcome.JUDGED))
        announced += [summary.moment.loops[summary.moment.pacer].iterations for _ in judge.to_announce]
    return judge, announced


@pytest.mark.parametrize(
    ("name", "label", "line"),
    [("kept graph", "kept", 3), ("growing graph", ".grad_fn", 3), ("late start", "kept", 3), ("each epoch", "kept", 3)],
)
def test_a_leak_has_its_place_its_loop_and_its_rate(name, label, line):
    summaries = RECORDED[name]
    assert summaries[-1].sites[find_growth(summaries)[0].key].label == label
    report = replay(summaries)[0].report(True)
    assert (report.verdict, report.loop.location.line, len(report.findings)) == ("leak", line, 1)
    assert report.bytes_per_step == pytest.approx(INPUT_BYTES, rel=0.1)


@pytest.mark.parametrize("name", ["kept number", "bounded buffer", "sawtooth", "one jump", "larger graphs"])
def test_a_healthy_twin_is_clean_and_never_announced(name):
    judge, announced = replay(RECORDED[name])
    assert (judge.report(True).verdict, announced) == ("clean", [])


def test_three_snapshots_give_no_verdict_and_four_do():
    assert not replay(RECORDED["kept graph"][:3])[0].has_steps
    assert replay(RECORDED["kept graph"][:4])[0].report(True).verdict == "leak"


@pytest.mark.parametrize(("free", "step"), [(10**10, 46), (20 * INPUT_BYTES, 11)])
def test_a_leak_is_announced_once_and_sooner_if_memory_is_short(free, step):
    summaries = [replace(s, moment=replace(s.moment, free_memory={"cpu": free})) for s in RECORDED["kept graph"]]
    judge, announced = replay(summaries)
    assert announced == [step]
    assert judge.report(True).steps_left == pytest.approx(free / INPUT_BYTES, rel=0.1)


@pytest.mark.parametrize(("line", "severities"), [(5, ["leak"]), (6, ["leak", "note"])])
def test_a_leak_that_was_announced_under_another_path_has_stopped_only_if_its_line_has(line, severities):
    judge, _ = replay(RECORDED["kept graph"])
    (nest,) = judge.assessment.nests.values()
    ((key, finding),) = nest.announced.items()
    nest.announced[key + 1] = replace(finding, blame=replace(finding.blame, line=line))
    assert [finding.severity for finding in judge.report(True).findings] == severities


def test_growth_that_no_snapshot_explained_is_owned_up_to():
    report = replay(RECORDED["kept graph"], draft=None)[0].report(True)
    assert report.verdict == "inconclusive" and "should have explained it failed" in report.reason


def test_a_sawtooth_with_drift_leaks_at_its_drift():
    report = replay(RECORDED["trimmed by less"])[0].report(True)
    assert report.verdict == "leak" and report.bytes_per_step == pytest.approx(0.3 * INPUT_BYTES, rel=0.3)


@pytest.mark.parametrize(("is_lasting", "freed"), [(True, 0), (False, 0), (True, 100_000)])
def test_in_threads_what_rises_at_the_snapshots_must_also_rise_between_them(is_lasting, freed):
    """Otherwise it is the temporaries of the steps under way, which a few snapshots have caught in rising order."""

    def lifted(summary):
        moment = summary.moment
        state, rate = moment.loops[moment.pacer], 10_000
        levels = tuple((step, level + (is_lasting * rate - freed) * step) for step, level in state.levels)
        moment = replace(moment, is_concurrent=True, loops={moment.pacer: replace(state, levels=levels)})
        rise = rate * state.iterations
        unexplained = {meter: reading + rise for meter, reading in summary.unexplained.items()}
        key, root = next((key, site) for key, site in summary.sites.items() if site.label == "GLOBAL")
        sites = summary.sites | {key: root._replace(total=root.total + freed * (70 - state.iterations))}
        return replace(summary, moment=moment, unexplained=unexplained, sites=sites)

    found = {growth.key for growth in find_growth([lifted(summary) for summary in RECORDED["kept number"]])}
    assert (NATIVE in found) is is_lasting


@pytest.mark.parametrize(("rate", "is_found"), [(100, False), (2_000, True)])
def test_old_orphans_that_gain_little_are_not_blamed_for_the_others(rate, is_found):
    """Total memory gains 5 kB in each step, and all the orphans together 2 kB."""

    def with_orphans(summary):
        moment = summary.moment
        state = moment.loops[moment.pacer]
        step, levels = state.iterations, tuple((step, 10**8 + 5_000 * step) for step, _ in state.levels)
        old = 500_000 * (step > 5)
        root = Totals(None, "ELSEWHERE", Role.ROOT, 1, 0, 0, 0, old + 2_000 * step, {})
        items = Totals(1, "[*]", Role.PLAIN, 100 + step, 0, 0, 0, old + rate * step, {})
        moment = replace(moment, loops={moment.pacer: replace(state, levels=levels)})
        return replace(summary, moment=moment, sites={1: root, 2: items})

    found = {growth.key for growth in find_growth([with_orphans(summary) for summary in RECORDED["kept number"]])}
    assert (1 in found) is is_found


@pytest.mark.parametrize("rate", [0, 20_000])
@pytest.mark.parametrize("index", [-3, -2, -1])
def test_old_objects_that_are_taken_for_new_do_not_change_native_growth(index, rate):
    summaries = RECORDED["kept number"]

    def changed(summary, moved):
        rise = rate * summary.moment.loops[summary.moment.pacer].iterations - moved
        unexplained = summary.unexplained | {row: summary.unexplained[row] + rise for row in (ALLOCATED, RESIDENT)}
        key, root = next((key, site) for key, site in summary.sites.items() if site.label == "ELSEWHERE")
        sites = summary.sites | {key: root._replace(total=root.total + moved)}
        return replace(summary, unexplained=unexplained, sites=sites)

    found = find_growth([changed(s, 0) for s in summaries[:index]] + [changed(s, 200_000) for s in summaries[index:]])
    rates = [growth.trend.rate for growth in found if growth.key == NATIVE]
    assert rates == ([pytest.approx(rate, rel=0.05)] if rate else [])


def test_four_passes_of_an_outer_loop_give_its_rate():
    (finding,) = replay(RECORDED["four epochs"])[0].report(True).findings
    assert (finding.loop.location.source, finding.loop.steps) == ("for epoch in range(4):", 4)
    assert finding.interval[0] <= finding.bytes_per_step == pytest.approx(INPUT_BYTES, rel=0.1)


@pytest.mark.parametrize(("name", "advice"), [("three epochs", "for 5 steps"), ("starts at the end", "steps or more")])
def test_what_is_undecided_is_named_and_asks_for_more_snapshots(name, advice):
    judge, announced = replay(RECORDED[name])
    report = judge.report(True)
    assert (report.verdict, announced, judge.assessment.is_undecided) == ("inconclusive", [], True)
    assert report.reason.startswith("`kept` gained") and advice in report.reason


def test_a_clean_verdict_has_its_evidence():
    (watched,) = replay(RECORDED["kept number"])[0].report(True).watched
    assert watched.loop.steps == watched.history[-1][0] == 70 and watched.bytes_per_step < 1_000
    (_, halfway), (_, end) = watched.charged[len(watched.charged) // 2], watched.charged[-1]
    assert end - halfway <= 35 * watched.bound < 1_000_000


@pytest.mark.parametrize(("share", "verdict"), [(1.0, "clean"), (0.3, "leak")])
def test_graphs_that_one_backward_uses_are_needed(share, verdict):
    judge, _ = replay(RECORDED["growing graph"])
    witnesses = find_growth(RECORDED["growing graph"])[0].witnesses
    judge.take(Used(frozenset(witnesses[: int(share * len(witnesses))])))
    assert judge.report(True).verdict == verdict


def test_an_accepted_leak_is_a_note():
    (finding,) = replay(RECORDED["kept graph"])[0].report(True).findings
    report = replay(RECORDED["kept graph"], accepted=[finding.fingerprint])[0].report(True)
    assert (report.verdict, report.findings[0].severity) == ("clean", "note")


@pytest.mark.parametrize(("room", "verdict"), [(200, "clean"), (5_000, "leak")])
def test_a_bounded_holder_leaks_only_if_its_bound_is_large(room, verdict):
    assert replay(RECORDED["kept graph"], replace(DRAFT, room=room))[0].report(True).verdict == verdict


@pytest.mark.parametrize("share", [1.0, 0.1])
def test_a_proof_that_frees_little_says_so(share):
    (finding,) = replay(RECORDED["kept graph"], freed_share=share)[0].report(True).findings
    assert ("cannot see holds the rest" in finding.proof) == (share < 1) and finding.proved_bytes > 0


@pytest.mark.parametrize(("work", "verdict"), [(0, "clean"), (2, "leak")])
def test_a_small_leak_in_another_loop_matters_only_if_that_does_the_work_however_long_it_took(work, verdict):
    def in_nest(name, nest, work, seconds):
        return [replace(s, moment=replace(s.moment, nest=nest, work=work, seconds=seconds)) for s in RECORDED[name]]

    summaries = in_nest("kept graph", 1, work, 0.9)[:4] + in_nest("kept number", 2, 2, 1.0)
    assert replay(summaries)[0].report(True).verdict == verdict


@pytest.mark.parametrize("is_freed", [False, True])
def test_orphans_that_pass_to_the_meter_are_one_growth(is_freed):
    """As unclosed figures do, once the young objects are so many that walks leave out a library's own."""
    template, summaries = RECORDED["kept number"][0], []
    root = next(site for site in template.sites.values() if site.parent is None)
    for step in (2, 3, 4, 5, 8, 11, 14):
        seen = 1_400_000 * step if step < 10 else 0
        metered = 0 if is_freed else 2_300_000 * step - seen
        loops = {key: replace(state, iterations=step) for key, state in template.moment.loops.items()}
        sites = {1: root._replace(label="WAITING_CYCLE", total=seen)}
        summaries.append(
            replace(
                template, moment=replace(template.moment, loops=loops), sites=sites, unexplained={"allocated": metered}
            )
        )
    assert [round(growth.trend.rate) for growth in find_growth(summaries)] == ([] if is_freed else [2_300_000])


@pytest.mark.parametrize("rate", [0, 160_000])
@pytest.mark.parametrize("moved_at", [8, 11, 20])
@pytest.mark.parametrize("moved", [660_000, 50_000_000])
def test_an_old_object_that_passes_for_an_orphan_hides_no_growth(moved, moved_at, rate):
    template, summaries = RECORDED["kept number"][0], []
    root = next(site for site in template.sites.values() if site.parent is None)
    for step in (2, 5, 8, 11, 20, 30):
        seen = moved * (step >= moved_at)
        loops = {key: replace(state, iterations=step) for key, state in template.moment.loops.items()}
        moment = replace(template.moment, loops=loops, closing=step == 30)
        sites = {1: root._replace(label="ELSEWHERE", total=seen)}
        summaries.append(replace(template, moment=moment, sites=sites, unexplained={"allocated": rate * step - seen}))
    assert [round(growth.trend.rate) for growth in find_growth(summaries)] == ([rate] if rate else [])


def test_garbage_that_waits_for_the_collector_is_not_taken_for_native_growth():
    template, summaries = RECORDED["kept number"][0], []
    root = next(site for site in template.sites.values() if site.parent is None)
    for step in (2, 5, 8, 11, 20, 40, 80):
        loops = {key: replace(state, iterations=step) for key, state in template.moment.loops.items()}
        sites = {1: root._replace(label="WAITING_CYCLE", total=100_000 * step)}
        moment = replace(template.moment, loops=loops)
        summaries.append(replace(template, moment=moment, sites=sites, unexplained={"allocated": 500 * step}))
    assert find_growth(summaries) == []


def with_garbage(readings):
    """From (step, waiting garbage, unexplained bytes). The last snapshot is the one after the loop."""
    template = RECORDED["kept number"][0]
    root = next(site for site in template.sites.values() if site.parent is None)
    for step, waiting, unexplained in readings:
        loops = {key: replace(state, iterations=step) for key, state in template.moment.loops.items()}
        moment = replace(template.moment, loops=loops, closing=step == readings[-1][0])
        sites = {1: root._replace(label="WAITING_CYCLE", total=waiting)}
        yield replace(template, moment=moment, sites=sites, unexplained={"allocated": unexplained})


@pytest.mark.parametrize("rate", [0, 3_000_000])
@pytest.mark.parametrize("last", [14, 16, 19])
def test_native_memory_that_went_with_garbage_is_no_leak_although_new_garbage_waits(last, rate):
    ages = {step: (step - 2) % 11 for step in (2, 3, 4, 5, 8, last)}  # the collector runs at step 13
    readings = [(step, 1_400_000 * age, 600_000 * age + rate * step) for step, age in ages.items()]
    assert [growth.key for growth in find_growth(list(with_garbage(readings)))] == ([NATIVE] if rate else [])


@pytest.mark.parametrize("garbage_rate", [0, 50_000])
def test_uncollected_garbage_does_not_let_what_the_loops_end_frees_hide_a_native_leak(garbage_rate):
    unexplained = {step: 600_000 * step - 9_000_000 * (step == 14) for step in (2, 3, 4, 5, 8, 14)}
    readings = [(step, 500_000 + garbage_rate * step, nbytes) for step, nbytes in unexplained.items()]
    assert [round(growth.trend.rate) for growth in find_growth(list(with_garbage(readings)))] == [600_000]


@pytest.mark.parametrize("rate", [0, 80_000])
@pytest.mark.parametrize("spikes", [{58}, {5, 8, 20, 46, 49, 52}])
def test_buffers_of_threads_that_are_still_ending_hide_no_growth(spikes, rate):
    template, summaries = RECORDED["kept number"][0], []
    for step in (2, 5, 8, 11, 20, 23, 26, 32, 35, 41, 46, 49, 52, 58, 67):
        loops = {key: replace(state, iterations=step) for key, state in template.moment.loops.items()}
        unexplained = {"allocated": rate * step + 9_400_000 * (step in spikes)}
        summaries.append(replace(template, moment=replace(template.moment, loops=loops), unexplained=unexplained))
    assert [round(growth.trend.rate) for growth in find_growth(summaries)] == ([rate] if rate else [])


@pytest.mark.parametrize(("start", "count"), [(-9_000_000_000, 1), (100_000_000, 2)])
def test_a_pile_that_only_now_becomes_resident_is_no_second_leak(start, count):
    def with_pile(summary):
        step = summary.moment.loops[summary.moment.pacer].iterations
        sites = {
            k: s._replace(total=s.total + 10**10) if s.label == "[*]" and s.total > 50_000 else s
            for k, s in summary.sites.items()
        }
        return replace(summary, sites=sites, unexplained={"resident": start + 20_000_000 * step})

    native = Draft(Finding(Severity.LEAK, Kind.NATIVE_GROWTH, "Native.", "Fix."))
    judge, _ = replay(map(with_pile, RECORDED["kept graph"]), lambda growth: DRAFT if growth.key else native)
    assert len(judge.report(True).findings) == count
