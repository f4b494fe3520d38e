"""Grid search for the best oracle score on the validation set, as in the paper."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.config.schema import Config, MethodConfig, Options
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.files import read_json

TUNING_FILE = "tuning.json"

TuningResults = dict[str, dict[str, Any]]  # by method: its `kind`, its `best` values and its scored `grid`

#: For each option whose grid can be extended: a value -> the next lower and higher values.
_GRID_STEPS: dict[str, Callable[[float], tuple[float, float]]] = {
    **dict.fromkeys(("diversity_penalty", "strength", "temperature"), lambda value: (value / 2, value * 2)),
    "top_p": lambda value: (value * value, (1 + value) / 2),
}


def build_grid(config: Config, method: MethodConfig) -> list[tuple[Options, DecodingSpec]]:
    """Return every combination of the values in `method.tune`, with its spec. An untuned method has one, `{}`."""
    grid = (dict(zip(method.tune, values, strict=True)) for values in itertools.product(*method.tune.values()))
    return [(values, DecodingSpec.from_method(config, method, values)) for values in grid]


def list_grid_specs(config: Config, methods: Mapping[str, MethodConfig]) -> list[DecodingSpec]:
    return [spec for method in methods.values() for _, spec in build_grid(config, method)]


def tune_methods(
    config: Config, objective: Callable[[Sequence[DecodingSpec]], Mapping[DecodingSpec, float]], max_extensions: int
) -> TuningResults:
    """Maximize `objective`, extending a grid whose best value is on its boundary. Ties go to the earlier point."""
    results: TuningResults = {}
    scores: dict[DecodingSpec, float] = {}
    pending = {name: method for name, method in config.methods.items() if method.tune}
    for _ in range(max_extensions + 1):
        if specs := [spec for spec in list_grid_specs(config, pending) if spec not in scores]:
            scores |= objective(specs)
        methods, pending = pending, {}
        for name, method in methods.items():
            points = [{"values": values, "score": scores[spec]} for values, spec in build_grid(config, method)]
            best = max(points, key=itemgetter("score"))["values"]
            results[name] = {"kind": method.kind, "best": best, "grid": points}
            if extension := get_grid_extension(results[name]):
                extended = {option: [*method.tune[option], value] for option, value in extension.items()}
                pending[name] = method.model_copy(update={"tune": method.tune | extended})
    return results


def get_grid_extension(result: dict[str, Any]) -> dict[str, float]:
    """Return the next value to try for each option whose minimum or maximum scored strictly best."""
    best_score, extension = max(point["score"] for point in result["grid"]), {}
    for option, best in result["best"].items():
        others = [point for point in result["grid"] if point["values"][option] != best]
        values = [point["values"][option] for point in others]
        is_tied = any(point["score"] == best_score for point in others)
        if option in _GRID_STEPS and others and None not in (best, *values) and not is_tied:
            lower, higher = _GRID_STEPS[option](best)
            value = lower if best < min(values) else higher if best > max(values) else best
            if value != best:  # they are also equal at a bound of the option's range, such as 0
                extension[option] = float(f"{value:.6g}")
    return extension


def apply_tuning_from_run(config: Config) -> Config:
    """Replace each grid by the best values of the run `tuning.from_run`, so that the stored config records them."""
    if not (config.tuning.from_run and any(method.tune for method in config.methods.values())):
        return config
    path = config.tuning.from_run / TUNING_FILE
    if not path.is_file():
        raise UsageError(f"tuning.from_run: there is no {path}; that run must finish its tuning first")
    results, methods = read_json(path), dict(config.methods)
    for name, method in config.methods.items():
        if method.tune:
            result = results.get(name, {})
            if result.get("kind") != method.kind or result["best"].keys() != method.tune.keys():
                raise UsageError(f"tuning.from_run: {path} has no {', '.join(method.tune)} for the method {name}")
            methods[name] = method.model_copy(update={"options": method.options | result["best"], "tune": {}})
    return config.model_copy(update={"methods": methods})
