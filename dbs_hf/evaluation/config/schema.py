"""The schema of an experiment's YAML file. docs/evaluation.md describes each key."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from dbs_hf.errors import UsageError
from dbs_hf.evaluation.config_part import ConfigPart
from dbs_hf.evaluation.data import Source

CONFIG_VERSION = 1
POOLED_TEST_SET = "pooled"
_IMAGE_METRICS = ("cider", "bleu4", "rouge_l")
_DEFAULT_METRICS = {"translation": ("bleu", "chrf"), "captioning": _IMAGE_METRICS, "questions": _IMAGE_METRICS}
_DBS_OPTIONS = {"diversity", "diversity_penalty", "num_beam_groups", "search_width"}
_RESERVED_OPTIONS = {
    "num_beams": "beams sets the size of every n-best list",
    "num_return_sequences": "beams sets the size of every n-best list",
    "return_dict_in_generate": "every n-best list is stored with its scores",
}

FileStem = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_-]*$")]
Options = dict[str, JsonValue]


class ModelConfig(ConfigPart):
    name: str
    prompt: str = ""  # the prefix of a text input, or the text prompt of an image
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    processor: Options = Field(default_factory=dict)


class DataConfig(ConfigPart):
    root: Path | None = None
    validation: Source | None = None
    test: dict[FileStem, Source] = Field(min_length=1)
    language_model: Source | None = None  # its references train the n-gram model of the `mmi` method
    drop_shared: bool = False  # drop test examples from `validation` and `language_model` instead of raising


class MethodConfig(ConfigPart):
    kind: Literal["greedy", "beam", "dbs", "sibling", "mmi", "divmbest", "nucleus"]
    options: Options = Field(default_factory=dict)
    tune: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default_factory=dict)
    limit: PositiveInt | None = None  # decode only the first `limit` examples of each test set


class TuningConfig(ConfigPart):
    metric: str | None = None
    from_run: Path | None = None
    widen: NonNegativeInt = 4  # the maximum number of times that a grid is extended past its boundary


class ScoringConfig(ConfigPart):
    metrics: tuple[str, ...] = ()
    ks: tuple[PositiveInt, ...] = (5, 10)
    language: str = ""
    resamples: PositiveInt = 1000
    pool: bool = False
    paper_table: Literal[1, 2, 3, 4] | None = None


class CurvesConfig(ConfigPart):
    method: str = "dbs"
    limit: PositiveInt | None = None
    diversity_penalty: tuple[NonNegativeFloat, ...] = ()
    num_beam_groups: tuple[PositiveInt, ...] = ()
    num_beams: tuple[PositiveInt, ...] = ()
    plain_beams: tuple[PositiveInt, ...] = ()  # additional `num_beams` values for the baseline only
    length_penalty: tuple[float, ...] = ()


class ErrorAnalysisConfig(ConfigPart):
    limit: PositiveInt | None = None
    references: PositiveInt = 5


class ComplexityConfig(ConfigPart):
    scores: Path
    images: Path
    model: str = "microsoft/resnet-50"


class PreferenceConfig(ConfigPart):
    method: str = "dbs"
    limit: PositiveInt = 50
    candidates: PositiveInt = 5


class AnalysesConfig(ConfigPart):
    """Each analysis runs on the first test set."""

    curves: CurvesConfig | None = None
    errors: ErrorAnalysisConfig | None = None
    complexity: ComplexityConfig | None = None
    preference: PreferenceConfig | None = None


class Config(ConfigPart):
    format_version: Literal[1] = 1
    task: Literal["translation", "captioning", "questions"]
    model: ModelConfig
    data: DataConfig
    beams: PositiveInt = 20
    generate: Options = Field(default_factory=dict)
    batch_size: PositiveInt = 8
    seed: int = Field(default=0, ge=0, lt=2**32)
    methods: dict[FileStem, MethodConfig]
    tuning: TuningConfig = TuningConfig()
    scoring: ScoringConfig = ScoringConfig()
    analyses: AnalysesConfig = AnalysesConfig()

    @property
    def baseline(self) -> str:
        """The name of the first method of kind `beam`, with which every other method is compared."""
        return next(name for name, method in self.methods.items() if method.kind == "beam")

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.scoring.metrics or _DEFAULT_METRICS[self.task]

    @property
    def tuning_metric(self) -> str:
        return self.tuning.metric or _DEFAULT_METRICS[self.task][0]

    @property
    def ks(self) -> list[int]:
        return sorted({1, self.beams, *(k for k in self.scoring.ks if k < self.beams)})

    @model_validator(mode="after")
    def _validate_methods(self) -> Config:
        if not any(method.kind == "beam" for method in self.methods.values()):
            raise UsageError("methods needs one of kind beam, the baseline of every comparison")
        if self.methods[self.baseline].limit:
            raise UsageError(f"methods.{self.baseline} is the baseline, and cannot have a limit")
        for name, method in self.methods.items():
            if method.tune and not (self.data.validation or self.tuning.from_run):
                raise UsageError(f"methods.{name}.tune needs data.validation or tuning.from_run")
            if conflicts := method.tune.keys() & method.options.keys():
                raise UsageError(f"methods.{name} has {min(conflicts)} under both options and tune")
            if method.kind == "mmi" and not self.data.language_model:
                raise UsageError(f"methods.{name} needs data.language_model, the training text of its n-gram model")
            if method.kind != "dbs" and (misplaced := _DBS_OPTIONS & {*method.options, *method.tune}):
                raise UsageError(f"methods.{name}: {min(misplaced)} needs the kind dbs, got {method.kind}")
            options = self.generate | method.options | method.tune
            if reserved := min(_RESERVED_OPTIONS.keys() & options, default=None):
                raise UsageError(f"{reserved} is not an option here: {_RESERVED_OPTIONS[reserved]}")
            if None in method.tune.get("length_penalty", [options.get("length_penalty", 0)]):
                raise UsageError(f"methods.{name}: length_penalty must be a number, got null")
        return self

    @model_validator(mode="after")
    def _validate_analyses(self) -> Config:
        curves, preference = self.analyses.curves, self.analyses.preference
        if curves and getattr(self.methods.get(curves.method), "kind", None) != "dbs":
            raise UsageError(f"analyses.curves.method must name a method of kind dbs, got {curves.method!r}")
        if curves and max(curves.num_beam_groups, default=1) > self.beams:
            raise UsageError(f"analyses.curves.num_beam_groups cannot exceed beams, which is {self.beams}")
        if preference and preference.method not in self.methods.keys() - {self.baseline}:
            raise UsageError(f"analyses.preference.method must name a non-baseline method, got {preference.method!r}")
        if self.analyses.complexity and self.task == "translation":
            raise UsageError("analyses.complexity needs images, and the task is translation")
        if POOLED_TEST_SET in self.data.test:
            raise UsageError(f"data.test.{POOLED_TEST_SET}: this name is reserved for the union of all test sets")
        return self
