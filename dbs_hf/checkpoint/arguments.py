"""Converts the arguments of `Checkpoint.__call__` to requests."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image

from dbs_hf.audio import read_audio_segments
from dbs_hf.errors import DataError, UsageError
from dbs_hf.request import PromptTemplate, Request, pair_with_images


def build_requests(texts: Any, images: Any, sounds: Any, template: PromptTemplate) -> tuple[list[list[Request]], bool]:
    """Return the requests of each input (audio has one per segment), and whether the input was not in a list.

    An invalid input gets a request with an `error`.
    """
    if sounds is not None:
        if texts is not None or images is not None or template != PromptTemplate():
            raise UsageError("`sounds` cannot be combined with `texts`, `images` or a prompt")
        is_waveform = isinstance(sounds, np.ndarray) and sounds.ndim == 1
        is_single = is_waveform or isinstance(sounds, str | PathLike | Mapping)
        return [
            _build_audio_requests(source, f"sounds[{index}]")
            for index, source in enumerate([sounds] if is_single else sounds)
        ], is_single
    if texts is None and images is None:
        raise UsageError("there is no input: give `texts`, `images` or `sounds`")

    is_single = texts is None or isinstance(texts, str)
    prompts = [texts] if is_single else list(texts)
    if prompts and isinstance(prompts[0], Mapping):  # the messages of one conversation
        prompts, is_single = [prompts], True
    argument_name = "texts" if images is None else "images"
    if images is None or isinstance(images, str | PathLike | Image.Image):
        images = [images]
    else:
        images, is_single = list(images), False
    requests = []
    for index, (value, image) in enumerate(pair_with_images(prompts, len(prompts), images)):
        label = f"{argument_name}[{index}]"
        try:
            request = Request(label, template.build_prompt(value, label, with_image=image is not None), image)
        except DataError as error:
            request = Request(label).reject(error)
        requests.append([request])
    return requests, is_single


def _build_audio_requests(source: Any, label: str) -> list[Request]:
    try:
        return [Request(label, segment=segment) for segment in read_audio_segments(source)]
    except (DataError, OSError) as error:
        return [Request(label).reject(error)]
