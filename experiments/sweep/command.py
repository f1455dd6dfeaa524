"""Run a sweep's unfinished trials, and sum up all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import joblib
import torch

import configs
from datamodules.errors import InputError
from experiments.commands import without_advice
from experiments.console import remark, show_table
from experiments.files import write_csv
from experiments.report import write_report
from experiments.report.groups import grouped
from experiments.runs import Run
from experiments.sweep.jobs import Job, Outcome, Reader, reason
from experiments.sweep.plan import Plan, Trial
from experiments.sweep.summary import Summary
from experiments.sweep.turns import in_turns
from experiments.sweep.workers import in_processes, on_ray

_SEEDS_ON_A_GPU = 5


def sweep(
    file: str,
    *,
    run: Path,
    workers: int | None = None,
    threads: int | None = None,
    ray: str | None = None,
    wandb: str | None = None,
    **settings: Any,
) -> None:
    """Fit and test a grid of settings over several seeds. Any flag of fit or test, such as --data.path,
    holds for every trial, and --seeds '[0,1]' replaces the file's seeds.

    Args:
        file: A YAML file with base, grid and seeds, or the name of a shipped one, such as sweeps/main.
        run: The folder that gets a run folder for each trial, summary.csv and report.html.
        workers: Trials at a time on this machine. By default one for each core, or five seeds on a GPU.
        threads: CPU threads for each trial. By default its share of the cores, or one on Ray.
        ray: The HOST:PORT of a running Ray cluster, whose machines all see the run folder.
        wandb: Log each trial to this W&B project; offline without an account.
    """
    if any(count is not None and count < 1 for count in (workers, threads)):
        raise InputError("--workers and --threads must be at least 1.")
    plan, folder = Plan.read(configs.locate(file), settings), Run(run.resolve())
    trials = plan.trials(folder.folder)
    with folder.locked(), without_advice():
        plan.check(folder)
        folder.begin(asdict(plan))
        done, failures = sum(trial.tested is not None for trial in trials), {}
        remark(f"{len(trials)} trials, of which {done} have finished.")
        for count, (trial, failure) in enumerate(_outcomes(trials, workers, threads, ray, wandb), done + 1):
            remark(
                f"[{count}/{len(trials)}] {trial.name} " + (f"failed: {failure}" if failure else "finished")
            )
            if failure:
                failures[trial.name] = failure
        if len(failures) < len(trials):
            _sum_up(run, trials, failures)
            folder.finish("sweep", trials=len(trials), failed=failures)
    if failures:
        name, failure = min(failures.items())
        raise InputError(f"{len(failures)} of {len(trials)} trials failed, among them {name}: {failure}")


def share_cores(cores: int, trials: int, workers: int | None, threads: int | None) -> tuple[int, int]:
    """Trials at a time, and threads for each. Small networks gain more from the first than the second."""
    workers = workers or max(1, min(trials, cores // (threads or 1)))
    return workers, threads or max(1, min(cores // workers, torch.get_num_threads()))


def _outcomes(
    trials: Sequence[Trial], workers: int | None, threads: int | None, ray: str | None, project: str | None
) -> Iterator[Outcome]:
    # Finished trials count here, so that a resumed sweep has the same threads, and so the same sums.
    processes, share = share_cores(joblib.cpu_count(only_physical_cores=True), len(trials), workers, threads)
    share = (threads or 1) if ray is not None else share
    reader, work = Reader(), []
    for variant, group in groupby(trials, lambda trial: trial.variant):
        if not (seeds := [trial for trial in group if not trial.tested]):
            continue
        try:
            data, accelerator = reader.prepare(variant)
        except Exception as error:
            yield from (Outcome(trial, reason(error)) for trial in seeds)
        else:
            work += [(Job(trial, accelerator, share, project), data) for trial in seeds]
    if not work:
        return
    if ray is not None:
        yield from on_ray(work, ray)
    elif any(job.accelerator != "cpu" for job, _ in work) and torch.cuda.is_available():
        yield from in_turns(work, workers or _SEEDS_ON_A_GPU)
    else:
        yield from in_processes(work, processes)


def _sum_up(folder: Path, trials: Sequence[Trial], failures: dict[str, str]) -> None:
    from experiments.report.tables import headline  # matplotlib takes a second to load

    summary = Summary(trials)
    write_csv(folder / "summary.csv", summary.table())
    write_csv(folder / "differences.csv", summary.differences())
    tested = [found for trial in trials if (found := trial.tested)]
    notes = [
        f"Left out: {', '.join(sorted(name for name in failures if failures[name] == failure))}. {failure}"
        for failure in sorted(set(failures.values()))
    ]
    page = write_report(tested, folder, notes)
    groups = grouped(tested)
    for data in dict.fromkeys(group.data for group in groups):
        table = headline([group for group in groups if group.data == data]).shown
        show_table(f"{data}: mean and deviation over seeds", list(table.columns), table.to_numpy().tolist())
    remark(f"Wrote {folder / 'summary.csv'} and {page}.")
