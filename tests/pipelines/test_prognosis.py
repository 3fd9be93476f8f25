import pandas as pd
import pytest
import tifffile
from conftest import write_small_outcome_cohort

import lymphoseg as ls
from lymphoseg.data.cases import Cases
from lymphoseg.data.synthetic import generate_cases, generate_field
from lymphoseg.morphometry.parameters import compute_parameters
from lymphoseg.pipelines.measure import measure
from lymphoseg.pipelines.pooling import load_patient_parameters
from lymphoseg.pipelines.prognosis import prognosis

COLUMN_OPTIONS = ("--time", "time", "--event", "event")


@pytest.fixture
def cases_path(tmp_path):
    path = tmp_path / "cases.csv"
    path.write_text("patient,time,event,size\n007,24,1,1.5\n7,366,0,2.5\nNA,29,1,\n")
    return path


def test_recurrence_matches_reference(formats, tmp_path, run_command):
    options = ("--time", "time", "--event", "status", "--horizon", 24, "--predictors", "mean_area,worst_area")
    output = run_command("prognosis", formats.parent / "tables" / "wpbc.csv", *options, "--out", tmp_path)
    assert "29 events within 24 time units; 130 cases event-free at 24 time units; 39 censored" in output
    numeric = pd.read_csv(tmp_path / "overall" / "numeric.csv")
    binary = pd.read_csv(tmp_path / "overall" / "binary.csv")
    assert numeric.auc.round(4).tolist() == [0.7344, 0.7402]
    assert binary[["cut_off", "sensitivity", "specificity"]].round(4).to_numpy().tolist() == [
        [984.4, 0.7241, 0.6385],
        [1426, 0.7241, 0.6308],
    ]
    assert binary[["hazard_ratio", "hr_low", "hr_high"]].round(3).to_numpy().tolist() == [
        [3.841, 1.7, 8.678],
        [4.03, 1.785, 9.103],
    ]


@pytest.mark.usefixtures("blank_figures", "in_process_notebooks")
def test_guide_commands_detect_only_the_simulated_effect(
    tmp_path, monkeypatch, run_command, run_failing_command, read_guide_commands
):
    write_small_outcome_cohort(tmp_path, (168, 224))
    monkeypatch.chdir(tmp_path)
    commands = read_guide_commands("prognosis")
    output = "".join(run_command(*command) for command in commands)
    assert "Measured, but in no case: G1_1" in output
    assert "Light's kappa" in output
    numeric = pd.read_csv("prognosis/tumour-specific/numeric.csv").set_index("test")
    assert len(numeric) == 17
    assert numeric.auc_p_adjusted.sd_area_um2 < 0.05 < numeric.auc_p_adjusted.mean_eccentricity

    generate_cases(46, effect=0).to_csv("cases.csv", index=False)
    assert run_command(*commands[1]).count("after correction, 0 of 18") == 2
    assert "will not be replaced" in run_failing_command(*commands[1][:-1], "cases.csv")


def test_slide_requires_tumor_regions(
    sample, write_slide, cases_path, tmp_path, run_command, run_failing_command
):
    slide_path = write_slide(tmp_path / "7_a.tif", sample, 0.5)
    results = tmp_path / "nuclei"
    run_command("segment", slide_path, "--out", results)
    arguments = ("prognosis", cases_path, *COLUMN_OPTIONS, "--horizon", 99, "--measurements", results)
    assert "tumour --regions" in run_failing_command(*arguments, "--out", tmp_path / "out")
    regions_path = tmp_path / "a.json"
    regions_path.write_text('{"type": "Polygon", "coordinates": [[[0, 0], [400, 0], [0, 300]]]}')
    run_command("segment", slide_path, "--regions", regions_path, "--out", results)
    output = run_command(*arguments, "--out", tmp_path / "out")
    assert "without measurements: 007, NA" in output
    assert "too few events" in output


@pytest.mark.parametrize(
    ("names", "checksums", "is_valid"),
    [
        (["a", "a"], ["01", "02"], False),
        (["a", "b"], ["01", "01"], True),
        (["a", "a"], ["", "01"], True),
        (["a", "b"], ["", "01"], False),
        (["a", "a"], None, True),
        (["a", "b"], None, False),
    ],
)
def test_measurements_must_come_from_one_model(cases_path, tmp_path, names, checksums, is_valid):
    summary = pd.DataFrame(
        {"name": ["7_a", "7_b"], "source": ["7_a.png", "7_b.png"], "mpp": 0.25, "model": names}
    )
    if checksums:
        summary["model_checksum"] = checksums
    summary.to_csv(tmp_path / "summary.csv", index=False)
    nuclei = ls.measure(generate_field(0, (128, 128))[1], 0.25)
    for name in summary.name:
        nuclei.to_csv(tmp_path / f"{name}.nuclei.csv", index=False)
    cases = Cases.read(cases_path, "time", "event")
    if is_valid:
        parameters, _ = load_patient_parameters(cases, tmp_path)
        assert parameters.index.tolist() == ["7"]
    else:
        with pytest.raises(ls.InputError, match="7_b come from another model"):
            load_patient_parameters(cases, tmp_path)


