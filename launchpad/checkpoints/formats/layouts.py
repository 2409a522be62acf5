"""Checks that a checkpoint directory has every file that its library's layout requires."""

import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from launchpad.checkpoints.formats.file_validation import (
    MAX_PARSED_BYTES,
    CorruptCheckpointError,
    check_file,
)
from launchpad.checkpoints.formats.pickle_literals import iterate_literals
from launchpad.probe.checkpointing import names

_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"


def detect_layout(directory: str) -> str | None:
    """Return the name of the library that wrote `directory`, even if the save is incomplete."""
    try:
        entries = os.listdir(directory)
    except OSError:
        return None
    if "metadata.json" in entries and re.fullmatch(r"iter_\d+", os.path.basename(directory)):
        return "megatron"
    for layout, pattern in (
        ("transformers", r"trainer_state\.json|rng_state(_\d+)?\.pth"),
        ("accelerate", r"random_states_\d+\.pkl|optimizer\.bin"),
        ("deepspeed", r".*mp_rank_\d+_(model|optim)_states\.pt"),
        ("megatron", r"mp_rank_\d+(_\d+)*|common\.pt"),
        ("dcp", r".*\.distcp|\.metadata"),
    ):
        if any(re.fullmatch(pattern, entry) for entry in entries):
            return layout
    has_trainer_name = re.fullmatch(r"checkpoint-\d+", os.path.basename(directory))
    return "transformers" if has_trainer_name and "config.json" in entries else None


def check_path(
    path: str, rank_count: int | None = None, reported_files: set[str] | None = None
) -> None:
    """Raise CorruptCheckpointError unless the file or directory at `path` is complete.

    `rank_count` is the number of ranks that took part in the save, if known.
    `reported_files` lists the files of a save that the library itself reported as complete.
    """
    if not os.path.isdir(path):
        check_file(path)
        return
    layout = detect_layout(path) if reported_files is None else None
    files = (
        names.list_files(path)
        if reported_files is None
        else [f for f in reported_files if names.is_within(f, path)]
    )
    if not files:
        raise CorruptCheckpointError("is empty")
    if layout:
        _LAYOUT_CHECKS[layout](Path(path), rank_count)
    for file in files:
        is_indexed = file.endswith((".distcp", ".metadata"))
        if file.endswith((*names.TENSOR_SUFFIXES, ".json")) and not is_indexed:
            _check_contained_file(Path(path), Path(file))
    for directory in {
        Path(file).parent for file in files if file.endswith((".distcp", ".metadata"))
    }:
        _check_dcp_shards(directory)
    for index in (Path(file) for file in files if file.endswith(".index.json")):
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            _require_files(index.parent, *shards)


def _check_contained_file(directory: Path, file: Path) -> None:
    try:
        check_file(str(file))
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(
            f"has a file that {error}: {file.relative_to(directory)}"
        ) from None


def _require_files(directory: Path, *file_names: str) -> None:
    for file_name in file_names:
        if not (directory / file_name).exists():
            raise CorruptCheckpointError(f"lacks {file_name}")


def _require_match(directory: Path, description: str, pattern: str) -> None:
    if not any(re.fullmatch(pattern, entry) for entry in os.listdir(directory)):
        raise CorruptCheckpointError(f"lacks {description}")


def _extract_indexes(entries: Iterable[str], pattern: str) -> list[tuple[int, ...]]:
    matches = (re.fullmatch(pattern, entry) for entry in entries)
    return [tuple(int(n) for n in match.groups() if n is not None) for match in matches if match]


def _require_each_rank(directory: Path, template: str, rank_count: int | None) -> None:
    present_ranks = _extract_indexes(
        os.listdir(directory), re.escape(template).replace(r"\{\}", r"(\d{1,6})")
    )
    expected_count = rank_count or max((rank for rank, *_ in present_ranks), default=0) + 1
    _require_files(directory, *(template.format(rank) for rank in range(expected_count)))


def _require_full_grid(description: str, coordinates: list[tuple[int, ...]]) -> None:
    """Require a shard at every combination of indexes, such as tensor and pipeline rank."""
    expected_count = 1
    for axis in zip(*coordinates, strict=False):
        expected_count *= max(axis) + 1
    if len(set(coordinates)) < expected_count and coordinates:
        raise CorruptCheckpointError(
            f"has {len(set(coordinates))} of its {expected_count} {description}"
        )


def _check_transformers(directory: Path, rank_count: int | None) -> None:
    _require_files(directory, "trainer_state.json")
    sharded = r"global_step\d+|pytorch_model_fsdp.*"
    _require_match(
        directory, "the weights", rf"\D*model\.(safetensors|bin)(\.index\.json)?|{sharded}"
    )
    entries = os.listdir(directory)
    if any(entry.startswith(("optimizer", "rng_state", "scheduler")) for entry in entries):
        _require_match(directory, "the optimizer", r".*optimizer.*|global_step\d+")
        if "rng_state.pth" not in entries:
            _require_each_rank(directory, "rng_state_{}.pth", rank_count)


