"""Puts the result of a proof into its finding."""

from dataclasses import replace

from unleak.diagnosis import advice
from unleak.diagnosis.proof import Proof
from unleak.findings import Finding

_LITTLE = 0.5
_ALLOCATORS_SLACK = 4_000  # bytes that they keep at hand


def with_proof(finding: Finding, proof: Proof, step: int) -> Finding:
    from unleak.render.words import size  # rich takes a while to import, and the program should start first

    # Other instances that the same line fills, such as each layer's buffer, need no change of their own.
    others = tuple(holder for holder in proof.other_holders if holder.blame is None or holder.blame != finding.blame)
    is_one_cause = proof.other_holders and not others
    freed = proof.freed_with_others if is_one_cause else max(proof.freed, 0)
    action = f"{proof.action} and its like" if is_one_cause else proof.action
    text = f"{action} in a copy of the process, at step {step:,}, freed "
    if others:
        names = " and ".join(f"`{holder.name}`" for holder in others)
        text += f"only {size(freed)}. Letting go of {names} too freed {size(proof.freed_with_others)}."
    elif freed < _LITTLE * proof.expected - _ALLOCATORS_SLACK:
        text += f"only {size(freed)} of {size(proof.expected)}. Something that unleak cannot see holds the rest."
    else:
        text += f"{size(freed)}."
    proved = max(freed, proof.freed_with_others)
    finding = replace(finding, proof=text, proved_bytes=proved, proved_step=step, other_holders=others)
    if (holder := proof.hidden_holder) and not finding.known_leak:
        blame = holder.blame or finding.blame
        explanation, fix = advice.hidden_holder(holder.name, holder.chain[-1].object)
        finding = replace(
            finding, explanation=explanation, fix=fix, blame=blame, chain=holder.chain + finding.chain[1:]
        )
    return finding
