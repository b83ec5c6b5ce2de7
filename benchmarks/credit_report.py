"""Tables and a plot of credit.py's curves, which come by arm and seed as lists of (rollouts, pass@1)."""

import statistics

T_QUANTILES = {3: 4.303, 4: 3.182, 5: 2.776}  # Student's, for a 95% interval over this many seeds


def half(curve):
    return 100 * curve[len(curve) // 2][1]


def end(curve):
    return 100 * curve[-1][1]


def overall(curve):
    return 100 * statistics.fmean(rate for _, rate in curve[1:])


def tabulate(curves):
    print("| | seeds | at half the rollouts | at the end | mean of the checks | each seed at the end |")
    print("|---" * 6 + "|")
    for arm, by_seed in curves.items():
        cells = [spread([at(curve) for curve in by_seed.values()]) for at in (half, end, overall)]
        each = ", ".join(f"{end(curve):.0f}" for curve in by_seed.values())
        print(f"| {arm} | {len(by_seed)} | {' | '.join(cells)} | {each} |")


def compare(curves):
    """Each arm less its algorithm's `sequence`, paired by seed: a seed fixes the order of the tasks."""
    print("\n| less `sequence` | both at half | both at the end | at half, against its end |")
    print("|---" * 4 + "|")
    for arm, by_seed in curves.items():
        baseline = curves.get(f"{arm.split()[0]} sequence", {})
        pairs = [(curve, baseline[seed]) for seed, curve in by_seed.items() if seed in baseline]
        if pairs and baseline is not by_seed:
            cells = [
                spread([own(curve) - other(base) for curve, base in pairs], "+")
                for own, other in ((half, half), (end, end), (half, end))
            ]
            print(f"| {arm} | {' | '.join(cells)} |")


def spread(values, sign=""):
    mean = f"{statistics.fmean(values):{sign}.1f}"
    if len(values) < 3:
        return mean
    return f"{mean} ± {T_QUANTILES[len(values)] * statistics.stdev(values) / len(values) ** 0.5:.1f}"


def plot(curves, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for arm, by_seed in curves.items():
        points = list(zip(*by_seed.values(), strict=True))
        rollouts = [point[0][0] for point in points]
        rates = [[100 * rate for _, rate in point] for point in points]
        axes.plot(rollouts, [statistics.fmean(r) for r in rates], marker="o", label=arm)
        axes.fill_between(rollouts, [min(r) for r in rates], [max(r) for r in rates], alpha=0.12)
    axes.set(xlabel="rollouts", ylabel="pass@1, % (mean and range of seeds)")
    axes.legend()
    figure.savefig(file, dpi=100)
