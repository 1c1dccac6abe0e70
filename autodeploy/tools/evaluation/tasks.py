"""Load lm-eval tasks, and score a model on them."""

import difflib
import hashlib
import json
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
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
from autodeploy.llm import LLM
from autodeploy.tools.evaluation.backend import Backend
from autodeploy.tools.evaluation.scores import Score, judged

log = logging.getLogger("autodeploy")

_RESAMPLES = 1000  # a standard error to within 2%; lm-eval's default takes minutes


class Tasks:
    """Tasks with their data. `documents` stand in for the data of a single task."""

    def __init__(self, names: list[str], documents: list[dict[str, Any]] | None, num_fewshot: int | None) -> None:
        self.first_document = digest(documents[0]) if documents else None
        self._num_fewshot = num_fewshot
        specs = [_spec(name, documents) for name in names]
        remedy = "Give --data the fields that it reads" if documents else "Offline, give its data with --data FILE"
        with _explained(f"lm-eval cannot load {', '.join(names)}", remedy):
            self._loaded = _manager(built_in=not all(map(_is_file, names))).load(specs)
        for task in self._loaded["tasks"].values():
            own = task.get_config("num_fewshot") or 0
            task.set_config("num_fewshot", own if num_fewshot is None else num_fewshot)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)

    def score(self, llm: LLM, limit: int | None, references: list[Reference]) -> list[Score]:
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # or lm-eval forks this process to resample
        random.seed(DEFAULT_RANDOM_SEED)
        with _explained("lm-eval failed", "Check the task and its data"):
            results = evaluate(Backend(llm), self._loaded, limit, bootstrap_iters=_RESAMPLES, log_samples=False)
        scores = list(_scores(results))
        for reference in references:
            metrics = [score.metric for score in scores if score.task == reference.task]
            if metrics and self._is_comparable(reference):
                if unknown := sorted(reference.scores.keys() - metrics):
                    raise ConfigError(
                        f"The registry's reference for {reference.task} has the metric {unknown[0]}, "
                        f"which the task does not give. Name one of: {', '.join(metrics)}."
                    )
                scores = [judged(score, reference) if score.task == reference.task else score for score in scores]
        return scores

    def _is_comparable(self, reference: Reference) -> bool:
        if self._num_fewshot is not None:
            log.warning("The reference for %s is not used, since --num-fewshot is given.", reference.task)
        elif self.first_document not in (None, reference.first_document):
            log.warning("The reference for %s is not used: it was measured on other data.", reference.task)
        else:
            return True
        return False


def digest(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:12]


@cache
def _manager(built_in: bool) -> Any:
    """Indexing the built-in tasks takes seconds."""
    return TaskManager(include_defaults=built_in)


def _is_file(name: str) -> bool:
    return Path(name).suffix in (".yaml", ".yml")


def _spec(name: str, documents: list[dict[str, Any]] | None) -> dict[str, Any] | str:
    if not _is_file(name) and name not in (known := _manager(built_in=True).all_tasks):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise ConfigError(f"lm-eval has no task {name}. Did you mean {nearest}? A file of documents goes to --data.")
    if _is_file(name):
        with _explained(f"lm-eval cannot read {name}", "Check the file"):
            is_group = "group" in load_yaml(Path(name), resolve_func=False)
        if is_group:  # lm-eval loads those only from its own folders
            raise ConfigError(f"{name} is a group of tasks. Give each task's name or file a --task of its own.")
    if not documents:
        return name
    if not _is_file(name) and name not in _manager(built_in=True).all_subtasks:
        raise ConfigError(f"{name} is a group of tasks, but --data holds the documents of one. Name that task.")
    with _explained(f"lm-eval cannot read {name} with this data", "Check both"):
        config = load_yaml(Path(name) if _is_file(name) else _manager(built_in=True).task_index[name].yaml_path)
        data = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    splits = {"test_split": "test", "fewshot_split": "test", "training_split": None, "validation_split": None}
    return {**config, **splits, "custom_dataset": lambda **_: data}


@contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    """lm-eval prints to standard output, and raises whatever a task's templates and data happen to."""
    logger, quiet = logging.getLogger("lm_eval.api.task"), logging.Filter("nothing")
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
