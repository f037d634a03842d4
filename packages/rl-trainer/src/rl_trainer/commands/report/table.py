"""The runs of a report as a table for the terminal, one in each line."""

from collections.abc import Sequence

from rl_trainer.commands.report.contents import Json
from rl_trainer.run.display import excerpt


def table(runs: Sequence[Json]) -> str:
    """Takes what `describe_runs` gives. Of the settings, it shows those in which the runs differ."""
    differing = [key for key in runs[0]["settings"] if len({run["settings"][key] for run in runs}) > 1]
    differing = [key for key in differing if key != "trainer.steps"]
    offline = {run["algorithm.name"] in ("sft", "dpo") for run in runs}
    metrics = ["reward/mean", "val/reward"] if False in offline else []
    if True in offline:
        metrics += ["actor/loss", "val/loss"]
    rows = [["run", "step", *differing, *metrics, "best", "notes"]]
    for run in runs:
        planned, best = run["trainer.steps"], run["best"]
        rows.append(
            [
                excerpt(run["name"]),
                f"{run['step']}/{planned}" if planned else str(run["step"]),
                *(excerpt(run["settings"][key], 40) or "-" for key in differing),
                *(_ends(run, name) for name in metrics),
                _best(best) if best else "-",
                _notes(run["warnings"], run["edits"]),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _ends(run: Json, name: str) -> str:
    """The first and last value since the last edit of the code, before which scores meant something else."""
    points = [point for point in run["curves"].get(name, ()) if point[0] >= max(run["edits"], default=0)]
    if not points:
        return "-"
    return f"{points[0][1]:.3g} -> {points[-1][1]:.3g}" if len(points) > 1 else f"{points[0][1]:.3g}"


def _best(best: Json) -> str:
    metric = "" if best["metric"] == "val/reward" else f"{excerpt(best['metric'], 40)} "
    if best["base_wins"]:
        return f"{metric}{best['base_value']:.3g} at step 0"
    return f"{metric}{best['value']:.3g} at step {best['step']}"


def _notes(warnings: Sequence[Json], edits: Sequence[int]) -> str:
    count = sum(line["level"] == "warning" for line in warnings)
    notes = ["failed"] if count < len(warnings) else []
    if edits:
        notes.append(f"code edited before step {max(edits)}")
    if count:
        notes.append("1 warning" if count == 1 else f"{count} warnings")
    return ", ".join(notes) or "-"
