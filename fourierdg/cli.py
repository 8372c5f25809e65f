"""The command line, a thin layer over the Python functions. Its heavy imports are lazy, so `--help` is fast."""

__lazy_modules__ = [
    "fourierdg.benchmark.doctor",
    "fourierdg.benchmark.suite",
    "fourierdg.data.summary",
    "fourierdg.results.output_directory",
    "fourierdg.studies.cost",
    "fourierdg.training.device",
    "fourierdg.user_code",
    "importlib.metadata",
]

import io
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fourierdg as fdg
from fourierdg import files
from fourierdg.benchmark.doctor import run_doctor
from fourierdg.benchmark.suite import run_benchmarks
from fourierdg.data.summary import build_overview_table, create_contact_sheet, summarize_dataset
from fourierdg.errors import InputError, is_expected_error, summarize_error
from fourierdg.files import DEFAULT_OUTPUT, format_path
from fourierdg.formatting import format_duration, sanitize_text
from fourierdg.results.output_directory import OutputDirectory
from fourierdg.studies.cost import build_study_list
from fourierdg.training.device import log_default_device
from fourierdg.user_code import include_files
from fourierdg.validation import raise_if_any

app = typer.Typer(
    help="Domain generalization with SAM and MGFA. DATA is demo, pacs, vlcs, office_home, digits_dg, a directory, an archive or a CSV.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Out = Annotated[Path, Option(help="The output directory, for records and reports.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value, and nothing else.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other setting, such as beta=1.")]
Include = Annotated[list[Path] | None, Option(help="A Python file that defines parts of your own.")]
Backbone = Annotated[str | None, Option(help="convnet, convnet_bn, alexnet, resnet18, resnet50, or any timm name.")]
ProtocolInt = Annotated[int | None, Option(help="By default, the protocol's.")]
LearningRate = Annotated[float | None, Option(help="The learning rate. By default, the protocol's.")]
Data = Annotated[str, Argument(metavar="DATA")]
Engine = Annotated[str, Option(help="auto, eager, compiled or captured.")]
_RESERVED_KEYS = (
    "study", "data", "dataset", "method", "methods", "targets", "seeds", "out", "engine", "budget", "dry_run",
    "keep_weights", "workers", "slurm", "include", "started",
)  # fmt: skip
_TEXT_SETTINGS = ("target", "source", "holdout", "weights")


def _parse_pairs(items: list[str] | None) -> dict[str, str]:
    if invalid_items := [item for item in items or () if "=" not in item]:
        raise InputError(f"expected KEY=VALUE, got {invalid_items[0]!r}")
    return {key.strip(): value.strip() for key, value in (item.split("=", 1) for item in items or ())}


def _parse_settings(items: list[str] | None, **options: Any) -> dict[str, Any]:
    """Merge the `options` that are not None with the `--set` pairs, whose values are parsed as JSON if possible."""
    settings = {key: value for key, value in options.items() if value is not None}
    pairs = {key.replace("-", "_"): text for key, text in _parse_pairs(items).items()}
    invalid_keys = [key for key in pairs if key in (*settings, *_RESERVED_KEYS)]
    raise_if_any("given twice, or only an option and not a setting", invalid_keys)
    for key, text in pairs.items():
        settings[key] = text
        if key not in _TEXT_SETTINGS:
            with suppress(ValueError):
                settings[key] = json.loads(f"[{text.strip('[]()')}]" if key == "lr_steps" else text)
    return settings


@contextmanager
def _reserve_stdout(as_json: bool) -> Iterator[Callable[[Any, str], None]]:
    """Yield a function that prints the result. Any other output, such as that of a user's part, goes to stderr."""
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):
        yield lambda value, text: print(json.dumps(value) if as_json else text, file=stdout)


