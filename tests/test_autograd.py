import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from unleak.autograd import Function

SECOND_BACKWARD = r"Trying to backward through the graph a second time.*retain_graph=True"


@pytest.fixture(params=[Function, torch.autograd.Function], ids=["unleak", "plain"])
def base(request):
    """Each test runs twice: the plain twin shows that the state would otherwise be kept."""
    return request.param


@pytest.fixture(autouse=True)
def gc_off():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def x():
    return torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64, requires_grad=True)


class Witness:
    """Plants tensors on ctx and tells whether they still live."""

    def __init__(self):
        self.planted = []

    def plant(self, ctx):
        ctx.planted = torch.ones(1)
        self.planted.append(weakref.ref(ctx.planted))

    def alive(self):
        assert self.planted
        return any(reference() is not None for reference in self.planted)

    def assert_only_plain_keeps(self, base):
        assert self.alive() == (base is not Function)


@pytest.fixture
def witness():
    return Witness()


@pytest.fixture
def square(base, witness):
    class Square(base):
        @staticmethod
        def forward(ctx, x):
            witness.plant(ctx)
            ctx.factor = 2
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return ctx.factor * x * grad

    return Square


@pytest.fixture
def transformable_square(base, witness):
    class Square(base):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            witness.plant(ctx)
            ctx.factor = 2
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return ctx.factor * ctx.saved_tensors[0] * grad

        @staticmethod
        def jvp(ctx, tangent):
            return ctx.factor * ctx.saved_tensors[0] * tangent

    return Square


def backward_and_check(output, x, witness, base):
    assert witness.alive()
    output.sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
    witness.assert_only_plain_keeps(base)


def test_state_is_released_while_the_output_lives(base, square, witness, x):
    output = square.apply(x)
    backward_and_check(output, x, witness, base)
    assert output.grad_fn.name() == "SquareBackward"


@pytest.mark.parametrize("kind", ["module", "closure", "tape"])
def test_any_kind_of_state_is_released(base, x, kind):
    class Keep(base):
        @staticmethod
        def forward(ctx, x, state):
            ctx.state = state
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    def holding(layer):
        return {"module": layer, "closure": lambda: layer, "tape": [{"step": layer}]}[kind]

    layer = nn.Linear(1, 1)
    reference = weakref.ref(layer)
    output = Keep.apply(x, holding(layer))
    del layer
    assert reference() is not None
    output.sum().backward()
    assert (reference() is None) == (base is Function)


def test_retained_graph_keeps_state_until_the_last_backward(base, square, witness, x):
    output = square.apply(x)
    output.sum().backward(retain_graph=True)
    x.grad = None
    backward_and_check(output, x, witness, base)


def test_second_backward_raises_the_usual_error_with_nothing_saved(base, x):
    class Double(base):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = 2
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.factor * grad

    output = Double.apply(x)
    output.backward(torch.ones_like(x))
    if base is Function:
        with pytest.raises(RuntimeError, match=SECOND_BACKWARD):
            output.backward(torch.ones_like(x))
    else:
        output.backward(torch.ones_like(x))


def test_node_that_backward_does_not_reach_keeps_its_state(base, square, witness, x):
    output = square.apply(x)
    torch.autograd.grad(output.sum(), output)
    backward_and_check(output, x, witness, base)


def test_node_run_by_hand_keeps_its_state(base, square, witness, x):
    output = square.apply(x)
    output.grad_fn.apply(torch.ones_like(x))
    backward_and_check(output, x, witness, base)


@pytest.mark.parametrize("base", [Function])
def test_node_run_by_hand_inside_another_backward_counts_as_run(square, x):
    inner = square.apply(x)
    outer = x.clone()
    outer.register_hook(inner.grad_fn.apply)
    outer.sum().backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        inner.sum().backward()


