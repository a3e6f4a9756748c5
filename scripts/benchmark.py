"""Time torchem beside its peers on the CPU, and print Markdown tables.

Install the `benchmark` extra, and run it on an idle machine: python scripts/benchmark.py
"""

import argparse

from bench import (
    backward,
    deep,
    defaults,
    families,
    hmm,
    inference,
    iteration,
    networks,
    resources,
    scale,
    sweep,
)
from bench.libraries import RUNNERS


def main() -> None:
    peers = list(RUNNERS)[1:]
    sections = {
        "iteration": lambda: iteration.report(args.peers, [iteration.CASES[i] for i in args.cases]),
        "backward": backward.report,
        "families": families.report,
        "logistic": families.report_logistic,
        "hmm": hmm.report,
        "deep": deep.report,
        "networks": networks.report,
        "inference": inference.report,
        "disk": scale.report_disk,
        "groups": scale.report_groups,
        "ranks": scale.report_ranks,
        "sweep": sweep.report,
        "cliffs": sweep.report_cliffs,
        "optima": defaults.report_optima,
        "planted": defaults.report_planted,
        "passes": defaults.report_passes,
        "large": defaults.report_large,
        "resources": resources.report,
        "family-memory": resources.report_families,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--cases", nargs="+", type=int, default=range(len(iteration.CASES)))
    args = parser.parse_args()
    for name in args.sections:
        print(f"\n## {name}\n")
        sections[name]()


if __name__ == "__main__":
    main()
