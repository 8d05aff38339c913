"""Recover the colour of a wall. Mitsuba renders, and PyTorch scores the image at several scales."""

import drjit as dr
import mitsuba as mi
import torch

import unleak

mi.set_variant("llvm_ad_rgb")
WALL = "red.reflectance.value"


@unleak.wrap(source="drjit", target="torch")
def pyramid_loss(image, reference):
    difference = (image - reference).permute(2, 0, 1)
    return sum(torch.nn.functional.avg_pool2d(difference, size).square().mean() for size in (2, 4, 8))


description = mi.cornell_box()
description["integrator"] = {"type": "prb", "max_depth": 2}
description["sensor"]["film"].update(width=48, height=48, rfilter={"type": "box"})
scene = mi.load_dict(description)
reference = mi.render(scene, spp=64)

parameters = mi.traverse(scene)
truth = mi.Color3f(parameters[WALL])
optimizer = mi.ad.Adam(lr=0.04)
optimizer[WALL] = mi.Color3f(0.1, 0.3, 0.7)
parameters.update(optimizer)
print(f"colour error at the start {dr.norm(parameters[WALL] - truth)[0]:.3f}")

for step in range(60):
    dr.backward(pyramid_loss(mi.render(scene, parameters, spp=4, seed=step + 1), reference))
    optimizer.step()
    optimizer[WALL] = dr.clip(optimizer[WALL], 0.0, 1.0)
    parameters.update(optimizer)

print(f"colour error at the end {dr.norm(parameters[WALL] - truth)[0]:.3f}")
