"""Inputs for timing models, from what is installed. Those for calibration are never timed."""

import itertools
import math
import random
import re
from typing import Any

import torch

from packmul._base.imports import import_optional
from packmul.bench.language import english_text


def split_text() -> tuple[str, str]:
    """Two halves that share no paragraph: one to calibrate on, and one to judge by."""
    paragraphs = english_text().split("\n\n")
    middle = len(paragraphs) // 2
    return "\n\n".join(paragraphs[middle:]), "\n\n".join(paragraphs[:middle])


def passages(text: str, count: int, words: int) -> list[str]:
    stream = itertools.cycle(text.split())
    return [" ".join(itertools.islice(stream, words)) for _ in range(count)]


def sentences(text: str, count: int) -> list[str]:
    found = re.split(r"(?<=\.)\s+(?=[A-Z])", text)
    return list(itertools.islice(itertools.cycle(found), count))


def photos(count: int, for_calibration: bool) -> list[Any]:
    """Square crops of scikit-learn's two photographs, from their left or their right halves."""
    purpose = "timing an image model"
    import_optional("PIL", purpose)
    images = import_optional("sklearn.datasets", purpose).load_sample_images().images
    draw, crops = random.Random(0), []
    for image in itertools.islice(itertools.cycle(images), count):
        height, width = image.shape[0], image.shape[1] // 2
        side = draw.randint(width // 2, width)
        top, left = draw.randint(0, height - side), draw.randint(0, width - side)
        left += 0 if for_calibration else width
        crops.append(image[top : top + side, left : left + side].copy())
    return crops


def sounds(count: int, seconds: int, rate: int, for_calibration: bool = False) -> list[Any]:
    """Hummed syllables over faint noise, since no package that we need holds a recording."""
    generator = torch.Generator().manual_seed(int(for_calibration))
    syllables = 4 * seconds
    pitch = 100 + 100 * torch.rand(count, syllables, generator=generator, dtype=torch.float64)
    phase = 2 * math.pi * pitch.repeat_interleave(rate // 4, 1).cumsum(1) / rate
    voice = sum(torch.sin(overtone * phase) / overtone for overtone in range(1, 9))
    loudness = torch.hann_window(rate // 4).repeat(syllables)
    noise = torch.randn(phase.shape, generator=generator)
    return list((0.2 * loudness * voice + 0.005 * noise).float().numpy())
