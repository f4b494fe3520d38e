"""The saved page in headless Chromium, measured by a script that the test appends to it."""

import html
import json
import os
import random
import re
import shutil
import subprocess
from itertools import combinations

import pytest
from PIL import ImageColor

from dbs_hf import draw_tree

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
MEASURE = """<style>html{width:390px}</style><pre id="found"></pre><script>
onload = () => {
const box = element => ["left", "top", "right", "bottom"].map(side => element.getBoundingClientRect()[side]);
const fill = element => getComputedStyle(element).fill;
document.getElementById("found").textContent = JSON.stringify({
  picture: box(document.querySelector("svg")),
  tags: [...new Set([...document.querySelectorAll("svg *")].map(element => element.tagName))],
  texts: [...document.querySelectorAll("text")].map(text => ({
    content: text.textContent, box: box(text), foreground: fill(text),
    background: fill(text.matches(".number") ? text.previousElementSibling : document.querySelector(".paper")),
  })),
  cells: [...document.querySelectorAll("td")].map(cell => ({content: cell.textContent, box: box(cell)})),
  lines: [...document.querySelectorAll(".line")].map(box),
  image: box(document.querySelector("img")),
});
};
</script>"""
PIECES = [" the", " government", "s", ",", " 天气", " Привет", "\n", " <b>&lt;", "</svg>", " é", " a", " WWW"]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")


def measure_page(tree, directory, theme):
    """Measure at a page width of 390 pixels, which is below Chromium's minimum window width."""
    page = directory / "tree.html"
    tree.save(page)
    page.write_text(
        page.read_text(encoding="utf-8").replace("</body>", tree.image + MEASURE + "</body>"), encoding="utf-8"
    )
    flags = [*FLAGS.split(), f"--user-data-dir={directory / 'profile'}"]
    flags.append(f"--blink-settings=preferredColorScheme={int(theme == 'light')}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root without it
    dom = subprocess.run([CHROMIUM, *flags, page.as_uri()], capture_output=True, check=True, timeout=90).stdout
    return json.loads(html.unescape(re.search('<pre id="found">(.*?)</pre>', dom.decode())[1]))


def compute_luminance(colour):
    """WCAG 2's relative luminance."""
    levels = [level / 255 for level in ImageColor.getrgb(colour)]
    red, green, blue = (level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4 for level in levels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def boxes_overlap(one, other, tolerance=1.0):
    return all(one[axis] + tolerance < other[axis + 2] and other[axis] + tolerance < one[axis + 2] for axis in (0, 1))


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_twenty_beams_of_forty_tokens_are_readable(build_output, build_stub_tokenizer, tmp_path, theme):
    rng = random.Random(0)
    paths = [()]
    for _ in range(20):
        start = rng.choice(paths)[: rng.randrange(35)]
        paths.append((*start, *rng.choices(range(len(PIECES)), k=40 - len(start))))
    marked = [path[: rng.randrange(1, 41)] for path in paths[1:] for _ in range(6)]
    displaced = {tokens: (*tokens[:-1], rng.randrange(len(PIECES))) for tokens in marked}
    output = build_output(*paths[1:], instead_of=displaced)
    tree = draw_tree(output, build_stub_tokenizer(*PIECES), beside=build_output(*paths[1:4]), title="A title. " * 40)
    measurements = measure_page(tree, tmp_path, theme)

    assert set(measurements["tags"]) == {"style", "rect", "g", "path", "text", "title"}
    assert {"天气", "<b>&lt;", "</svg>", *map(str, range(20))} <= {text["content"] for text in measurements["texts"]}
    assert (compute_luminance(measurements["texts"][0]["background"]) > 0.5) == (theme == "light")
    _, _, right, bottom = measurements["picture"]
    forks = [(left, top, left, bottom) for left, top, _, bottom in measurements["lines"] if bottom - top > 10]
    assert len(forks) == 19 + 2
    assert tree.width < 1100
    assert measurements["image"][2] <= 390 < tree.width
    assert len(measurements["cells"]) == 3 * (20 + 3) and max(cell["box"][2] for cell in measurements["cells"]) <= 390
    assert [cell["content"] for cell in measurements["cells"][9::3]] == [str(group) for group in range(20)]
    for text in measurements["texts"]:
        darker, lighter = sorted(compute_luminance(text[part]) for part in ("foreground", "background"))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, text
        assert min(text["box"]) >= 0 and text["box"][2] <= right and text["box"][3] <= bottom, text
        assert not any(boxes_overlap(text["box"], fork, tolerance=0) for fork in forks), text
    assert not [
        pair for pair in combinations(measurements["texts"], 2) if boxes_overlap(pair[0]["box"], pair[1]["box"])
    ]
