"""A complete checkpoint of each format is valid, and a truncated one is corrupt."""

import io
import json
import os
import pickle
import shutil
import warnings

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from launchpad.checkpoints.formats import directory_scan, layouts
from launchpad.checkpoints.formats.file_validation import (
    CorruptCheckpointError,
    check_file,
    read_state_summary,
)
from launchpad.probe.checkpointing import names
from launchpad.probe.checkpointing.contents import classify_contents

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.complex64]


def create_state(step=5):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}


def create_edge_case_state():
    """Many element sizes, shared and empty storages, and a complete zip inside a tensor."""
    inner = io.BytesIO()
    torch.save(create_state(), inner)
    tensors = [torch.ones(7, dtype=dtype) for dtype in DTYPES]
    as_tensor = torch.frombuffer(bytearray(inner.getvalue()), dtype=torch.uint8)
    return {"storage": "a key", "zip": as_tensor, "x": [*tensors, tensors[0][2:], torch.ones(0)]}


def create_legacy_writer(protocol):
    options = {"_use_new_zipfile_serialization": False, "pickle_protocol": protocol}
    return lambda path: torch.save(create_edge_case_state(), path, **options)


WRITERS = {
    "zip.pt": lambda path: torch.save(create_edge_case_state(), path),
    "lightning.ckpt": lambda path: torch.save(create_state(), path),
    "legacy.pth": create_legacy_writer(2),
    "legacy4.bin": create_legacy_writer(4),
    "model.safetensors": lambda path: safetensors.torch.save_file(create_state()["model"], path),
    "arrays.npz": lambda path: numpy.savez(path, a=numpy.ones(9)),
    "plain.pkl": lambda path: path.write_bytes(pickle.dumps({"text": "a.b." * 50})),
    "state.json": lambda path: path.write_text(json.dumps({"log": [{"loss": 1}] * 9})),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for name, write in WRITERS.items():
        write(directory / name)
    return directory


@pytest.mark.parametrize("name", WRITERS)
@given(data=st.data())
def test_complete_file_is_valid_and_any_truncation_is_corrupt(files, name, data):
    contents = (files / name).read_bytes()
    check_file(str(files / name))
    truncated = files / f"cut-{name}"
    ends = st.sampled_from([1, 2, 15, 21, 22, 23])
    length = data.draw(
        st.integers(0, len(contents) - 1) | ends | ends.map(lambda n: len(contents) - n)
    )
    truncated.write_bytes(contents[:length])
    with pytest.raises(CorruptCheckpointError):
        check_file(str(truncated))


def test_truncation_that_exposes_a_zip_inside_a_tensor_is_corrupt(files, tmp_path):
    contents = (files / "zip.pt").read_bytes()
    (tmp_path / "cut.pt").write_bytes(contents[: contents.index(b"PK\x05\x06") + 22])
    with pytest.raises(CorruptCheckpointError):
        check_file(str(tmp_path / "cut.pt"))


@pytest.mark.parametrize("name", WRITERS)
@given(data=st.data())
def test_modified_bytes_raise_only_corrupt_checkpoint_error(files, name, data):
    corrupt = bytearray((files / name).read_bytes())
    for _ in range(data.draw(st.integers(1, 4))):
        corrupt[data.draw(st.integers(-200, 200)) % len(corrupt)] = data.draw(st.integers(0, 255))
    (files / f"bad-{name}").write_bytes(corrupt)
    read_state_summary(str(files / f"bad-{name}"))
    try:
        check_file(str(files / f"bad-{name}"))
    except CorruptCheckpointError as error:
        assert str(error).startswith(("is ", "cannot be read"))


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Marker(), tmp_path / "a.pt")
    torch.save(Marker(), tmp_path / "b.pt", _use_new_zipfile_serialization=False)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marker()))
    (tmp_path / "__0_0.distcp").touch()
    layouts.check_path(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def save_distributed(directory):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(create_state(), storage_writer=dcp.FileSystemWriter(directory, thread_count=2))


LAYOUTS = {
    "dcp": [],
    "checkpoint-5": [
        *("model-1-of-2.safetensors", "model-2-of-2.safetensors", "model.safetensors.index.json"),
        *("optimizer.pt", "rng_state_0.pth", "rng_state_1.pth", "trainer_state.json"),
    ],
    "accelerate": ["model.safetensors", "random_states_0.pkl", "random_states_1.pkl"],
    "global_step5": [
        "mp_rank_00_model_states.pt",
        *(f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(2)),
    ],
    "zero3": [
        f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
        for rank in range(2)
        for kind in ("model", "optim")
    ],
    "iter_0000005": [
        f"mp_rank_0{tensor}_00{pipeline}/{name}"
        for tensor in range(2)
        for pipeline in range(2)
        for name in ("model_optim_rng.pt", "distrib_optim.pt")
    ],
    "iter_0000006": ["common.pt", "metadata.json"],
}


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("directories")
    for layout, file_names in LAYOUTS.items():
        if layout in ("dcp", "iter_0000006"):
            save_distributed(root / layout)
        for file in file_names:
            path = root / layout / file
            path.parent.mkdir(parents=True, exist_ok=True)
            if file.endswith(".json"):
                path.write_text(json.dumps({"weight_map": dict(enumerate(file_names[:2]))}))
            else:
                WRITERS["model.safetensors" if "safetensors" in file else "lightning.ckpt"](path)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=60)