def _check_accelerate(directory: Path, rank_count: int | None) -> None:
    _require_match(directory, "the weights", r".*model.*")
    _require_each_rank(directory, "random_states_{}.pkl", rank_count)


def _check_deepspeed(directory: Path, rank_count: int | None) -> None:
    entries = os.listdir(directory)
    _require_match(directory, "the model's states", r".*mp_rank_\d+_model_states\.pt")
    prefix = r"(?:bf16_)?zero_pp_rank_(\d+)_"
    model_shards = _extract_indexes(entries, rf"(?:{prefix})?mp_rank_(\d+)_model_states\.pt")
    optimizer_shards = _extract_indexes(entries, rf"{prefix}mp_rank_(\d+)_optim_states\.pt")
    _require_full_grid("model shards", model_shards)
    _require_full_grid("optimizer shards", optimizer_shards)
    if optimizer_shards and len(optimizer_shards) < max(rank_count or 0, len(model_shards)):
        raise CorruptCheckpointError(f"has optimizer shards of only {len(optimizer_shards)} ranks")
    if any(len(coordinate) == 2 for coordinate in model_shards) and set(model_shards) != set(
        optimizer_shards
    ):
        # ZeRO stage 3 writes both shards for each rank.
        raise CorruptCheckpointError("lacks a rank's model or optimizer shard")


def _check_megatron(directory: Path, rank_count: int | None) -> None:
    entries = os.listdir(directory)
    if "common.pt" in entries or "metadata.json" in entries:
        _require_files(directory, "common.pt", "metadata.json")
    shards = [entry for entry in entries if re.fullmatch(r"mp_rank_\d+(_\d+)*", entry)]
    _require_full_grid("shards", [tuple(names.extract_numbers(shard)) for shard in shards])
    _require_files(directory, *(f"{shard}/model_optim_rng.pt" for shard in shards))
    if any((directory / shard / "distrib_optim.pt").exists() for shard in shards):
        _require_files(directory, *(f"{shard}/distrib_optim.pt" for shard in shards))
    # The directory does not record the shard count. The tracker file is written after all shards.
    tracker = directory.parent / _MEGATRON_TRACKER
    if (iteration := re.fullmatch(r"iter_(\d+)", directory.name)) and tracker.is_file():
        tracked = names.extract_numbers(tracker.read_bytes()[:64].decode("ascii", "replace"))
        if tracked and tracked[0] < int(iteration[1]):
            raise CorruptCheckpointError(f"is later than the iteration in {_MEGATRON_TRACKER}")


def _check_dcp_shards(directory: Path) -> None:
    """A shard is a concatenation of zips, so only the metadata reveals its truncation."""
    indexes = [*directory.glob("__*.metadata")] or [directory / ".metadata"]
    for index in indexes:
        _require_files(directory, index.name)
        written_at = index.stat().st_mtime_ns
        for shard, expected_size in _read_shard_sizes(index).items():
            _require_files(directory, shard)
            status = (directory / shard).stat()
            if status.st_size < expected_size:
                raise CorruptCheckpointError(f"has a file that is truncated: {shard}")
            if _was_rewritten(directory / shard, written_at):
                raise CorruptCheckpointError(f"has a file from a later save: {shard}")


def _was_rewritten(shard: Path, index_written_at: int) -> bool:
    """Overwriting a shard leaves its directory's mtime unchanged; copying one in does not."""
    return shard.parent.stat().st_mtime_ns < index_written_at + 10**9 < shard.stat().st_mtime_ns


def _read_shard_sizes(index: Path) -> dict[str, int]:
    """Return the minimum size of each shard that the DCP metadata file `index` lists."""
    sizes: dict[str, int] = {}
    if index.stat().st_size > MAX_PARSED_BYTES:
        _check_contained_file(index.parent, index)
        return sizes
    try:
        items = list(iterate_literals(io.BytesIO(index.read_bytes())))
    except ValueError:
        raise CorruptCheckpointError(
            f"has a file that is truncated or corrupt: {index.name}"
        ) from None
    for position in range(len(items) - 5):
        if items[position : position + 5 : 2] == ["relative_path", "offset", "length"]:
            shard, offset, length = items[position + 1 : position + 6 : 2]
            if isinstance(shard, str) and isinstance(offset, int) and isinstance(length, int):
                sizes[shard] = max(sizes.get(shard, 0), offset + length)
    return sizes


_LAYOUT_CHECKS: dict[str, Callable[[Path, int | None], None]] = {
    "transformers": _check_transformers,
    "accelerate": _check_accelerate,
    "deepspeed": _check_deepspeed,
    "megatron": _check_megatron,
    "dcp": lambda directory, _: _require_match(directory, ".metadata", r".*\.metadata"),
}
