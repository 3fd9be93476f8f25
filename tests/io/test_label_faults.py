"""A mask or annotation file gives the right objects, or a refusal that names the cause."""

import base64
import json

import cv2
import imagecodecs
import numpy as np
import pytest
import shapely
from PIL import Image
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi, roiwrite
from scipy.io import savemat
from skimage.measure import label as label_regions

import lymphoseg as ls
from lymphoseg.instances.boxes import Box
from lymphoseg.instances.labels import Parts
from lymphoseg.io.annotation_formats.shapes import SlideFrame
from lymphoseg.io.annotations import read_annotations, validate_classes
from lymphoseg.io.label_sources import open_labels, read_ground_truth
from lymphoseg.pipelines.measure import measure as measure_files

SQUARES = [shapely.box(left, 10, left + 10, 20) for left in (10, 40, 70, 100)]
RINGS = [shapely.get_coordinates(square).tolist() for square in SQUARES]


def create_grid(side):
    "Return `side` × `side` nuclei of 36 pixels, with sequential ids."
    return np.kron(np.arange(side**2).reshape(side, side) + 1, np.pad(np.ones((6, 6), int), 4))


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def create_feature(shape, class_name="", **properties):
    properties["classification"] = {"name": class_name}
    return {"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": properties}


def test_parts_equal_connected_components():
    values = np.random.default_rng(0).integers(0, 3, (40, 50))
    parts = Parts.from_labels(values)
    np.testing.assert_array_equal(parts.draw(values.shape), label_regions(values, connectivity=1))


@pytest.mark.parametrize("values", [(1, 2, 3), (85, 170, 255), tuple(range(1, 21))])
def test_class_mask_needs_components(values):
    grid = create_grid(5)
    classes = np.array(values)[grid % len(values)] * (grid > 0)
    classes[4:10, 10:13] = classes[4, 18]  # touches the first nucleus, and has another class
    with pytest.raises(ls.InputError, match=r"not instance ids.*--mask components"):
        ls.measure(classes)
    assert sorted(ls.measure(classes, mask="components").area_px2) == [18] + [36] * 25


@pytest.mark.parametrize("mask", [None, "instances", "components"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda grid: grid % 256, "overflowed 8 bits"),
        (lambda grid: np.minimum(grid, 255), "overflowed 8 bits"),
        (lambda grid: 255 * (grid == 0), "background must be 0"),
        (lambda grid: np.random.default_rng(0).integers(0, 255, grid.shape), "photograph"),
        (lambda grid: cv2.resize(np.uint16(grid * 50), None, fx=1.3, fy=1.3), "interpolation"),
    ],
    ids=["wrapped", "saturated", "inverted", "photograph", "interpolated"],
)
def test_mask_without_instance_ids_is_refused(corrupt, message, mask):
    with pytest.raises(ls.InputError, match=message):
        ls.measure(corrupt(create_grid(17)), mask=mask)


def test_fragmented_nucleus_stays_one_instance():
    labels = create_grid(2)
    labels[:, 6] = 0
    labels[0, -1] = 1
    assert len(ls.measure(labels)) == 4


def test_matlab_labels_are_read(tmp_path):
    savemat(tmp_path / "a.mat", {"type_map": np.ones((3, 3)), "inst_map": create_grid(3).astype(float)})
    assert ls.measure(tmp_path / "a.mat").area_px2.tolist() == [36] * 9


def test_multipolygon_per_class_gives_each_nucleus_with_its_class(tmp_path):
    touching = shapely.MultiPolygon([shapely.box(10, 40, 20, 50), shapely.box(20, 40, 30, 50)])
    features = [create_feature(shapely.MultiPolygon(SQUARES), "Tumor"), create_feature(touching, "Immune")]
    table = ls.measure(write_json(tmp_path / "a.geojson", features))
    assert table.area_px2.tolist() == [100] * 6
    assert table["class"].tolist() == ["Tumor"] * 4 + ["Immune"] * 2


def test_cells_without_nucleus_geometry_are_never_nuclei(tmp_path):
    cells = [create_feature(square, objectType="cell") for square in SQUARES]
    path = write_json(tmp_path / "a.geojson", cells)
    summary = measure_files(path, tmp_path / "out", 0.5)
    assert summary.cells.tolist() == [4]
    assert "nuclei" not in summary
    assert sorted(file.name for file in (tmp_path / "out").glob("a.*")) == ["a.cells.csv"]
    with pytest.raises(ls.InputError, match="whole cells"):
        ls.evaluate(path, np.zeros((30, 120)))
    cells[0]["nucleusGeometry"] = shapely.geometry.mapping(shapely.box(12, 12, 15, 15))
    assert ls.measure(write_json(path, cells)).area_px2.tolist() == [9]


def format_asap(rings):
    annotations = "".join(
        '<Annotation Type="Polygon" PartOfGroup="Tumor"><Coordinates>'
        + "".join(
            f'<Coordinate Order="{order}" X="{ring[order][0]}" Y="{ring[order][1]}"/>'
            for order in (0, 2, 1, 3)
        )
        + "</Coordinates></Annotation>"
        for ring in rings
    )
    return f"<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>"


def format_halo(rings):
    regions = "".join(
        '<Region Type="Rectangle" NegativeROA="0"><Vertices>'
        + "".join(f'<V X="{x}" Y="{y}"/>' for x, y in (ring[0], ring[2]))
        + "</Vertices></Region>"
        for ring in rings
    )
    return f'<Annotations><Annotation Name="Tumor"><Regions>{regions}</Regions></Annotation></Annotations>'


