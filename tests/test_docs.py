"""The manual's examples run, its links resolve, and its API page is up to date."""

import importlib.util
import re
import runpy
import shlex
from pathlib import Path

import matplotlib
import pytest

import sdss_fast as sf
from sdss_fast.cli import main
from sdss_fast.cli.study_file import StudyFile
from tests.support import ROOT
from tests.support.processes import run_python

matplotlib.use("Agg")

CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())]
API_PAGE = ROOT / "docs/api.md"


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_code_blocks_run_in_an_empty_directory(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
        elif language == "toml":
            Path("study.toml").write_text(code)
            StudyFile("study.toml")
        else:
            for command_line in code.splitlines():
                assert main(shlex.split(command_line)[1:]) == 0


def test_links_resolve_and_every_public_name_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    api_text = API_PAGE.read_text()
    undocumented_names = [name for name in sf.__all__ if f"### `{name}" not in api_text]
    assert undocumented_names == []
    assert all(getattr(sf, name) for name in sf.__all__)


def test_api_page_matches_its_generator():
    render_page = runpy.run_path(str(ROOT / "docs/make_api.py"))["render_page"]
    assert render_page() == API_PAGE.read_text()


def test_jax_example_matches_the_reference():
    """Run it in a subprocess, because JAX's threads are incompatible with the tests that fork."""
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    page_text = (ROOT / "docs/embedding.md").read_text()
    example_code = re.search(r"```py\n(.*?)```", page_text, re.DOTALL)[1]
    comparison_code = """
import numpy as np
rng = np.random.default_rng(0)
scores = list(rng.normal(size=(2, 50, 3)))
treatments = rng.integers(3, size=(2, 50))
weights = rng.random(50)

def compute_doubled_value(scores):
    return 2 * surrogate(treatments, weights)(scores)

value, gradients = jax.jit(jax.value_and_grad(compute_doubled_value))(scores)
expected = sf.reference.surrogate_value_and_grad(scores, treatments, weights)
print(np.allclose(value, 2 * expected[0]), np.allclose(gradients, 2 * np.array(expected[1]), 1e-4))
"""
    assert run_python(example_code + comparison_code) == "True True\n"
