"""Scores as λ, G, B and the length penalty vary, one at a time, around the tuned values (section 4.1)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from dbs_hf.evaluation.config.schema import Config, CurvesConfig
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.evaluation.metrics import References, score_lists
from dbs_hf.evaluation.reports.scores import compare_scores
from dbs_hf.evaluation.reports.table import PlotPoint, ReportRow, ReportTable
from dbs_hf.evaluation.runs.store import ResultStore

MethodSpecs = Mapping[str, DecodingSpec]


def list_curve_specs(config: Config, curves: CurvesConfig, specs: MethodSpecs) -> set[DecodingSpec]:
    return {spec for _, _, point_specs in _iter_points(config, curves, specs) for spec in point_specs.values()}


def build_curve_tables(
    config: Config, curves: CurvesConfig, specs: MethodSpecs, examples: Sequence[Example], store: ResultStore
) -> Iterator[ReportTable]:
    examples, metric = examples[: curves.limit], config.metrics[0]
    references = References([example.references for example in examples], config.scoring.language)
    max_beams = max([config.beams, *curves.num_beams, *curves.plain_beams])
    columns = {"top_1": f"{metric}@1", "oracle": f"{metric}@{max_beams}", "distinct_4": "distinct_4"}
    scores = {
        spec: score_lists(store.get_texts(spec, examples), references, [metric, "diversity"], [max_beams])
        for spec in list_curve_specs(config, curves, specs)
    }

    rows: dict[str, list[ReportRow]] = defaultdict(list)
    points: dict[str, list[PlotPoint]] = defaultdict(list)
    for option, value, point_specs in _iter_points(config, curves, specs):
        baseline = scores[point_specs[config.baseline]]
        for method, spec in point_specs.items():
            gains = {name: compare_scores(config, scores[spec][key], baseline[key]) for name, key in columns.items()}
            points[option] += [PlotPoint(method, value, name, gain) for name, gain in gains.items()]
            row = {name: gain["value"] for name, gain in gains.items()} | {"length": scores[spec]["length"].value()}
            if method != config.baseline:
                gain = gains["oracle"]
                row |= {"oracle_gain": gain["difference"], "low": gain["low"], "high": gain["high"]}
            rows[option].append({option: value, "method": method} | row)

    note = f"{metric} on {len(examples)} test examples. The oracle is over the whole list; its gain has a 95% interval."
    for option, curve in rows.items():
        yield ReportTable(f"curve.{option}", f"Curve over {option}", note, curve, plot_points=points[option])
    matches = find_matching_num_beams(rows["num_beams"], curves.method)
    yield ReportTable("curve.beams_to_match", "Beams that beam search needs", "The smallest size tried.", matches)


def find_matching_num_beams(rows: Sequence[ReportRow], method: str) -> list[ReportRow]:
    """For each `num_beams` of `method`, find the smallest at which the baseline's oracle score is as high."""
    baseline = sorted((row["num_beams"], row["oracle"]) for row in rows if row["method"] != method)
    matches = [{"num_beams": row["num_beams"], "oracle": row["oracle"]} for row in rows if row["method"] == method]
    for match in matches:
        sizes = (num_beams for num_beams, oracle in baseline if oracle >= match["oracle"])
        match["plain_beams"] = next(sizes, f"more than {baseline[-1][0]}")
    return matches


def _iter_points(config: Config, curves: CurvesConfig, specs: MethodSpecs) -> Iterator[tuple[str, float, MethodSpecs]]:
    """Yield (option, value, specs at that value), with the baseline's spec first."""
    baseline, diverse = specs[config.baseline], specs[curves.method]
    for option in ("diversity_penalty", "num_beam_groups"):
        for value in getattr(curves, option):
            yield option, value, {config.baseline: baseline, curves.method: diverse.with_options({option: value})}
    for num_beams in sorted({*curves.num_beams, *curves.plain_beams}):
        names = [config.baseline, curves.method] if num_beams in curves.num_beams else [config.baseline]
        resized = {name: specs[name].with_options({"num_beams": num_beams}) for name in names}
        if curves.method in resized and isinstance(num_groups := diverse.options.get("num_beam_groups"), int):
            num_groups = max(1, num_groups * num_beams // config.beams)
            resized[curves.method] = resized[curves.method].with_options({"num_beam_groups": num_groups})
        yield "num_beams", num_beams, resized
    for value in curves.length_penalty:
        names = [config.baseline, curves.method]
        yield "length_penalty", value, {name: specs[name].with_options({"length_penalty": value}) for name in names}