def format_coco(segmentations):
    annotations = [{"image_id": 7, "category_id": 1, "segmentation": value} for value in segmentations]
    annotations.append({"image_id": 8, "category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9]]})
    images = [{"id": 7, "file_name": "images/a.svs"}, {"id": 8, "file_name": "b.svs"}]
    return json.dumps(
        {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "Tumor"}]}
    )


def encode_run_lengths(square):
    left = int(square.bounds[0])
    counts = [30 * left + 10, *[10, 20] * 9, 10]
    return {"size": [30, 120], "counts": [*counts, 30 * 120 - sum(counts)]}


def format_labelme(rings):
    mask = base64.b64encode(imagecodecs.png_encode(np.ones((10, 10), np.uint8))).decode()
    shapes = [
        {"points": rings[0], "shape_type": "polygon"},
        {"points": [rings[1][0], rings[1][2]], "shape_type": "rectangle"},
        {"points": [[70, 10], [79, 19]], "shape_type": "mask", "mask": mask},
        {"points": [[100, 10], [105, 20]], "shape_type": "rectangle", "group_id": 0},
        {"points": [[105, 10], [110, 20]], "shape_type": "rectangle", "group_id": 0},
        {"points": rings[0], "shape_type": "linestrip"},
    ]
    return json.dumps({"shapes": [shape | {"label": "Tumor"} for shape in shapes]})


def format_hovernet(squares):
    nuclei = {}
    for index, square in enumerate(squares):
        mask = np.zeros((30, 120), np.uint8)
        mask[Box.from_bounds(square.bounds).get_slices()] = 1
        contours, _ = cv2.findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
        nuclei[index] = {"contour": contours[0].squeeze().tolist(), "type": "Tumor"}
    return json.dumps({"mag": None, "nuc": nuclei})


DOCUMENTS = {
    "asap.xml": format_asap(RINGS),
    "halo.annotations": format_halo(RINGS),
    "coco.json": format_coco([[np.ravel(ring).tolist()] for ring in RINGS]),
    "coco-rle.json": format_coco(map(encode_run_lengths, SQUARES)),
    "labelme.json": format_labelme(RINGS),
    "hovernet.json": format_hovernet(SQUARES),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_format_gives_the_same_pixels(tmp_path, name):
    (tmp_path / name).write_text(DOCUMENTS[name])
    annotations = read_annotations(tmp_path / name, 0.25, ["Tumor"], tmp_path / "a.svs")
    expected = np.zeros((30, 120), int)
    for index, square in enumerate(SQUARES):
        expected[Box.from_bounds(square.bounds).get_slices()] = index + 1
    np.testing.assert_array_equal(annotations.draw(Box.from_shape(expected.shape)), expected)


def test_compressed_coco_mask_is_decoded(tmp_path):
    # The run lengths 41, 3, 2, 1 and 3; 41 needs two characters, and the fourth is stored as 1 - 3.
    path = tmp_path / "a.json"
    path.write_text(format_coco([{"size": [5, 10], "counts": "Y132N1"}]))
    labels = read_annotations(path, image=tmp_path / "a.svs").draw(Box(0, 0, 5, 10))
    assert np.flatnonzero(labels.T).tolist() == [41, 42, 43, 46]
    with pytest.raises(ls.InputError, match=r"a\.svs, b\.svs"):
        read_annotations(path)


def test_asap_coordinates_are_relative_to_level_0(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lymphoseg.io.annotation_formats.xml_formats.read_slide_frame", lambda image: SlideFrame((4, 6))
    )
    (tmp_path / "a.xml").write_text(format_asap(RINGS))
    assert read_annotations(tmp_path / "a.xml").nuclei[0].bounds == (6, 4, 16, 14)


def test_outlines_on_an_image_with_exif_orientation_are_refused(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    Image.new("RGB", (120, 30)).save(tmp_path / "a.jpg", exif=exif)
    path = write_json(tmp_path / "a.geojson", [create_feature(SQUARES[0])])
    with pytest.raises(ls.InputError, match="EXIF Orientation"):
        read_annotations(path, image=tmp_path / "a.jpg")


def test_imagej_spline_keeps_its_area_and_text_is_skipped(tmp_path):
    angles = np.arange(6) * np.pi / 3
    spline = ImagejRoi.frompoints(30 + 20 * np.column_stack([np.cos(angles), np.sin(angles)]), name="spline")
    spline.options |= ROI_OPTIONS.SPLINE_FIT
    text = ImagejRoi(
        roitype=ROI_TYPE.RECT, subtype=ROI_SUBTYPE.TEXT, text="note", name="text", right=20, bottom=9
    )
    roiwrite(tmp_path / "a.zip", [spline, text])
    annotations = read_annotations(tmp_path / "a.zip")
    assert shapely.area(annotations.nuclei).tolist() == pytest.approx([400 * np.pi], rel=0.01)
    assert annotations.skipped_count == 1


def test_file_without_the_class_is_a_negative_example(tmp_path):
    negative = write_json(tmp_path / "a.geojson", [create_feature(SQUARES[0], "Lymphocyte")])
    positive = write_json(tmp_path / "b.geojson", [create_feature(SQUARES[0], "Tumor")])
    with open_labels(negative, 0.25, ["Tumor"]) as source:
        assert not read_ground_truth(negative, source, Box(0, 0, 30, 30)).labels.any()
    validate_classes((path, None, ["Tumor"]) for path in (negative, positive))
    with pytest.raises(ls.InputError, match="class Tumour; the files have Lymphocyte, Tumor"):
        validate_classes((path, None, ["Tumor", "Tumour"]) for path in (negative, positive))
