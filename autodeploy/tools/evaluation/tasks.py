"""Load lm-eval tasks, and score a model on them."""

import difflib
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import datasets
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from autodeploy.configs.registry import Reference
from autodeploy.errors import AutoDeployError, ConfigError
from autodeploy.tools.evaluation.backend import Backend
from autodeploy.tools.evaluation.runs import Run, digest, is_same_file
from autodeploy.tools.evaluation.scores import Score, judged

log = logging.getLogger("autodeploy")

_RESAMPLES = 1000  # a standard error to within 2%; lm-eval's default takes minutes


class Tasks:
    """The tasks of one run, with their data. `documents` stand in for the data of a single task."""

    def __init__(self, run: Run, documents: list[dict[str, Any]] | None) -> None:
        self.run = run
        self.first_document = digest(documents[0]) if documents else None
        spec = _spec(run, documents)
        remedy = "Give --data the fields that it reads" if documents else "Offline, give its data with --data FILE"
        with _explained(f"lm-eval cannot load {run.task}", remedy):
            self._loaded = _manager(built_in=not run.has_task_file).load([spec])
        for task in self._loaded["tasks"].values():
            own = task.get_config("num_fewshot") or 0
            task.set_config("num_fewshot", own if run.num_fewshot is None else run.num_fewshot)

    def score(self, backend: Backend) -> list[Score]:
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # or lm-eval forks this process to resample
        random.seed(DEFAULT_RANDOM_SEED)
        tasks = self._loaded["tasks"]
        for task in tasks.values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)  # Every model then sees the same examples.
        with _explained("lm-eval failed", "Check the task and its data"):
            results = evaluate(backend, self._loaded, self.run.limit, bootstrap_iters=_RESAMPLES, log_samples=False)
        digests = {name: _prompts_digest(task) for name, task in tasks.items()}
        of_groups = digest(digests) if all(digests.values()) else None
        return [replace(score, all_documents=digests.get(score.task, of_groups)) for score in _scores(results)]

    def judge(self, scores: list[Score], references: list[Reference]) -> list[Score]:
        for reference in references:
            own = [score for score in scores if score.task == reference.task]
            if not (own and reference.scores):
                continue
            if difference := self._difference(reference, own[0]):
                reason = f"The reference for {reference.task} is not used: it was measured {difference}."
                log.warning("%s", reason)
                unjudged = [score for score in own if score.reference is None]
                scores = [replace(score, reason=reason) if score in unjudged else score for score in scores]
                continue
            metrics = [score.metric for score in own]
            if unknown := sorted(reference.scores.keys() - metrics):
                raise ConfigError(
                    f"The registry's reference for {reference.task} has the metric {unknown[0]}, "
                    f"which the task does not give. Name one of: {', '.join(metrics)}."
                )
            scores = [judged(score, reference) if score in own else score for score in scores]
        return scores

    def _difference(self, reference: Reference, score: Score) -> str | None:
        """How the reference was measured, if that was not as this run is."""
        if self.run.num_fewshot != reference.num_fewshot:
            return "with another --num-fewshot"
        named_by_path = reference.first_document is None and is_same_file(reference.data, self.run.data)
        if self.first_document not in (None, reference.first_document) and not named_by_path:
            return "on other data"
        if reference.samples == score.samples and reference.all_documents not in (None, score.all_documents):
            return "on other data or prompts"
        return None


def _prompts_digest(task: Any) -> str | None:
    """Of all that the model was asked. If the answers were sampled, the same prompts are still another trial."""
    if (task.get_config("generation_kwargs") or {}).get("do_sample"):
        return None
    return digest([(instance.doc, instance.args) for instance in task.instances])


@cache
def _manager(built_in: bool) -> Any:
    """Indexing the built-in tasks takes seconds."""
    return TaskManager(include_defaults=built_in)


def _spec(run: Run, documents: list[dict[str, Any]] | None) -> dict[str, Any] | str:
    name = run.task
    if run.has_task_file:
        with _explained(f"lm-eval cannot read {name}", "Check the file"):
            is_group = "group" in load_yaml(Path(name), resolve_func=False)
        if is_group:  # lm-eval loads those only from its own folders
            raise ConfigError(f"{name} is a group of tasks. Give each task's name or file a --task of its own.")
    elif name not in (known := _manager(built_in=True).all_tasks):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise ConfigError(f"lm-eval has no task {name}. Did you mean {nearest}? A file of documents goes to --data.")
    if not documents:
        return name
    if not run.has_task_file and name not in _manager(built_in=True).all_subtasks:
        raise ConfigError(f"{name} is a group of tasks, but --data holds the documents of one. Name that task.")
    with _explained(f"lm-eval cannot read {name} with this data", "Check both"):
        config = load_yaml(Path(name) if run.has_task_file else _manager(built_in=True).task_index[name].yaml_path)
        data = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    splits = {"test_split": "test", "fewshot_split": "test", "training_split": None, "validation_split": None}
    return {**config, **splits, "custom_dataset": lambda **_: data}


@contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    """lm-eval prints to standard output, and raises whatever a task's templates and data happen to."""
    logger = logging.getLogger("lm_eval.api.task")
    quiet = logging.Filter("nothing")
    logger.addFilter(quiet)  # its notices are about options of lm-eval's own command
    try:
        with redirect_stdout(sys.stderr):
            yield
    except AutoDeployError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{problem} ({type(error).__name__}: {cause}). {remedy}.") from error
    finally:
        logger.removeFilter(quiet)


def _scores(results: dict[str, Any]) -> Iterator[Score]:
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, _, postprocessing = key.partition(",")
            if postprocessing and not metric.endswith("_stderr") and isinstance(value, Real):
                stderr = values.get(f"{metric}_stderr,{postprocessing}")
                yield Score(
                    task,
                    key.removesuffix(",none"),
                    float(value),
                    float(stderr) if isinstance(stderr, Real) else None,
                    values["sample_len"],
                    results["higher_is_better"].get(task, {}).get(metric) is not False,
                )
