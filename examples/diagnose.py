"""Update the diagnosis of a patient in the Asia network after each new finding.

Usage: python examples/diagnose.py
"""

import math

import sepset as ss

inference = ss.infer(ss.examples.asia())
diseases = ["tub", "lung", "bronc"]

findings: dict[str, str] = {}
for name, label in [("dysp", "yes"), ("smoke", "yes"), ("xray", "yes")]:
    findings[name] = label
    posterior = inference.marginals(findings, diseases)
    summary = ", ".join(f"{disease} {posterior[disease]['yes']:.1%}" for disease in diseases)
    print(f"After {name}={label}: {summary}")

print(f"\nThese findings have probability {math.exp(inference.log_evidence(findings)):.4f}.\n")
print(inference.marginals(findings, diseases))
print(f"\nThe most probable explanations:\n\n{inference.top(3, findings)}")
