import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas as pd
import pytest
import shapely
import torch

import lymphoseg as ls
from lymphoseg.data.synthetic import generate_field
from lymphoseg.instances.outlines import trace_outlines
from lymphoseg.models.recipes import RECIPES
from lymphoseg.training import segmenter
from lymphoseg.training.batches import BatchSampler

REGIONS = shapely.box(20, 30, 220, 200), shapely.box(400, 380, 600, 560)


def write_qupath_export(path, labels):
    "Write the two regions, and the outlines that intersect them, eroded by one pixel."
    outlines = shapely.buffer(trace_outlines(labels), -1)
    nuclei = [outline for outline in outlines if shapely.intersects(outline, REGIONS).any()]
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"classification": {"name": class_name}},
        }
        for shapes, class_name in ((REGIONS, "Region*"), (nuclei, "Nucleus"))
        for shape in shapes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


@pytest.fixture
def annotated_slides(tmp_path, write_slide, monkeypatch):
    "Four partly annotated slides in `slides/` of the working directory."
    directory = tmp_path / "slides"
    (directory / "annotations").mkdir(parents=True)
    for index in range(4):
        pixels, labels = generate_field(index, (600, 640))
        write_slide(directory / f"P{index}_1.ome.tif", pixels, 0.25, ome=True)
        write_qupath_export(directory / "annotations" / f"P{index}_1.ome.tif.geojson", labels)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("blank_figures", "coarse_tuning")
def test_guide_commands_improve_model(annotated_slides, monkeypatch, run_command, read_guide_commands):
    monkeypatch.setitem(segmenter._FINE_TUNING_OVERRIDES, "schedule.crop", 64)
    output = "".join(run_command(*command) for command in read_guide_commands("slides"))
    assert "Before and after, as means over 1 test patient(s)" in output
    scores = pd.read_csv("model/before_after.csv").iloc[0]
    assert scores.role == "test"
    assert scores.weights == "trained"
    assert scores.pq_after - 0.02 > scores.pq_before > 0.6

    bundled = ls.load_model()
    tuned = ls.load_model("model")
    for model, expected in ((bundled, True), (tuned, False)):
        assert model.recipe.register_images is expected
        assert model.recipe.annotator_bias is expected
    assert scores.patient not in tuned.training_patients
    assert set(tuned.training_patients) > set(bundled.training_patients)

    assert len(pd.read_csv("nuclei-2/summary.csv")) == 4
    run_command("evaluate", "cohort.csv", "nuclei-2", "--out", "again.csv")
    assert pd.read_csv("again.csv").patient.tolist() == [scores.patient]
    # Unannotated nuclei outside the regions would halve the precision.
    assert pd.read_csv("scores.csv").precision.min() > 0.9


def test_targets_outside_annotated_regions_are_ignored(annotated_slides, run_command):
    run_command("cohort", "slides", "--out", "cohort.csv")
    image = next(iter(ls.Cohort.read("cohort.csv"))).read()
    assert image.labels.size < 0.6 * 600 * 640
    assert image.valid_mask.sum() == pytest.approx(shapely.area(REGIONS).sum(), rel=0.03)

    sampler = BatchSampler([image], RECIPES["default"], 16)
    with ThreadPoolExecutor(1) as executor:
        batches = [sampler.get_batch(step, executor) for step in range(3)]
    darkness = -torch.cat([batch.images for batch in batches]).mean(dim=1, keepdim=True)
    probability = torch.cat([batch.targets["probability"] for batch in batches])
    foreground = torch.cat([batch.targets["foreground"] for batch in batches])
    is_ignored = foreground < 0
    assert 0.2 < is_ignored.float().mean() < 0.8
    assert torch.equal(probability < 0, is_ignored[..., ::4, ::4])
    assert darkness[foreground == 1].mean() > darkness[is_ignored].mean() > darkness[foreground == 0].mean()


@pytest.mark.usefixtures("coarse_tuning")
def test_imported_stardist_is_fine_tuned(cohort, keras_stardist, tmp_path):
    overrides = {"schedule.steps": 10, "schedule.crop": 64}
    ls.fine_tune(cohort.where("patient", "S1", "S2"), tmp_path / "model", keras_stardist, overrides)
    scores = pd.read_csv(tmp_path / "model" / "before_after.csv").iloc[0]
    assert scores.role == "validation"
    assert scores.pq_after + scores.aji_after >= scores.pq_before + scores.aji_before
    assert ls.load_model(tmp_path / "model").recipe.network == ls.load_model(keras_stardist).recipe.network


def test_training_patient_of_starting_model_cannot_validate(cohort, tmp_path):
    sample = next(iter(cohort))
    start = replace(ls.load_model(), training_patients={"other id": [sample.read().fingerprint]})
    with pytest.raises(ls.InputError, match=f"trained or tuned on {sample.patient}"):
        ls.fine_tune(cohort, tmp_path / "model", start, validate_on=[sample.patient])
