"""The probe names the file that each common loader was reading."""

import json
import subprocess
import sys
from pathlib import Path


def test_failed_path_is_found_for_each_loader(tmp_path):
    script = Path(__file__).parent / "scripts" / "failed_loads.py"
    output = subprocess.check_output([sys.executable, script, tmp_path])
    expected_names = {
        "load_torch_path": "shard.pt",
        "load_torch_file_object": "shard.pt",
        "load_torch_fsspec_file": "shard.pt",
        "load_with_chained_exception": "shard.pt",
        "load_safetensors_file": "shard.safetensors",
        "load_safetensors_lazily": "shard.safetensors",
        "load_npy": "shard.npy",
        "load_npz": "shard.npz",
        "load_pickle": "shard.pkl",
        "load_dcp_by_id": "sharded",
        "load_dcp_by_reader": "sharded",
        "load_nothing": None,
    }
    assert json.loads(output) == {
        loader: name and str(tmp_path / name) for loader, name in expected_names.items()
    }
