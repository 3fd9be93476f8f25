import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from lymphoseg.models.recipes import RECIPES, override_recipe

ROOT = Path(__file__).parents[1]
# Imports run down these rows. Packages in one row do not import each other.
LAYERS = [
    ["cli"],
    ["studies"],
    ["study"],
    ["pipelines"],
    ["training"],
    ["translation", "classification", "reporting"],
    ["analysis"],
    ["inference"],
    ["models", "data"],
    ["io", "jobs"],
    ["metrics", "morphometry", "stats"],
    ["instances", "stain"],
    ["errors"],
]
ROW_INDEX = {package: index for index, row in enumerate(LAYERS) for package in row}


def read_modules(root):
    return {path.relative_to(root): path.read_text() for path in (root / "lymphoseg").rglob("*.py")}


def read_markdown(path):
    return "\n\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")


def test_export_matches_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert read_modules(tmp_path) == read_modules(ROOT), "run nbdev-export"


def test_readme_matches_index_page():
    index = re.sub(r"\]\((?!http)", "](nbs/", read_markdown(ROOT / "nbs" / "index.ipynb")).replace(
        "nbs/../", ""
    )
    assert (ROOT / "README.md").read_text().strip() == index


def test_readme_image_matches_recorded_figure():
    assert (ROOT / "nbs/images/overlay.png").read_bytes() == (
        ROOT / "figures/sample/overlay.png"
    ).read_bytes()


@pytest.mark.parametrize(
    "page", sorted(path.relative_to(ROOT) for path in (ROOT / "nbs").rglob("*.ipynb")), ids=str
)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", read_markdown(ROOT / page))
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []


def test_title_cells_hold_only_title_and_summary():
    for page in (ROOT / "nbs").rglob("*.ipynb"):
        assert re.fullmatch(r"# .*(\n\n> .*)?", nbformat.read(page, 4).cells[0].source), page


def test_api_pages_show_an_example_output():
    def has_output(page):
        return any(cell.get("outputs") for cell in nbformat.read(page, 4).cells)

    assert [page for page in (ROOT / "nbs" / "api").rglob("*.ipynb") if not has_output(page)] == []


def test_public_definitions_have_docstrings():
    undocumented = [
        f"{path}: {node.name}"
        for path, source in read_modules(ROOT).items()
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and not node.name.startswith("_")
        and not ast.get_docstring(node)
    ]
    assert undocumented == []


def test_imports_follow_layer_order():
    for path, source in read_modules(ROOT).items():
        layer = Path(path.parts[1]).stem
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module and layer in ROW_INDEX:
                start = path.parts[: -node.level] if node.level else ()
                target = [*start, *node.module.split(".")]
                if target[0] == "lymphoseg" and len(target) > 1 and target[1] != layer:
                    assert ROW_INDEX[target[1]] > ROW_INDEX[layer], f"{path} imports {node.module}"


@pytest.mark.usefixtures("coarse_tuning")
def test_guide_commands_succeed(cohort, tmp_path, monkeypatch, run_command, read_guide_commands):
    for column, directory in (("image", "images"), ("labels", "labels")):
        (tmp_path / directory).mkdir()
        for source, name in zip(cohort.table[column], cohort.table.image, strict=True):
            shutil.copy(cohort.path.parent / source, tmp_path / directory / name)
    cohort.table.assign(image="images/" + cohort.table.image, labels="labels/" + cohort.table.image).to_csv(
        tmp_path / "cohort.csv", index=False
    )
    monkeypatch.chdir(tmp_path)
    small_recipe = override_recipe(RECIPES["default"], {"schedule.batch": 2, "schedule.crop": 96})
    monkeypatch.setitem(RECIPES, "default", small_recipe)
    monkeypatch.setattr(
        "lymphoseg.models.architectures.resnet_network.StarResNet.load_imagenet", lambda network: None
    )
    for guide in ("segment", "score", "train"):
        for command in read_guide_commands(guide):
            needs_download = command[0] == "fetch" or command[1].startswith("data/")
            if not needs_download:
                run_command(*command)
    assert (tmp_path / "with-my-model" / "summary.csv").exists()
