"""Puts the result of a proof into its finding."""

from dataclasses import replace

from unleak.findings import Finding
from unleak.heap.shape import ITEM
from unleak.protocol import Proof
from unleak.sizes import size
from unleak.thresholds.growth import MOST


def with_proof(finding: Finding, proof: Proof, step: int) -> Finding:
    # Other instances that the same line fills, such as each layer's buffer, need no change of their own.
    others = tuple(holder for holder in proof.other_holders if holder.blame is None or holder.blame != finding.blame)
    is_one_cause = proof.other_holders and not others
    freed = proof.freed_with_others if is_one_cause else max(proof.freed, 0)
    action = f"{proof.action} and the others that this line fills" if is_one_cause else proof.action
    text = f"{action} in a copy of the process, at step {step:,}, freed "
    if others:
        names = " and ".join(f"`{holder.name}`" for holder in others)
        text += f"only {size(freed)}. Letting go of {names} too freed {size(proof.freed_with_others)}."
    elif freed < MOST * proof.expected:
        text += f"only {size(freed)} of {size(proof.expected)}. Something that unleak cannot see holds the rest."
    else:
        text += f"{size(freed)}."
    proved = max(freed, proof.freed_with_others)
    finding = replace(finding, proof=text, proved_bytes=proved, proved_step=step, other_holders=others)
    if known := proof.diagnosis:
        kept = tuple(replace(link, via=ITEM, remark="") for link in finding.chain[:1])
        finding = replace(
            finding, kind=known.kind, explanation=known.explanation, fix=known.fix, chain=known.chain + kept
        )
        return replace(
            finding,
            blame=known.blame or finding.blame,
            severity=known.severity,
            library=known.library,
            known_leak=known.known_leak,
            edits=known.edits,
        )
    if (holder := proof.hidden_holder) and not finding.known_leak:
        blame = holder.blame or finding.blame
        explanation = (
            f"makes the {holder.chain[-1].object} `{holder.name}` keep more at every step, inside compiled code where "
            "Python cannot see it."
        )
        fix = f"Clear `{holder.name}` or make a new one now and then, and give it only detached values."
        finding = replace(
            finding, explanation=explanation, fix=fix, blame=blame, chain=holder.chain + finding.chain[1:]
        )
    return finding
