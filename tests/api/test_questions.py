"""`unleak.why`, `unleak.held` and `unleak.top`, in a copy of the process and where there can be none."""

import pytest
from conftest import TORCH

PRELUDE = TORCH + "import gc, weakref, unleak\ngc.disable()\n"
NO_FORK = "import unleak.process.fork; unleak.process.fork.prepare = lambda: None\n"


@pytest.fixture(params=["", NO_FORK], ids=["forked", "in-process"])
def check(request, workspace):
    def run(source):
        outcome = workspace.python(workspace.write(source, prelude=PRELUDE + request.param))
        assert (outcome.status, outcome.stderr) == (0, ""), outcome.stderr
        return outcome.stdout

    return run


def test_why_gives_every_chain(check):
    printed = check(
        """
        hidden = model[0](batch()).clone()
        losses = [hidden.sin().sum()]
        best = {"activation": hidden}
        reference = weakref.ref(hidden)
        del hidden
        answer = unleak.why(reference())
        assert [holder.name for holder in answer] == ["best['activation']", "losses[0]"], answer
        assert [link.via for link in answer[1].chain] == ["losses[0]", ".grad_fn", "saved self"], answer
        del losses, best
        assert reference() is None  # the answer holds nothing, and neither did the search
        print(answer)
        print(unleak.why(torch.ones(3)))

        leaf = torch.ones(50_000, requires_grad=True)
        leaf.grad = leaf.sin().clone()
        reference = weakref.ref(leaf)
        del leaf
        (cycle,) = unleak.why(reference())
        assert cycle.cycle and "unleak.collect()" in cycle.hint and ".grad" in [link.via for link in cycle.chain], cycle
        assert [holder.cycle for holder in unleak.top(1)] == [True]

        import json
        json.stash = [torch.ones(3)]
        assert [holder.name for holder in unleak.why(json.stash[0])] == ["stash[0]"]
        """
    )
    assert "It is kept alive by:" in printed and "SumBackward0 → SinBackward0" in printed
    assert "Nothing that unleak can see holds it" in printed


def test_held_lists_what_a_graph_saves(check):
    printed = check(
        """
        loss = model(batch()).pow(2).mean()
        answer = unleak.held(loss)
        assert [(s.operation, s.name, s.bytes, s.is_shared, s.is_repeated) for s in answer] == [
            ("PowBackward0", "self", 128 * 8 * 4, False, False),
            ("AddmmBackward0", "mat1", 128 * 256 * 4, False, False),
            ("AddmmBackward0", "mat2", 256 * 8 * 4, True, False),
            ("ReluBackward0", "result", 128 * 256 * 4, False, True),
            ("AddmmBackward0", "mat1", 128 * 64 * 4, False, False),
        ], answer
        print(answer)
        loss.backward()
        assert not unleak.held(loss) and not unleak.held(batch())

        total = torch.zeros((), requires_grad=True)
        for _ in range(100_000):
            total = total + 1
        assert not unleak.held(total)
        del total  # a graph that had been walked without care would overflow the stack here
        """
    )
    assert "Its graph keeps 167.9 kB" in printed and "held anyway" in printed


def test_top_ranks_holders_and_runs_none_of_their_code(check):
    printed = check(
        """
        class Touchy:
            def __getattr__(self, name): raise SystemExit(name)
            def __repr__(self): raise SystemExit("repr")
        trainer = Touchy()
        trainer.history = {"<b>[red]": [model(batch()).sum() for _ in range(20)]}
        data = torch.zeros(250_000)
        view = data[:10]
        answer = unleak.top(2)
        assert [holder.name for holder in answer] == ["trainer.history['<b>[red]']", "data"], answer
        assert 3_300_000 < answer[0].bytes < 3_500_000 and 1_000_000 < answer[1].bytes < 1_002_000
        assert "<b>" not in answer._repr_html_() and "&lt;b&gt;[red]" in answer._repr_html_()
        print(answer)
        """
    )
    assert "['<b>[red]']" in printed and "1.0 MB  data" in printed


def test_another_thread_fills_tuples_meanwhile(check):
    check(
        """
        import threading
        done, losses = threading.Event(), [(model(batch()).sum(),) for _ in range(20)]
        def fill():
            while not done.is_set():
                tuple(done.wait(0.001) for _ in range(3))
        threading.Thread(target=fill).start()
        try:
            assert unleak.top()[0].name == "losses"
            assert unleak.why(losses[0][0])
        finally:
            done.set()
        """
    )


def test_a_lock_that_hangs_the_copies_does_not_hang_the_program(workspace):
    source = """
        import faulthandler, threading
        faulthandler.dump_traceback_later(120, exit=True)
        stopped, asked = threading.Event(), threading.Event()
        class Stop:
            def __del__(self):
                stopped.set()
                asked.wait()
        view = (hidden := torch.ones(250_000, requires_grad=True) + 1)[0]
        view.grad_fn.metadata["stop"] = Stop()
        hidden.add_(1)
        (thread := threading.Thread(target=lambda: view.grad_fn)).start()  # it frees the old node under a lock
        stopped.wait()
        try:
            unleak.top()
        except RuntimeError as error:
            print(error)
        asked.set()
        thread.join()
        print(unleak.top()[0].name)
    """
    outcome = workspace.python(workspace.write(source, prelude=PRELUDE))
    assert outcome.status == 0 and "another thread" in outcome.stdout, outcome.stderr
    assert outcome.stdout.split()[-1] in ("hidden", "view")


def test_wrong_arguments_are_named():
    import unleak

    with pytest.raises(TypeError, match="takes a tensor, not list"):
        unleak.held([])
    with pytest.raises(TypeError, match="numbers"):
        unleak.why(3.5)
    with pytest.raises(ValueError, match="1 or more"):
        unleak.top(0)
