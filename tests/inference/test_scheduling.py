"""Batches of tiles and worker threads, tested on the CPU."""

import threading
import weakref

import numpy as np
import pytest
import tifffile

import lymphoseg as ls
from lymphoseg.inference.predictor import Predictor
from lymphoseg.models import devices
from lymphoseg.pipelines.segment import _Segmenter


def test_batched_tiles_give_the_same_labels(sample):
    model = ls.load_model()
    predictor = Predictor(model, "float32")
    pixels = sample[:100, :128]

    def compute_labels():
        return predictor(pixels, 0.5, model.thresholds.probability, 128).decode(model.thresholds)[0]

    expected = compute_labels()
    predictor.runner.batch_pixel_count = 2**22
    assert [len(batch) for batch in predictor._create_batches((200, 256), 128)] == [4]
    assert expected.max() > 10
    assert ls.evaluate(expected, compute_labels(), match_iou=0.95)["f1"] == 1


@pytest.mark.parametrize(("core_count", "worker_count"), [(1, 1), (6, 6), (64, 8)])
def test_workers_scale_with_cores_and_read_ahead_is_bounded(monkeypatch, core_count, worker_count):
    monkeypatch.setenv("OMP_NUM_THREADS", str(core_count))
    barrier = threading.Barrier(worker_count, timeout=30)
    submitted = []

    def generate_items():
        for index in range(3 * worker_count):
            submitted.append(index)
            yield index

    def process_item(index):
        barrier.wait()
        return index, devices.get_thread_count()

    results = devices.map_threaded(process_item, generate_items())
    first = next(results)
    assert len(submitted) <= worker_count + 1
    assert [first, *results] == [(index, core_count // worker_count) for index in range(3 * worker_count)]


def test_threads_do_not_change_int8_labels(sample, monkeypatch):
    labels = []
    for thread_count in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        labels.append(ls.segment(sample[:128, :128], 0.5, tile=128, precision="int8").labels)
    np.testing.assert_array_equal(*labels)


def test_unavailable_device_is_rejected(sample, monkeypatch):
    monkeypatch.setenv("LYMPHOSEG_DEVICE", "tpu")
    with pytest.raises(ls.InputError, match=r"LYMPHOSEG_DEVICE is 'tpu'; use one of .*cpu"):
        ls.segment(sample, 0.5)


def test_threads_do_not_change_a_slides_files(sample, write_slide, tmp_path, monkeypatch):
    slide = write_slide(tmp_path / "slide.tif", sample[:200, :200], 0.5)
    for thread_count in ("1", "5"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        ls.segment_files(slide, tmp_path / thread_count, tile=128)
    for name in ("slide.geojson", "slide.nuclei.csv", "slide.overlay.png"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "5" / name).read_bytes()


def test_concurrent_fields_give_the_same_files_and_fail_alone(sample, tmp_path, monkeypatch):
    (tmp_path / "fields").mkdir()
    for index in range(5):
        tifffile.imwrite(tmp_path / "fields" / f"{index}.tif", sample[:64, 40 * index : 40 * index + 80])
    (tmp_path / "fields" / "2.tif").write_bytes(b"no image")
    contents = []
    for thread_count in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        with pytest.raises(ls.InputError, match=r"^[^\n]*2\.tif[^\n]*$"):
            ls.segment_files(tmp_path / "fields", tmp_path / thread_count, 0.5)
        contents.append({path.name: path.read_bytes() for path in (tmp_path / thread_count).glob("*.csv")})
    assert len(contents[0]) == 5
    assert contents[0] == contents[1]


def test_large_field_is_released_before_the_next_is_segmented(field, tmp_path, monkeypatch):
    second_field = tmp_path / "second.tif"
    second_field.write_bytes(field.read_bytes())
    segment_field = _Segmenter.segment_field
    references = []

    def record_field(segmenter, sample):
        assert all(reference() is None for reference in references)
        result = segment_field(segmenter, sample)
        references.append(weakref.ref(result.nuclei))
        return result

    monkeypatch.setattr("lymphoseg.pipelines.segment._MAX_CONCURRENT_FILE_BYTES", 0)
    monkeypatch.setattr(_Segmenter, "segment_field", record_field)
    ls.segment_files([field, second_field], tmp_path / "out")
    assert len(references) == 2