@app.callback(invoke_without_command=True)
def print_version(is_requested: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if is_requested:
        print(f"fourierdg {version('fourierdg')}")
        raise typer.Exit


@app.command("data")
def describe_data(data: Data, out: Out = DEFAULT_OUTPUT, as_json: Json = False) -> None:
    """Check a dataset, count its images, and save a contact sheet."""
    with _reserve_stdout(as_json) as show:
        dataset = fdg.load_data(data)
        overview = build_overview_table(dataset)
        directory = files.resolve_output_path(out)
        if files.is_inside(directory, dataset.source_path):
            directory = files.data_home()
        path = directory / f"contact-sheet-{files.slugify(dataset.name)}.png"
        with files.write_atomically(path, durable=False) as temporary_path:
            create_contact_sheet(dataset).save(temporary_path, "PNG")
        summary = summarize_dataset(dataset) | {"contact_sheet": str(path)}
        show(summary, f"{overview}\nContact sheet: {format_path(path)}")


@app.command()
def train(
    data: Annotated[str, Option(metavar="DATA")],
    method: Annotated[str, Option(help="erm, sam, fact, mgfa, best, … or several joined with +.")] = "erm",
    target: Annotated[str | None, Option(help="The held-out domain. Without one, train on all.")] = None,
    backbone: Backbone = None,
    epochs: ProtocolInt = None,
    lr: LearningRate = None,
    batch_size: ProtocolInt = None,
    image_size: ProtocolInt = None,
    seed: Annotated[int | None, Option(help="By default, 0.")] = None,
    protocol: Annotated[str | None, Option(help="sam, mgfa or best. By default, sam.")] = None,
    set_: Set = None,
    include: Include = None,
    engine: Engine = "auto",
    out: Out = DEFAULT_OUTPUT,
    as_json: Json = False,
) -> None:
    """Train one run, and save its record and best weights."""
    with _reserve_stdout(as_json) as show:
        include_files(include or ())
        options = {"backbone": backbone, "epochs": epochs, "lr": lr, "batch_size": batch_size, "image_size": image_size}
        settings = _parse_settings(set_, target=target, seed=seed, protocol=protocol, **options)
        record = fdg.train(data, method, out=out, engine=engine, **settings)
        show(record.model_dump(mode="json"), str(record))


@app.command()
def reproduce(
    study: Annotated[str, Argument(help="A name from --list, or a TOML file.")] = "demo",
    data: Annotated[str | None, Option(metavar="DATA", help="Replaces the study's own.")] = None,
    out: Out = DEFAULT_OUTPUT,
    budget: Annotated[str | None, Option(help="Stop cleanly within this time, such as 9m.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List what is done and to do.")] = False,
    list_: Annotated[bool, Option("--list", help="List the studies and their cost.")] = False,
    seeds: Annotated[int | None, Option(help="By default, the study's.")] = None,
    backbone: Backbone = None,
    epochs: ProtocolInt = None,
    lr: LearningRate = None,
    batch_size: ProtocolInt = None,
    image_size: ProtocolInt = None,
    set_: Set = None,
    method: Annotated[list[str] | None, Option(help="Train only this method's runs.")] = None,
    target: Annotated[list[str] | None, Option(help="Train only this domain's runs.")] = None,
    keep_weights: Annotated[bool, Option("--keep-weights", help="Save each run's best weights.")] = False,
    workers: Annotated[int | None, Option(help="Worker processes. By default one per GPU, or four on Slurm.")] = None,
    slurm: Annotated[bool, Option("--slurm", help="Submit the workers to Slurm.")] = False,
    sbatch: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="For sbatch, such as gres=gpu:1.")] = None,
    include: Include = None,
    engine: Engine = "auto",
) -> None:
    """Run a study and its notebooks, and write the report. Only what is missing is trained."""
    if list_:
        print(build_study_list(OutputDirectory(out)))
        return
    started = time.time() - 0.5  # the interpreter's start-up counts against the budget
    results = fdg.reproduce(
        study,
        data,
        out=out,
        seeds=seeds,
        methods=method or (),
        targets=target or (),
        budget=budget,
        dry_run=dry_run,
        keep_weights=keep_weights,
        workers=workers,
        slurm=_parse_pairs(sbatch) if slurm or sbatch else None,
        include=include or (),
        engine=engine,
        started=started,
        **_parse_settings(set_, backbone=backbone, epochs=epochs, lr=lr, batch_size=batch_size, image_size=image_size),
    )
    if dry_run:
        for job in results.done:
            print(f"done   {job.id}")
        for job, seconds in results.left:
            print(f"to do  {job.id}  {'unknown' if seconds is None else format_duration(seconds)}")
    print(results)
    if results.report and results.hint:
        print(results.hint)
    if results.signal:
        raise typer.Exit(128 + results.signal)
    if results.failures or (results.missing_data and not results.datasets):
        raise typer.Exit(1)


@app.command()
def report(out: Out = DEFAULT_OUTPUT) -> None:
    """Write the report again, from the records alone."""
    print(f"Report: {format_path(fdg.report(out))}")


@app.command()
def export(run_id: str, model_dir: Path, out: Out = DEFAULT_OUTPUT, include: Include = None) -> None:
    """Write a run's model, verified against the trained one."""
    include_files(include or ())
    print(f"Model: {fdg.export(run_id, model_dir, out)}")


@app.command()
def predict(model_dir: Path, paths: list[Path], include: Include = None, as_json: Json = False) -> None:
    """Label image files and directories with an exported model."""
    with _reserve_stdout(as_json) as show:
        include_files(include or ())
        predictions = fdg.predict(model_dir, *paths)
        lines = [f"{sanitize_text(p['path'])}\t{sanitize_text(p['label'])}\t{p['confidence']:.3f}" for p in predictions]
        show(predictions, "\n".join(lines))


@app.command()
def bench(
    data: Annotated[str | None, Option(metavar="DATA", help="By default pacs on a GPU, and demo on a CPU.")] = None,
    case: Annotated[list[str] | None, Option(help="Only this one, such as sam/resnet50.")] = None,
    steps: Annotated[int | None, Option(help="Subsample the data to this many steps an epoch.")] = None,
    precision: Annotated[str, Option(help="For fourierdg's side: auto, float32 or bf16.")] = "auto",
    out: Out = DEFAULT_OUTPUT,
    as_json: Json = False,
) -> None:
    """Time a training step against plain PyTorch."""
    with _reserve_stdout(as_json) as show:
        log_default_device()
        artifacts = []
        for artifact in run_benchmarks(data, case or (), steps, precision):
            artifact.save(out)  # at once, so that a later failure loses nothing
            artifacts.append(artifact)
        text = "\n\n".join(str(artifact.to_table()) for artifact in artifacts)
        show([artifact.model_dump() for artifact in artifacts], text)


@app.command()
def doctor(out: Out = DEFAULT_OUTPUT, as_json: Json = False) -> None:
    """Check that compilation and graph capture work on this machine, and time them. Needs no data."""
    with _reserve_stdout(as_json) as show:
        artifact, passed = run_doctor()
        artifact.save(out)
        advice = "All is well." if passed else "Something failed. Please paste the block above into a bug report."
        show(artifact.model_dump(), f"```\n{artifact.to_table()}\n```\n{advice}")
    raise typer.Exit(0 if passed else 1)


def main() -> None:
    """Run the command, and turn expected errors into a message and an exit code."""
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # so that `finally` blocks run
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name in any script can be printed in any locale
    try:
        app()
    except Exception as error:
        if not is_expected_error(error):
            raise
        print(f"error: {error if isinstance(error, InputError) else summarize_error(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
