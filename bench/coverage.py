"""How often the corrected interval contains the true rate, in seeded simulations.

python -m bench.coverage [TRIALS]
"""

from bench.harness import parse_size_argument
from tests.reviews.simulation import SCENARIOS, simulate_scenario

if __name__ == "__main__":
    trial_count = parse_size_argument(default=1000)
    print("| Case | Coverage | Coverage, judge only | Width | Width, labels only |")
    print("|---|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        result = simulate_scenario(scenario, trial_count=trial_count)
        print(
            f"| {name} | {result.coverage:.1%} | {result.judge_only_coverage:.1%} "
            f"| {result.width:.3f} | {result.labels_only_width:.3f} |"
        )
