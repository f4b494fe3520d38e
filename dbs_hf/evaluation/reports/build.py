"""The scoring step: build a run's tables, plots and report from its stored n-best lists."""

import io
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from dbs_hf.evaluation.analyses import complexity, curves, errors, preference
from dbs_hf.evaluation.config.schema import POOLED_TEST_SET, ComplexityConfig, Config, PreferenceConfig
from dbs_hf.evaluation.corpus import Corpus
from dbs_hf.evaluation.data import Example
from dbs_hf.evaluation.methods.spec import DecodingSpec
from dbs_hf.evaluation.metrics import References
from dbs_hf.evaluation.reports.paper import build_paper_table
from dbs_hf.evaluation.reports.plots import draw_line_plot
from dbs_hf.evaluation.reports.scores import MethodScores, build_difference_table, build_score_table, score_records
from dbs_hf.evaluation.reports.table import PlotPoint, ReportTable, escape_markdown, format_csv_table
from dbs_hf.evaluation.runs.directory import COMPLEXITY_FILE, RunDirectory, get_versions
from dbs_hf.evaluation.runs.store import COMPLEXITY_KEY
from dbs_hf.evaluation.tuning import TuningResults, get_grid_extension

logger = logging.getLogger(__name__)

RESULTS_VERSION = 1


