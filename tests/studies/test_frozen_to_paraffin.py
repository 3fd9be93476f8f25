import pandas as pd
import pytest
import tifffile

from lymphoseg.data.cohort import Cohort
from lymphoseg.data.samples import get_patients
from lymphoseg.data.synthetic import generate_field
from lymphoseg.studies.frozen_to_paraffin.protocol import assign_roles
from lymphoseg.study.project import RESULTS


def test_translator_training_excludes_classified_and_test_patients(public_cohort):
    organs = public_cohort.table.organ
    diagnoses = organs.where(organs.isin(["Breast", "Kidney", "Lung", "Prostate"]), "")
    roles = assign_roles(Cohort(public_cohort.table.assign(diagnosis=diagnoses), public_cohort.path), 0)
    assert roles.is_demonstration
    frozen_classes = sorted(roles.diagnoses[sample.patient] for sample in roles.frozen)
    paraffin_classes = sorted(roles.diagnoses[sample.patient] for sample in roles.paraffin)
    assert frozen_classes == paraffin_classes
    assert len(roles.frozen) == 9
    evaluated = roles.frozen + roles.paraffin + roles.translator_test + roles.real_paraffin
    assert not get_patients(roles.translator_training) & get_patients(evaluated)


@pytest.mark.usefixtures("in_process_notebooks", "coarse_tuning", "blank_figures")
def test_smoke_profile_recovers_the_simulated_class_difference(tmp_path, run_command, override_smoke_profile):
    override_smoke_profile("slide_splits = 3", "cut.steps = 10", "sampling.patches = 16")
    run_command("reproduce", "frozen-to-paraffin", "--profile", "smoke", "--out", tmp_path)
    directory = tmp_path / "frozen-to-paraffin" / "smoke"
    table = pd.read_csv(directory / "classification.csv").set_index("arm")
    assert table.accuracy.min() > 0.8
    assert table.p.max() <= 0.05
    assert table.shuffled.between(0.3, 0.65).all()
    assert set(pd.read_csv(directory / "segmentation.csv").view) == {"as it is", "Reinhard", "Macenko", "CUT"}
    for path in (RESULTS / "frozen-to-paraffin").glob("*.csv"):
        assert list(pd.read_csv(directory / "results" / path.name)) == list(pd.read_csv(path)), path.name

    image_path = tmp_path / "new.tif"
    output_path = tmp_path / "new.csv"
    tifffile.imwrite(image_path, generate_field(99, (160, 160))[0])
    for arm in ("translated", "paraffin"):
        run_command(
            "classify", image_path, "--mpp", 0.25, "--model", directory / "models" / arm, "--out", output_path
        )
    assert pd.read_csv(output_path).diagnosis.tolist() == ["dense"]