def test_precisions_are_not_pooled(tmp_path, monkeypatch):
    for seed, (name, precision) in enumerate({"7_a": "int8", "7_b": "float32", "7_c": "int8"}.items()):
        tifffile.imwrite(tmp_path / f"{name}.tif", generate_field(seed, (96, 96))[0])
        monkeypatch.setenv("LYMPHOSEG_PRECISION", precision)
        ls.segment_files(tmp_path / f"{name}.tif", tmp_path / "out", 0.25)
    (tmp_path / "cases.csv").write_text("patient,time,event\n7,5,1\n8,9,0\n")
    with pytest.raises(ls.InputError, match="7_b were segmented in another precision"):
        load_patient_parameters(Cases.read(tmp_path / "cases.csv", "time", "event"), tmp_path / "out")


def test_rerun_removes_stale_outputs_and_keeps_user_files(cases_path, tmp_path):
    out = tmp_path / "out"
    pd.read_csv(cases_path, dtype=str, keep_default_na=False).assign(cause="other").to_csv(
        cases_path, index=False
    )
    prognosis(cases_path, "time", "event", 99, out, cause="cause")
    (out / "overall" / "notes.txt").write_text("notes")
    prognosis(cases_path, "time", "event", 99, out)
    assert not list(out.glob("tumour-specific/*"))
    (out / "tests.csv").write_text("edited")
    with pytest.raises(ls.InputError, match="--overwrite"):
        prognosis(cases_path, "time", "event", 99, out)
    assert (out / "tests.csv").read_text() == "edited"
    prognosis(cases_path, "time", "event", 99, out, overwrite=True)
    assert (out / "overall" / "notes.txt").read_text() == "notes"


def measure_files(tmp_path, names, patients):
    """Measure a distinct label image under each of `names`, and return the cases and the results directory."""
    for seed, name in enumerate(names):
        path = tmp_path / "labels" / f"{name}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, generate_field(seed, (96, 96))[1])
    measure([tmp_path / "labels" / f"{name}.tif" for name in names], tmp_path / "measured", 0.25)
    pd.DataFrame({"patient": patients, "time": 9, "event": 1}).to_csv(tmp_path / "cases.csv", index=False)
    return Cases.read(tmp_path / "cases.csv", "time", "event"), tmp_path / "measured"


def compute_mean_area(seeds):
    nuclei = pd.concat(ls.measure(generate_field(seed, (96, 96))[1], 0.25) for seed in seeds)
    return compute_parameters(nuclei.reset_index(drop=True))["mean_area_um2"]


@pytest.mark.parametrize(
    ("names", "patients"),
    [
        (["P1/1", "P1/2", "P2/1"], ["P1", "P2"]),
        (["P1/a/1", "P1/b/1", "P2/a/1"], ["P1", "P2"]),
        (["a/1_x", "b/1_y", "b/2_x"], ["1", "2"]),
        (
            ["TCGA-AB-0001-01Z-00-DX1.A", "TCGA-AB-0001-01Z-00-DX2.B", "TCGA-AB-0002-01Z-00-DX1"],
            ["TCGA-AB-0001", "TCGA-AB-0002"],
        ),
    ],
)
def test_patients_are_inferred_from_paths(tmp_path, names, patients):
    parameters, notes = load_patient_parameters(*measure_files(tmp_path, names, patients))
    assert parameters.mean_area_um2.tolist() == pytest.approx(
        [compute_mean_area([0, 1]), compute_mean_area([2])]
    )
    assert not notes


@pytest.mark.parametrize("names", [["1/1", "1/2", "2/1", "2/2"], ["a/1", "b/1"], ["2/a", "7/1"]])
def test_ambiguous_paths_are_refused(tmp_path, names):
    with pytest.raises(ls.InputError, match="may belong to patient"):
        load_patient_parameters(*measure_files(tmp_path, names, ["1", "2"]))


@pytest.mark.parametrize(
    ("names", "patient"),
    [
        (["frozen/P1", "ffpe/P1"], "P1"),
        (["TCGA-AB-0001-01A-01-TS1", "TCGA-AB-0001-01Z-00-DX1"], "TCGA-AB-0001"),
    ],
)
def test_preparations_are_not_pooled(tmp_path, names, patient):
    arguments = measure_files(tmp_path, names, [patient])
    with pytest.raises(ls.InputError, match=r"--preparation CRYO\|FFPE"):
        load_patient_parameters(*arguments)
    parameters, notes = load_patient_parameters(*arguments, preparation="ffpe")
    assert parameters.mean_area_um2.item() == pytest.approx(compute_mean_area([1]))
    assert notes[0].startswith("Excluded by --preparation")
