"""Run one experiment: validate, tune, decode, score."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from tqdm import tqdm

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.analyses.curves import list_curve_specs
from dbs_hf.evaluation.analyses.errors import build_reference_spec
from dbs_hf.evaluation.config.schema import Config
from dbs_hf.evaluation.corpus import Corpus, load_corpus
from dbs_hf.evaluation.methods.decoder import BatchDecoder
from dbs_hf.evaluation.methods.spec import DecodedResult, DecodingSpec
from dbs_hf.evaluation.metrics import References, score_lists
from dbs_hf.evaluation.reports.build import ReportWriter
from dbs_hf.evaluation.reports.table import ReportTable
from dbs_hf.evaluation.runs.batches import DecodingRequest, WorkBatch, plan_pending_batches
from dbs_hf.evaluation.runs.directory import RunDirectory, open_run_directory
from dbs_hf.evaluation.runs.inputs import load_decoding_inputs, load_scoring_inputs
from dbs_hf.evaluation.runs.migrate import migrate_run_directory
from dbs_hf.evaluation.runs.workers import WorkerGroup
from dbs_hf.evaluation.tuning import TUNING_FILE, TuningResults, build_grid, list_grid_specs, tune_methods

logger = logging.getLogger(__name__)


def run_experiment(config: Config, directory: Path, *, decode: bool = True, score: bool = True) -> list[ReportTable]:
    """Compute what the run `directory` lacks. Return each test set's score table, if this process scored."""
    workers = WorkerGroup()
    if not workers.is_main:
        if decode:
            workers.serve(_Experiment(config, load_corpus(config), workers, decode).decode_batch)
        return []
    migrate_run_directory(directory)
    corpus, digests = load_decoding_inputs(config) if decode else load_scoring_inputs(config, directory)
    experiment = _Experiment(config, corpus, workers, decode)
    with open_run_directory(directory, config, corpus, digests) as run:
        max_extensions = config.tuning.widen
        if run.manifest.has_outdated_search:
            logger.warning("%s was decoded by an older search revision, whose results differ.", directory)
            max_extensions = 0
        tuning = run.cached_files.get(TUNING_FILE) or tune_methods(
            config, partial(experiment.score_validation_set, run), max_extensions
        )
        if run.is_committed:
            run.write_json(TUNING_FILE, tuning)  # another run's `tuning.from_run` need not wait for the test sets
        specs = experiment.resolve_specs(tuning)
        experiment.decode_missing(run, experiment.build_requests(specs), "Decoding")
        if decode:
            workers.shutdown()
        run.commit()
        run.write_json(TUNING_FILE, tuning)
        experiment.export_test_sets(run, specs)
        return ReportWriter(config, corpus, run, specs).write_report(tuning) if score else []


