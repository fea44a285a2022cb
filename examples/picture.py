"""Draw the figure in the README.

Usage: python examples/picture.py docs/asia.svg
"""

import sys

import sepset as ss


def draw_network():
    """Draw the Asia network given dyspnea, which activates a path between a visit to Asia and smoking."""
    model = ss.examples.asia()
    evidence = {"dysp": "yes"}
    path = model.active_path("asia", "smoke", given=list(evidence))
    return model.draw(evidence, marginals=ss.infer(model).marginals(evidence), path=path)


if __name__ == "__main__":
    draw_network().save(sys.argv[1] if len(sys.argv) > 1 else "asia.svg")