def test_create_graph(base, square, witness, x):
    output = square.apply(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    assert witness.alive()
    (slope + output).sum().backward()
    torch.testing.assert_close(x.grad, 2 + 2 * x.detach())
    witness.assert_only_plain_keeps(base)


def test_gradcheck_and_gradgradcheck(square, transformable_square, x):
    assert gradcheck(square.apply, x)
    assert gradgradcheck(square.apply, x)
    assert gradcheck(transformable_square.apply, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(transformable_square.apply, x, check_fwd_over_rev=True)


def test_setup_context(base, transformable_square, witness, x):
    backward_and_check(transformable_square.apply(x), x, witness, base)


def test_once_differentiable(base, square, witness, x):
    class Once(square):
        backward = staticmethod(once_differentiable(square.backward))

    backward_and_check(Once.apply(x), x, witness, base)
    (slope,) = torch.autograd.grad(Once.apply(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.sum().backward()


def test_vjp_as_the_name_of_backward(base, square, witness, x):
    class Aliased(base):
        forward = staticmethod(square.forward)
        vjp = staticmethod(square.backward)

    backward_and_check(Aliased.apply(x), x, witness, base)


@pytest.mark.skipif(not hasattr(Function, "boxed_grads_call"), reason="needs a PyTorch with boxed_grads_call")
def test_boxed_gradients(base, square, witness, x):
    class Boxed(square):
        boxed_grads_call = True

        @staticmethod
        def backward(ctx, grads):
            return square.backward(ctx, grads.pop())

    backward_and_check(Boxed.apply(x), x, witness, base)


def test_jvp_leaves_the_state_for_backward(base, transformable_square, witness, x):
    with forward_ad.dual_level():
        output, tangent = forward_ad.unpack_dual(
            transformable_square.apply(forward_ad.make_dual(x, torch.ones_like(x)))
        )
    torch.testing.assert_close(tangent, 2 * x)
    backward_and_check(output, x, witness, base)


def test_torch_func_transforms(transformable_square, x):
    apply = transformable_square.apply

    def total(x):
        return apply(x).sum()

    torch.testing.assert_close(torch.func.grad(total)(x), 2 * x)
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(total))(x), 2 * x)
    torch.testing.assert_close(torch.func.jacrev(torch.func.vmap(apply))(x), torch.diag(2 * x))
    torch.testing.assert_close(torch.func.jacfwd(apply)(x), torch.diag(2 * x))
    torch.testing.assert_close(torch.func.hessian(total)(x), 2 * torch.eye(3, dtype=x.dtype))
    _, pull_back = torch.func.vjp(apply, x)
    for _ in range(2):
        torch.testing.assert_close(pull_back(torch.ones_like(x))[0], 2 * x)


@pytest.mark.parametrize("mapped", [False, True])
def test_torch_func_vjp_without_retain_graph(base, transformable_square, witness, x, mapped):
    x = x.detach()
    apply = torch.vmap(transformable_square.apply) if mapped else transformable_square.apply
    _, pull_back = torch.func.vjp(apply, x)
    assert witness.alive()
    torch.testing.assert_close(pull_back(torch.ones_like(x), retain_graph=False)[0], 2 * x)
    witness.assert_only_plain_keeps(base)


@pytest.mark.parametrize("levels", [1, 2])
def test_generated_vmap_rule(base, transformable_square, witness, x, levels):
    mapped = transformable_square.apply
    for _ in range(levels):
        mapped = torch.vmap(mapped)
    output = mapped(x[None])
    backward_and_check(output, x, witness, base)
    with pytest.raises(RuntimeError, match=SECOND_BACKWARD):
        output.sum().backward()


def test_own_vmap_rule(base, transformable_square, witness, x):
    class Mapped(transformable_square):
        generate_vmap_rule = False

        @staticmethod
        def vmap(info, in_dims, x):
            return Mapped.apply(x), in_dims[0]

    backward_and_check(torch.vmap(Mapped.apply)(x), x, witness, base)


def test_autocast_with_custom_fwd_and_custom_bwd(base, witness):
    product_dtypes = []

    class Gram(base):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            witness.plant(ctx)
            ctx.x = x.detach()
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            product = grad @ ctx.x.T + ctx.x.T @ grad
            product_dtypes.append(product.dtype)
            return product

    x = torch.eye(2, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        output = Gram.apply(x)
    output.sum().backward()
    assert product_dtypes == [torch.bfloat16]
    torch.testing.assert_close(x.grad, torch.full((2, 2), 2.0))
    witness.assert_only_plain_keeps(base)


def test_non_reentrant_checkpoint(base, square, witness, x):
    backward_and_check(checkpoint(square.apply, x, use_reentrant=False), x, witness, base)


def test_reentrant_checkpoint(base, square, witness, x):
    outputs = []  # without these, the recomputed node dies by itself

    def block(x):
        outputs.append(square.apply(x))
        return outputs[-1]

    checkpoint(block, x, use_reentrant=True).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
    witness.assert_only_plain_keeps(base)


def test_saved_tensor_hooks_that_copy(base, square, witness, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        output = square.apply(x)
    backward_and_check(output, x, witness, base)


def test_child_reads_ctx_after_calling_the_parents_backward(base, square, witness, x):
    class Child(square):
        @staticmethod
        def backward(ctx, grad):
            return square.backward(ctx, grad) * ctx.factor / 2

    class Grandchild(Child):
        @classmethod
        def apply(cls, x):
            return super().apply(x)

    backward_and_check(Grandchild.apply(x), x, witness, base)


def test_backward_from_a_mixin(base, square, witness, x):
    class Mixin:
        backward = staticmethod(square.backward)

    class Mixed(Mixin, base):
        forward = staticmethod(square.forward)

    backward_and_check(Mixed.apply(x), x, witness, base)


def test_plain_function_that_borrows_the_methods_is_left_alone(transformable_square, witness, x):
    class Borrower(torch.autograd.Function):
        forward = staticmethod(transformable_square.forward)
        setup_context = staticmethod(transformable_square.setup_context)
        backward = staticmethod(transformable_square.backward)

    transformable_square.apply(x)
    backward_and_check(Borrower.apply(x), x, witness, torch.autograd.Function)


def test_several_outputs(base, square, witness, x):
    class Several(square):
        @staticmethod
        def forward(ctx, x):
            return square.forward(ctx, x), x + 1, "label"

        @staticmethod
        def backward(ctx, grad_square, grad_shifted, grad_label):
            return square.backward(ctx, grad_square) + grad_shifted

    squared, shifted, _ = Several.apply(x)
    backward_and_check(squared, x, witness, base)
    with pytest.raises(RuntimeError, match=SECOND_BACKWARD):
        shifted.sum().backward()


def test_backward_that_raised_can_be_tried_again(base, square, witness, x):
    failures = ["first try"]

    class Flaky(square):
        @staticmethod
        def backward(ctx, grad):
            if failures:
                raise ValueError(failures.pop())
            return square.backward(ctx, grad)

    output = Flaky.apply(x)
    with pytest.raises(ValueError, match="first try"):
        output.sum().backward()
    backward_and_check(output, x, witness, base)


def test_nested_backward_does_not_decide_for_the_outer_one(base, square, witness, x):
    class Nested(square):
        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                torch.ones(1, requires_grad=True).exp().backward()
            return square.backward(ctx, grad)

    output = Nested.apply(x)
    torch.autograd.grad(output.sum(), x, retain_graph=True)
    backward_and_check(output, x, witness, base)


def test_module_that_stores_its_output_is_freed_by_del(base, x):
    class Solve(base):
        @staticmethod
        def forward(ctx, x, module):
            ctx.module = module
            return x * module.scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.module.scale, None

    class Model(nn.Module):
        scale = 2

        def forward(self, x):
            self.output = Solve.apply(x, self)
            return self.output

    model = Model()
    model(x).sum().backward()
    reference = weakref.ref(model)
    del model
    assert (reference() is None) == (base is Function)


class CompiledSquare(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope * grad


class CompiledWithSetup(CompiledSquare):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = 2 * inputs[0]


@pytest.mark.parametrize("function", [CompiledSquare, CompiledWithSetup])
def test_compile_fullgraph(function, x):
    alias = function.apply
    compiled = torch.compile(lambda x: function.apply(x) + alias(x), backend="aot_eager", fullgraph=True)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        total = compiled(x).sum()
    total.backward()
    torch.testing.assert_close(x.grad, 4 * x.detach())
    with pytest.raises(RuntimeError, match=SECOND_BACKWARD):
        total.backward()


def test_compiled_step_with_a_graph_break_and_backward_inside(base, transformable_square, witness, x):
    torch.compiler.reset()

    @torch.compile(backend="aot_eager")
    def step(x):
        output = transformable_square.apply(x)  # its jvp makes the compiler leave it to eager mode
        output.sum().backward()
        return output

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output = step(x)
    assert not [warning for warning in caught if "keep_graph" in str(warning.message)]
    torch.testing.assert_close(x.grad, 2 * x.detach())
    assert hasattr(output.grad_fn, "planted") == (base is not Function)


WITHOUT_THE_PRIVATE_API = """\
import torch, warnings
warnings.simplefilter("always")
del torch._C._autograd._get_current_graph_task_keep_graph
from unleak.autograd import Function

for _ in range(2):
    class Double(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = 2
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.factor * grad

    x = torch.tensor(1.0, requires_grad=True)
    output = Double.apply(x)
    output.backward()
    output.backward()
    assert x.grad == 4 and vars(output.grad_fn) == {"factor": 2}
"""


def test_without_the_private_api_it_is_plain_and_warns_once(workspace):
    outcome = workspace.python("-c", WITHOUT_THE_PRIVATE_API)
    assert outcome.status == 0, outcome.stderr
    assert outcome.stderr.count("releases nothing") == 1
