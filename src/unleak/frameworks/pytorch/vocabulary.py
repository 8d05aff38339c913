"""How PyTorch programs spell backward passes, gradients, and the ways to do without a graph."""

from unleak.edits import Action, Edit
from unleak.frameworks.vocabulary import Vocabulary
from unleak.heap.shape import Wording

RELEASING_FUNCTION = Edit(Action.RENAME, "unleak.autograd.Function", "torch.autograd.Function")
WORDING = Wording(
    detach="{}.detach()",
    number="{}.item()",
    copy="{}.clone()",
    clear_gradient="{} = None",
    release_edits=(RELEASING_FUNCTION,),
    is_array="torch.is_tensor({})",
    no_grad="torch.no_grad()",
    node="ctx",
    release="To let backward release `{}`, derive the Function from `unleak.autograd.Function`, "
    "or use `ctx.save_for_backward(...)`.",
    track="{}.requires_grad_()",
    after_cut=" Then remove any `retain_graph=True`. If you optimise this tensor, call `.requires_grad_()` again.",
    gradient_fix="set the gradients to None between steps, or use `torch.autograd.grad` with `create_graph=True`.",
)
VOCABULARY = Vocabulary(
    WORDING,
    modules={"torch": "torch"},
    backward_calls=("backward", "grad"),
    accumulating_call="backward",
    gradient_attribute=".grad",
    recording_argument="create_graph",
    keeping_argument="retain_graph",
    gradient_words=("backward", ".grad"),
    gradient_use="(?<!no_)(?<!zero_)(?<!requires_)grad",
    without_graph=(".item()", ".detach()", ".tolist()"),
    against_fragments=(
        "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` needs no edit, and helps where the free pieces are "
        "larger than its pages of 20 MiB."
    ),
    release_attribute="Pass it to `ctx.save_for_backward(...)`, "
    "or derive the Function from `unleak.autograd.Function`.",
)
