"""Stored keys do not depend on Python names."""

import json
from dataclasses import dataclass
from typing import Annotated, NamedTuple, get_args, get_type_hints

import pytest

from launchpad.checkpoints.history.training_calls import TrainingCall
from launchpad.checkpoints.resume.failure_point import FailurePoint
from launchpad.checkpoints.storage.backup_store import Backup
from launchpad.checkpoints.storage.preserved_files import PreservedFile
from launchpad.code_snapshot.git import GitState
from launchpad.diagnosis.result import Diagnosis
from launchpad.job_environment import RunResult, TerminationNotice
from launchpad.policy.failure import Failure
from launchpad.preflight.capabilities import Capability
from launchpad.preflight.facts.gpus import Gpu
from launchpad.preflight.facts.python import ScriptInfo
from launchpad.record.log_index import LogChunk
from launchpad.schedulers.slurm.client import JobInfo
from launchpad.serialization import Key, decode_record, encode_record
from launchpad.supervisor.agent.launchers.wrapped.python_process import RankIdentity
from launchpad.supervisor.agent.node_info import NodeInfo
from launchpad.supervisor.agent.worker_group import Entrypoint
from launchpad.supervisor.runtime.signals import StopRequest
from launchpad.watchdog.memory_monitor import MemoryWarning
from launchpad.watchdog.observations import GpuLoad

# Files or other processes hold these keys. A key may be added, but never changed or removed.
STORED_KEYS = {
    Failure: (
        "cause place ranks trained progressed guessed resumed_from exit_code host failed_path "
        "lost_nodes unkillable rerun_objection next_resume_method"
    ),
    TrainingCall: "framework folder site loops ordinal searching finished_at_step",
    FailurePoint: "attempt cause step is_external stack is_exception skip_count",
    PreservedFile: "path kind size mtime_ns copy_path link_path symlink_target",
    Backup: "path stamp link round inode",
    GitState: "git_commit git_dirty",
    Diagnosis: (
        "cause ranks confidence summary evidence fix host place traceback explanation "
        "notes followers waiting_rank exit_code failed_path"
    ),
    Capability: "id status description reason",
    Gpu: (
        "index error name uuid pci_address capability total_bytes used_bytes "
        "processes exclusive prohibited uncorrected_errors needs_reset "
        "recovery_action remapping_failed mig_instances p2p_peers nvlink_peers "
        "nvlink_mb_per_s pcie_generation pcie_width"
    ),
    ScriptInfo: "fault detail verified text doubtful",
    LogChunk: "next_offset data source marker missing_bytes",
    JobInfo: (
        "state reason restarts is_batch may_requeue started ends was_preempted "
        "partition hosts excluded exit_code"
    ),
    TerminationNotice: "cause evidence seconds_left",
    RunResult: "state reason exit_code cause avoid_hosts screen",
    Entrypoint: "program passed signatures concurrent_signatures",
    NodeInfo: ("node host address incarnation ranks uses_gpus description refusal predecessor"),
    StopRequest: "number notice by_command",
    RankIdentity: "is_rank rank world_size meeting ranks_per_node",
    MemoryWarning: "topic ranks text",
    GpuLoad: "percent used_bytes total_bytes",
}


class Point(NamedTuple):
    column: Annotated[int, Key("x")]


@dataclass(frozen=True)
class Shape:
    name: Annotated[str, Key("label")]
    sizes: Annotated[tuple[int, ...] | None, Key("lengths")] = ()
    origin: Annotated[Point | None, Key("at")] = None
    cached_area: int = 0


@pytest.mark.parametrize("record_type", STORED_KEYS, ids=lambda record_type: record_type.__name__)
def test_record_keeps_its_stored_keys(record_type):
    annotations = get_type_hints(record_type, include_extras=True).values()
    keys = [item for hint in annotations for item in get_args(hint) if isinstance(item, Key)]
    assert sorted(keys) == sorted(STORED_KEYS[record_type].split())


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        (Shape("a", (1, 2), Point(3)), {"label": "a", "lengths": [1, 2], "at": {"x": 3}}),
        (Shape("a", None), {"label": "a", "lengths": None, "at": None}),
    ],
)
def test_round_trip_uses_keys_and_restores_types(shape, values):
    assert encode_record(shape) == values
    decoded = decode_record(Shape, json.loads(json.dumps(values)))
    assert decoded == shape and type(decoded.origin) is type(shape.origin)


def test_unknown_keys_are_ignored_and_missing_keys_get_defaults():
    values = {"label": "a", "name": "b", "cached_area": 1, "at": {"x": 3, "y": 4}}
    assert decode_record(Shape, values) == Shape("a", (), Point(3))


def test_missing_required_key_raises():
    with pytest.raises(TypeError, match="name"):
        decode_record(Shape, {"name": "a"})


def test_record_without_keys_is_not_encoded_as_an_empty_object():
    with pytest.raises(TypeError, match="no field annotated with a Key"):
        encode_record(object())