@dataclass
class ReportWriter:
    config: Config
    corpus: Corpus
    run: RunDirectory
    specs: dict[str, DecodingSpec]
    plot_names: list[str] = field(default_factory=list)

    def write_report(self, tuning: TuningResults) -> list[ReportTable]:
        """Write every output file, and return the score table of each test set."""
        config, run = self.config, self.run
        scores = {name: self._score_set(name, examples, methods) for name, examples, methods in self._iter_sets()}
        first_scores = next(iter(scores.values()))
        tables = [table for name in scores for table in self._build_test_tables(name, scores[name])]
        tables += [*self._build_config_tables(tuning), *self._run_analyses(first_scores)]
        tables = [table for table in tables if table.rows]

        for table in tables:
            run.write_file(f"tables/{table.name}.md", table.to_markdown())
            run.write_file(f"tables/{table.name}.csv", format_csv_table(table.rows))
            if table.plot_points:
                self._write_plot(table.name, table.plot_points, table.name.removeprefix("curve."), table.title)
        signatures = {metric: first_scores[config.baseline][f"{metric}@1"].signature for metric in config.metrics}
        results = {
            "format_version": RESULTS_VERSION,
            "decoded_with": run.manifest.decoder,
            "scored_with": get_versions(),
            "signatures": signatures,
            "examples": {name: len(scores[name][config.baseline]["seconds"]) for name in scores},
            "tables": {table.name: table.rows for table in tables},
        }
        run.write_json("results.json", results)
        metadata = [f"- {key}: {escape_markdown(text)}\n" for key, text in (run.manifest.decoder | signatures).items()]
        sections = [f"# {config.task.capitalize()} with {escape_markdown(config.model.name)}\n", "".join(metadata)]
        sections += [table.to_markdown() for table in tables]
        sections += ["## Plots\n", *(f"![{name}](plots/{name}.png)\n" for name in self.plot_names)]
        run.write_file("report.md", "\n".join(sections))
        return [table for table in tables if table.name in scores]

    def _iter_sets(self) -> Iterator[tuple[str, list[Example], list[str]]]:
        """Yield (name, examples, methods). Comparisons are paired, so each method `limit` gets a set of that size."""
        methods, test_sets = self.config.methods, self.corpus.test
        groups = {name: [examples] for name, examples in test_sets.items()}
        if self.config.scoring.pool and len(test_sets) > 1:
            groups[POOLED_TEST_SET] = list(test_sets.values())
        for name, sets in groups.items():
            full_size = max(map(len, sets))
            sizes = {method: min(full_size, methods[method].limit or full_size) for method in methods}
            for size in sorted(set(sizes.values()), reverse=True):
                examples = [example for test_set in sets for example in test_set[:size]]
                label = name if size == full_size else f"{name}.first-{size}"
                yield label, examples, [method for method in methods if sizes[method] >= size]

    def _score_set(self, name: str, examples: Sequence[Example], methods: Sequence[str]) -> MethodScores:
        references = References([example.references for example in examples], self.config.scoring.language)
        return {
            method: score_records(self.config, self.run.store.get_records(self.specs[method], examples), references)
            for method in tqdm(methods, f"Scoring {name}", unit="method", mininterval=1)
        }

    def _build_test_tables(self, name: str, scores: MethodScores) -> Iterator[ReportTable]:
        config = self.config
        yield build_score_table(config, name, scores)
        yield (differences := build_difference_table(config, name, scores))
        if config.scoring.paper_table:
            yield build_paper_table(config, config.scoring.paper_table, name, self.specs, differences)
        rows = {(row["method"], row["column"]): row for row in differences.rows}
        for column, statistic in scores[config.baseline].items():
            rows[config.baseline, column] = {"value": statistic.value(), "difference": 0, "low": 0, "high": 0}
        grid = itertools.product(scores, config.ks, config.metrics)
        points = [PlotPoint(method, k, metric, rows[method, f"{metric}@{k}"]) for method, k, metric in grid]
        self._write_plot(f"{name}.oracle", points, "k", f"Oracle@k on {name}")

    def _build_config_tables(self, tuning: TuningResults) -> Iterator[ReportTable]:
        config = self.config
        rows = [{"method": key, "kind": spec.kind, "options": spec.encoded_options} for key, spec in self.specs.items()]
        from_run = escape_markdown(str(config.tuning.from_run or ""))
        note = f"Tuned values come from the run {from_run}." if from_run else "As used on the test sets."
        yield ReportTable("run.methods", "Methods", note, rows)
        points = [
            {"method": name, "values": json.dumps(point["values"]), "score": point["score"]}
            | {"chosen": point["values"] == result["best"]}
            for name, result in tuning.items()
            for point in result["grid"]
        ]
        note = f"Oracle {config.tuning_metric}@{config.beams} on {len(self.corpus.validation)} validation examples."
        if names := [name for name, result in tuning.items() if get_grid_extension(result)]:
            note += f" The best value is on the grid's boundary for {', '.join(names)}: a better one may lie outside."
        yield ReportTable("run.tuning", "Tuning", note, points)

    def _run_analyses(self, scores: MethodScores) -> Iterator[ReportTable]:
        config, run, examples = self.config, self.run, self.corpus.first_test_set
        analyses, estimate = config.analyses, None
        if analyses.complexity and (estimate := self._get_difficulty_estimate(analyses.complexity)):
            run.write_json(COMPLEXITY_FILE, estimate)
            yield complexity.build_complexity_table(config, estimate, scores)
        if analyses.curves:
            yield from curves.build_curve_tables(config, analyses.curves, self.specs, examples, run.store)
        if analyses.errors:
            rows = errors.classify_errors(config, self.specs, examples, run.store)
            run.write_json_lines("errors/verdicts.jsonl", rows)
            yield errors.build_error_table(rows)
        if analyses.preference and not (run.path / preference.SHEET_FILE).exists():  # it may contain answers
            self._write_study(analyses.preference, estimate["difficulty"] if estimate else None)

    def _get_difficulty_estimate(self, analysis: ComplexityConfig) -> dict[str, Any] | None:
        digest, cached = self.run.manifest.sources.get(COMPLEXITY_KEY), self.run.cached_files.get(COMPLEXITY_FILE)
        if cached and cached.get("source") == digest:
            return dict(cached)
        if self.corpus.is_copy:
            logger.warning("Skipping the complexity analysis, which needs the images.")
            return None
        return complexity.estimate_difficulty(self.config, analysis, self.corpus.first_test_set) | {"source": digest}

    def _write_study(self, analysis: PreferenceConfig, difficulty: Sequence[float] | None) -> None:
        config, run = self.config, self.run
        if self.corpus.is_copy and config.task != "translation":
            logger.warning("Skipping the preference sheet, which needs the images.")
            return
        examples = self.corpus.first_test_set[: config.methods[analysis.method].limit]
        lists = {name: run.store.get_texts(self.specs[name], examples) for name in (analysis.method, config.baseline)}
        for name, content in preference.build_study_files(analysis, examples, lists, difficulty, config.seed).items():
            run.write_file(name, content)

    def _write_plot(self, name: str, points: Sequence[PlotPoint], x_label: str, title: str) -> None:
        png = io.BytesIO()
        draw_line_plot(points, list(self.config.methods), x_label, title).savefig(png, format="png", dpi=110)
        self.run.write_file(f"plots/{name}.png", png.getvalue())
        self.plot_names.append(name)