@dataclass
class _Experiment:
    config: Config
    corpus: Corpus
    workers: WorkerGroup
    can_decode: bool
    is_validated: bool = False

    @cached_property
    def decoder(self) -> BatchDecoder:
        """Lazy, so that the model loads only if there is something to decode."""
        return BatchDecoder(self.config, self.corpus.language_model_texts, self.workers.device)

    def decode_batch(self, batch: WorkBatch) -> tuple[dict[str, str], list[DecodedResult]]:
        return self.decoder.environment, self.decoder.decode(*batch)

    def score_validation_set(self, run: RunDirectory, specs: Sequence[DecodingSpec]) -> dict[DecodingSpec, float]:
        """The tuning objective: each spec's oracle score."""
        examples, metric, k = self.corpus.validation, self.config.tuning_metric, self.config.beams
        self.decode_missing(run, [(spec, examples) for spec in specs], "Tuning")
        references = References([example.references for example in examples], self.config.scoring.language)
        return {
            spec: score_lists(run.store.get_texts(spec, examples), references, [metric], [k])[f"{metric}@{k}"].value()
            for spec in specs
        }

    def resolve_specs(self, tuning: TuningResults) -> dict[str, DecodingSpec]:
        """Return each method's spec at its tuned values, or else at the first point of its grid."""
        config = self.config
        specs = {name: build_grid(config, method)[0][1] for name, method in config.methods.items()}
        return specs | {name: specs[name].with_options(result["best"]) for name, result in tuning.items()}

    def build_requests(self, specs: dict[str, DecodingSpec]) -> list[DecodingRequest]:
        config, first_set = self.config, self.corpus.first_test_set
        requests: list[DecodingRequest] = [
            (spec, examples[: config.methods[name].limit])
            for examples in self.corpus.test.values()
            for name, spec in specs.items()
        ]
        if curves := config.analyses.curves:
            requests += [(spec, first_set[: curves.limit]) for spec in list_curve_specs(config, curves, specs)]
        if errors := config.analyses.errors:
            requests.append((build_reference_spec(errors, specs[config.baseline]), first_set[: errors.limit]))
        return requests

    def decode_missing(self, run: RunDirectory, requests: Sequence[DecodingRequest], label: str) -> None:
        batches = plan_pending_batches(requests, run.store, self.config.batch_size)
        total = len({(spec, example.fingerprint) for spec, examples in requests for example in examples})
        missing = sum(len(examples) * len(specs) for examples, specs in batches)
        if missing:
            self._validate_decoding(run, f"{run.path} lacks {missing} of the {total} lists that {label.lower()} needs")
        if reused := total - missing:
            logger.info("%s: reusing %d of %d lists, of the same model, inputs and options.", label, reused, total)
        if self.workers.world_size > 1:
            label += f" on {self.workers.world_size} processes"
        with tqdm(desc=label, total=missing, unit="list", mininterval=1, smoothing=0, disable=not missing) as progress:
            for environment, results in self.workers.map(self.decode_batch, batches):
                if environment != self.decoder.environment:
                    raise UsageError(f"the ranks' environments differ: {self.decoder.environment} and {environment}")
                run.store.add_results(results)
                progress.update(len(results))

    def export_test_sets(self, run: RunDirectory, specs: dict[str, DecodingSpec], prefix: str = "") -> None:
        """Write the references and the n-best lists decoded so far, in the format of `dbs-hf score`."""
        for name, examples in self.corpus.test.items():
            rows = [{"id": example.id, "references": example.references} for example in examples]
            run.write_json_lines(f"{prefix}references/{name}.jsonl", rows)
            for method, spec in specs.items():
                missing = set(run.store.find_missing(spec, examples))
                done = [example for example in examples[: self.config.methods[method].limit] if example not in missing]
                run.write_json_lines(f"{prefix}candidates/{name}/{method}.jsonl", run.store.get_records(spec, done))

    def _validate_decoding(self, run: RunDirectory, message: str) -> None:
        """Raise before the first batch if the run cannot be extended, or an option or an input is invalid."""
        if run.manifest.has_outdated_search:
            message += ", and a run of an older search revision cannot be extended"
            if run.is_committed and TUNING_FILE in run.cached_files:
                self.export_test_sets(run, self.resolve_specs(run.cached_files[TUNING_FILE]), "unfinished/")
                message += f". Its decoded test lists are now in {run.path / 'unfinished'}, for dbs-hf score"
            raise UsageError(f"{message}. To start a new run, set another directory with --output")
        if not self.can_decode:
            raise UsageError(f"{message}: decode first")
        if not self.is_validated:
            run.record_environment(self.decoder.environment)
            self.decoder.validate_lengths(self.corpus.decoded_sets)
            specs = {spec for spec, _ in self.build_requests(self.resolve_specs({}))}
            specs.update(list_grid_specs(self.config, self.config.methods))
            self.decoder.dry_run(self.corpus.first_test_set[0], sorted(specs, key=str))
            run.commit()
            self.is_validated = True
