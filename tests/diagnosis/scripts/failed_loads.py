"""Loads a truncated file with each loader, and prints the `failed_path` found for each."""

import json
import os
import pickle
import sys
import types

import fsspec
import numpy
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from launchpad.probe.exception_details import collect_exception_details

os.chdir(sys.argv[1])
STATE = {"weight": torch.ones(1000)}
torch.save(STATE, "shard.pt")
safetensors.torch.save_file(STATE, "shard.safetensors")
numpy.save("shard.npy", numpy.ones(1000))
numpy.savez("shard.npz", numpy.ones(1000))
with open("shard.pkl", "wb") as output_file:
    pickle.dump(list(range(5000)), output_file)
dcp.save(STATE, checkpoint_id="sharded")
for name in [*filter(os.path.isfile, os.listdir()), "sharded/__0_0.distcp"]:
    os.truncate(name, 2000)


def load_torch_path():
    torch.load("shard.pt")


def load_torch_file_object():
    with open("shard.pt", "rb") as file:
        torch.load(file)


def load_torch_fsspec_file():
    with fsspec.filesystem("file").open("shard.pt", "rb") as file:
        torch.load(file)


def load_with_chained_exception():
    try:
        torch.load("shard.pt")
    except Exception as error:
        raise ValueError("bad input") from error


def load_safetensors_file():
    safetensors.torch.load_file("shard.safetensors")


def load_safetensors_lazily():
    args = types.SimpleNamespace(weights="shard.safetensors")
    safetensors.safe_open(args.weights, framework="pt")


def load_npy():
    numpy.load("shard.npy")


def load_npz():
    numpy.load("shard.npz")


def load_pickle():
    with open("shard.pkl", "rb") as file:
        pickle.load(file)


def load_dcp_by_id():
    dcp.load(STATE, checkpoint_id="sharded")


def load_dcp_by_reader():
    dcp.load(STATE, storage_reader=dcp.FileSystemReader("sharded"))


def load_nothing():
    with open("shard.pkl", "rb") as file:
        raise ValueError(file.name)


failed_paths = {}
for name, function in list(globals().items()):
    if name.startswith("load_"):
        try:
            function()
        except BaseException as error:  # dcp's CheckpointException is not an Exception
            failed_paths[name] = collect_exception_details(error).get("failed_path")
print(json.dumps(failed_paths))
