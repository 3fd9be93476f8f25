import json
import os
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
import shapely
from playwright.sync_api import expect, sync_playwright

import lymphoseg as ls
from lymphoseg.data.synthetic import write_synthetic_cohort
from lymphoseg.io.labels import write_labels
from lymphoseg.io.tables import read_results, write_table
from lymphoseg.pipelines.measure import measure

HOSTILE_NAMES = {"S1": "=1+1", "S2": "</script><b>%{x}", "S3": "007"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    "Four paired patients in `cohort.csv`, with two cell types in `measured`."
    root = tmp_path_factory.mktemp("analyze")
    table = write_synthetic_cohort(root, 4, (192, 192)).table
    write_table(table.assign(patient=table.patient.replace(HOSTILE_NAMES)), root / "cohort.csv")
    measure(root / "cohort.csv", root / "measured")
    for path in (root / "measured").glob("*.nuclei.csv"):
        nuclei = read_results(path)
        write_table(nuclei.assign(cell_type=np.where(nuclei.id % 2, "B/T", "<i>NA")), path)
    return root


@pytest.fixture(scope="module")
def analysis(root):
    return ls.analyze(root / "measured", root / "analysis", cohort=root / "cohort.csv", by="Preparation")


def test_outputs_agree_with_each_other(root, analysis):
    patients = read_results(root / "analysis/patients.csv", ["patient"])
    assert sorted(patients.patient) == sorted([*HOSTILE_NAMES.values(), "S4"] * 2)
    nuclei = pd.read_parquet(root / "analysis/nuclei.parquet")
    assert (
        len(nuclei)
        == patients.nucleus_count.sum()
        == read_results(root / "measured/summary.csv").nuclei.sum()
    )
    cells = anndata.read_h5ad(root / "analysis/nuclei.h5ad")
    np.testing.assert_array_equal(cells.obsm["spatial"], nuclei[["x_um", "y_um"]])
    np.testing.assert_array_equal(cells[:, "chromatin_contrast"].X.ravel(), nuclei.chromatin_contrast)
    assert cells.obs.cell_type.tolist() == nuclei.cell_type.tolist()
    tests = read_results(root / "analysis/comparisons.csv").set_index("feature")
    assert tests.loc["fraction_B/T", ["design", "n_first"]].tolist() == ["paired", 4]
    assert analysis.notes == []


def test_report_zooms_and_hovers_offline(root, analysis):
    executable = shutil.which("chromium")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(offline=True)
        page.set_default_timeout(300_000)
        faults = []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("request", lambda request: request.url.startswith("http") and faults.append(request.url))
        page.goto((root / "analysis/report.html").as_uri())

        def hover_point(plot, index=0):
            page.mouse.move(0, 0)  # Plotly throttles hovering, so the last label must go first.
            expect(page.locator(".hovertext")).to_have_count(0, timeout=60_000)
            point = page.locator(f"#{plot} .point").nth(index)
            point.hover(force=True)
            return page.locator(f"#{plot} .hovertext").text_content()

        assert "cell_type: <i>NA" in hover_point("map")
        assert any("</script><b>%{x}" in hover_point("agreement", index) for index in range(4))
        page.select_option("#map-color", "solidity")
        assert "solidity: 0.9" in hover_point("map")
        position = {"source_position": {"x": 50, "y": 50}, "target_position": {"x": 250, "y": 250}}
        page.drag_and_drop("#map .nsewdrag", "#map .nsewdrag", force=True, steps=3, **position)
        page.wait_for_function("document.getElementById('map').layout.xaxis.range[1] < 24")
        expect(page.locator(".gallery img").first).to_be_visible()
        assert faults == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--by", "site"], "--by site needs a --cohort table"),
        (["--by", "grade", "--cohort", "cohort.csv"], "no column called 'grade'"),
        (["--by", "site", "--cohort", "cohort.csv"], "needs two groups, and the images have only synthetic"),
        (["--by", "patient", "--cohort", "cohort.csv"], "the outputs use that column name"),
    ],
)
def test_invalid_groups_are_refused(root, monkeypatch, run_failing_command, options, message):
    monkeypatch.chdir(root)
    assert message in run_failing_command("analyze", "measured", "--out", "refused", *options)
    assert not (root / "refused").exists()


def test_results_directory_is_no_output(root, run_failing_command):
    assert "choose another --out" in run_failing_command(
        "analyze", root / "measured", "--out", root / "measured"
    )


def test_slide_regions_and_missing_sources(tmp_path, sample, write_slide, run_failing_command):
    slide = write_slide(tmp_path / "slide.tif", sample[:200, :300], 0.5)
    boxes = {"Tumor": (0, 0, 150, 200), "Stroma": (150, 0, 250, 200), "Necrosis": (250, 0, 300, 200)}
    features = [
        {
            "type": "Feature",
            "geometry": shapely.box(*box).__geo_interface__,
            "properties": {"classification": {"name": name}},
        }
        for name, box in boxes.items()
    ]
    regions = tmp_path / "regions.geojson"
    regions.write_text(json.dumps(features))
    summary = ls.segment_files(slide, tmp_path / "nuclei", regions=regions, classes=["Tumor", "Stroma"])
    assert "is unknown; pass --cohort" in run_failing_command(
        "analyze", tmp_path / "nuclei", "--out", tmp_path / "out", "--by", "region_class"
    )

    complete = ls.analyze(tmp_path / "nuclei", tmp_path / "out")
    assert complete.regions.region_class.tolist() == ["Tumor", "Stroma"]
    assert complete.regions.tissue_mm2.tolist() == pytest.approx([0.0075, 0.005], rel=0.05)
    assert complete.regions.nucleus_count.sum() == summary.nuclei.item()
    assert complete.nuclei.chromatin_contrast.notna().mean() > 0.95

    regions.write_text(json.dumps(features[:1]))
    write_slide(slide, sample[100:300, :300], 0.5)
    reduced = ls.analyze(tmp_path / "nuclei", tmp_path / "out")
    assert {"density_per_mm2", "mean_chromatin_contrast"} <= {*complete.features} - {*reduced.features}
    assert reduced.patients.sd_area_um2.item() == pytest.approx(summary.sd_area_um2.item())
    assert [note for note in reduced.notes if "the image is missing, changed" in note]
    assert [note for note in reduced.notes if "the file of the analyzed regions" in note]
    assert not (tmp_path / "out/regions.csv").exists()


def test_cohort_matches_moved_files_by_content(root, tmp_path):
    table = read_results(root / "cohort.csv", ["patient"])[:3]
    for name in [*table.image, *table.labels]:
        shutil.copy(root / name, tmp_path)
    shutil.copy(root / "S4_CRYO_labels.tif", tmp_path / table.labels[2])  # Another file with a known name.
    write_table(table.assign(patient=["a", "b", "c"]), tmp_path / "cohort.csv")
    analysis = ls.analyze(root / "measured", tmp_path / "out", cohort=tmp_path / "cohort.csv")
    assert analysis.patients.patient.tolist() == ["a", "b"]
    assert "Listed in cohort.csv, but without a result: S2_FFPE.tif" in analysis.notes


def test_blank_field_has_no_features(tmp_path):
    write_labels(tmp_path / "blank.tif", np.zeros((64, 64), np.int32), 0.25)
    measure(tmp_path / "blank.tif", tmp_path / "measured")
    analysis = ls.analyze(tmp_path / "measured", tmp_path / "out")
    assert (analysis.patients.nucleus_count.item(), analysis.features) == (0, [])
