"""A decoding method with all of its options resolved: the unit of decoding work."""

import json
from dataclasses import dataclass
from typing import Any

from dbs_hf.evaluation.config.schema import Config, MethodConfig, Options

#: Increment when a change gives other n-best lists for the same options, so that a run never mixes revisions.
SEARCH_REVISION = "4"
# These override the checkpoint's generation config. The paper ranks by log-probability without length normalization,
# and renormalizing the logits would undo part of a baseline's penalty.
SHARED_DEFAULTS: Options = {"length_penalty": 0.0, "early_stopping": False, "renormalize_logits": False}
KIND_DEFAULTS: dict[str, Options] = {
    "dbs": {"diversity": "hamming"},
    "sibling": {"strength": 0.5},
    "mmi": {"strength": 0.2, "first_tokens": 5, "order": 3},
    "divmbest": {"strength": 0.5, "width": 5},
    "nucleus": {"top_p": 0.9, "top_k": 0, "temperature": 1.0},
}


@dataclass(frozen=True)
class DecodingSpec:
    """Equal specs share their results across methods, grid points and curves. `str(spec)` is part of a stored key."""

    kind: str
    encoded_options: str = "{}"

    @classmethod
    def from_method(cls, config: Config, method: MethodConfig, tuned_values: Options) -> DecodingSpec:
        defaults = SHARED_DEFAULTS | KIND_DEFAULTS.get(method.kind, {}) | {"num_beams": config.beams}
        return cls(method.kind).with_options(defaults | config.generate | method.options | tuned_values)

    @property
    def options(self) -> Options:
        return dict(json.loads(self.encoded_options))

    def with_options(self, options: Options) -> DecodingSpec:
        return DecodingSpec(self.kind, json.dumps(self.options | options, sort_keys=True))

    def __str__(self) -> str:
        return f"{self.kind} {self.encoded_options}"


Record = dict[str, Any]  # id, input, candidates (see `Candidate.record`), seconds
DecodedResult = tuple[DecodingSpec, str, Record]  # the string is the example's fingerprint
