"""Separate search errors (the model scores a reference above the best hypothesis) from model errors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dbs_hf.evaluation.config.schema import Config, ErrorAnalysisConfig
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.spec import DecodingSpec, Record
from dbs_hf.evaluation.reports.table import ReportRow, ReportTable
from dbs_hf.evaluation.runs.store import ResultStore


def build_reference_spec(errors: ErrorAnalysisConfig, baseline: DecodingSpec) -> DecodingSpec:
    """Return the spec whose hypotheses are the references, scored with the baseline's length penalty."""
    options = {"references": errors.references, "length_penalty": baseline.options["length_penalty"]}
    return DecodingSpec("reference").with_options(options)


def classify_error(hypotheses: Sequence[Record], references: Sequence[Record]) -> str:
    """Both arguments are sorted by score, best first."""
    if not hypotheses or not references:
        return "unscored"
    if hypotheses[0]["text"] != references[0]["text"] and references[0]["score"] > hypotheses[0]["score"]:
        return "search"
    return "neither" if any(hypotheses[0]["text"] == reference["text"] for reference in references) else "model"


def classify_errors(
    config: Config, specs: Mapping[str, DecodingSpec], examples: Sequence[Example], store: ResultStore
) -> list[ReportRow]:
    """Return one row per example and method. A method with another length penalty has no comparable score."""
    errors = config.analyses.errors or ErrorAnalysisConfig()
    examples, spec = examples[: errors.limit], build_reference_spec(errors, specs[config.baseline])
    references = [record["candidates"] for record in store.get_records(spec, examples)]
    return [
        {"id": record["id"], "method": name, "at_fault": classify_error(record["candidates"], scored)}
        | {"best": next(iter(record["candidates"]), None), "reference": next(iter(scored), None)}
        for name, method in config.methods.items()
        if specs[name].options["length_penalty"] == spec.options["length_penalty"]
        for record, scored in zip(store.get_records(specs[name], examples[: method.limit]), references, strict=False)
    ]


def build_error_table(rows: Sequence[ReportRow]) -> ReportTable:
    counts: dict[str, ReportRow] = defaultdict(lambda: {"search": 0, "model": 0, "neither": 0, "unscored": 0})
    for row in rows:
        counts[row["method"]][row["at_fault"]] += 1
    note = (
        "Examples by error type. search: the model scores a reference above the best hypothesis. model: it scores "
        "them all lower. neither: the best hypothesis is a reference. unscored: no reference can be generated."
    )
    return ReportTable("analysis.errors", "Error analysis", note, [{"method": name} | counts[name] for name in counts])
