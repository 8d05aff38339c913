"""Uses one Warp tape for every step. Zeroing it keeps each launch, with the array that it wrote and its gradient."""

import sys

import warp as wp

SIZE = 1 << 17
device, leaky = sys.argv[1], sys.argv[2] == "leaky"
wp.config.log_level = wp.LOG_WARNING  # it would print how long each module took to load
wp.set_device(device)


@wp.kernel
def square(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    i = wp.tid()
    y[i] = x[i] * x[i]


x, seed = wp.full(SIZE, 3.0, dtype=float, requires_grad=True), wp.ones(SIZE, dtype=float)
tape = wp.Tape()
for _ in range(25):
    y = wp.zeros(SIZE, dtype=float, requires_grad=True)
    with tape:
        wp.launch(square, SIZE, inputs=[x], outputs=[y])
    tape.backward(grads={y: seed})  # the leak
    print(x.grad.numpy()[0])
    tape.zero()
    if not leaky:
        tape = wp.Tape()