@given(data=st.data())
def test_directory_with_a_truncated_or_missing_file_is_corrupt(directories, layout, data):
    layouts.check_path(str(directories / layout), rank_count=2)
    copy = directories / "copy" / layout
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(directories / layout, copy)
    file = data.draw(st.sampled_from(sorted(names.list_files(str(copy)))))
    if data.draw(st.booleans()):
        os.remove(file)
    else:
        os.truncate(file, data.draw(st.integers(0, os.path.getsize(file) - 1)))
    with pytest.raises(CorruptCheckpointError):
        layouts.check_path(str(copy), rank_count=2)


def test_megatron_directory_is_valid_only_once_the_tracker_lists_it(directories, tmp_path):
    directory = shutil.copytree(directories / "iter_0000005", tmp_path / "iter_0000005")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("4")
    with pytest.raises(CorruptCheckpointError, match="later than"):
        layouts.check_path(str(directory))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5\r\n")
    layouts.check_path(str(directory))


def test_shard_overwritten_after_the_metadata_is_corrupt(directories, tmp_path):
    directory = shutil.copytree(directories / "dcp", tmp_path / "dcp")
    later = (directory / ".metadata").stat().st_mtime + 60
    os.utime(directory / "__0_0.distcp", (later, later))
    with pytest.raises(CorruptCheckpointError, match="later save"):
        layouts.check_path(str(directory))


def test_scan_orders_by_step_regardless_of_mtime_and_loss(tmp_path):
    order = [
        "epoch=1-step=100-loss=0.1.ckpt",
        "epoch=1-step=90-loss=0.2.ckpt",
        "epoch=0-step=9-loss=0.9.ckpt",
    ]
    for age, name in enumerate([*order, "best.ckpt", "x.ckpt.tmp", "train.log", "data_cache.pt"]):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (age, age))
    assert [
        os.path.basename(candidate.path)
        for candidate in directory_scan.list_candidates(str(tmp_path))
    ] == order


@pytest.mark.parametrize(
    ("steps", "problem"), [([5, 10], "different steps"), ([5, None, 5], "rank 1")]
)
def test_scan_needs_each_ranks_file_from_the_same_save(tmp_path, steps, problem):
    for rank, step in enumerate(steps):
        if step:
            torch.save(create_state(step), tmp_path / f"ckpt_rank{rank}.pt")
    (candidate,) = directory_scan.list_candidates(str(tmp_path))
    with pytest.raises(CorruptCheckpointError, match=problem):
        directory_scan.validate_candidate(candidate, None, len(steps))


@pytest.mark.parametrize("step", [0, 255, 256, 70_000])
def test_step_is_read_from_a_zip(tmp_path, step):
    torch.save(create_state(step), tmp_path / "a.pt")
    assert read_state_summary(str(tmp_path / "a.pt")) == (True, step)


WEIGHTS = create_state()["model"]
FULL = ["optimizer", "progress", "weights"]


@pytest.mark.parametrize(
    ("name", "saved", "holds", "position"),
    [
        ("a.pt", create_state(), FULL, [None, None, 5]),
        (
            "a.pt",
            {**create_state(), "step": numpy.int64(7), "args": {"epoch": 9}},
            FULL,
            [None, None, 7],
        ),
        ("a.pt", {"MODEL_STATE": WEIGHTS, "EPOCHS_RUN": 3}, FULL[1:], [None, 3, None]),
        (
            "a.pt",
            {"meta": {"iter": torch.tensor(4)}, "state_dict": WEIGHTS},
            FULL[1:],
            [None, None, 4],
        ),
        ("a.pt", (WEIGHTS, create_state()["optimizer"]), ["optimizer", "weights"], [None] * 3),
        (
            "a.pt",
            {**{f"{n}.weight": torch.ones(1) for n in range(999)}, "step": 2},
            FULL[1:],
            [None, None, 2],
        ),
        ("a.pt", WEIGHTS, ["weights"], [None] * 3),
        ("a.pt", torch.nn.Linear(1, 1), ["weights"], [None] * 3),
        ("rng_0.pt", torch.get_rng_state(), ["extra"], [None] * 3),
        ("a.pt", {"input_ids": torch.ones(3), "labels": torch.ones(3)}, [], [None] * 3),
        ("a.pt", [torch.ones(3)] * 9, [], [None] * 3),
        ("features.pt", {"weights": torch.ones(3), "epoch": 1}, [], [None, 1, None]),
    ],
)
def test_training_state_is_distinguished_from_weights_and_data(name, saved, holds, position):
    contents = classify_contents(saved, name)
    assert (contents["holds"], contents["position"]) == (holds, position)
