"""The `JobSpec` model. Each field of `Options` is a flag and a key of launchpad.yaml."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from launchpad.spec import values


class TorchrunOptions(BaseModel):
    """torchrun's flags, which also read from PET_* variables."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    nproc_per_node: values.RankCount | None = Field(
        None, description="Ranks per node: a number, gpu, xpu, cpu or auto. Default: --gpus, or 1."
    )
    max_restarts: int = Field(
        3, ge=0, description="Restarts allowed without a new checkpoint. Default: 3."
    )
    shutdown_timeout: values.Duration = Field(
        30, description="Time for ranks to exit before they are killed. Default: 30s."
    )
    module: bool = Field(False, description="Run SCRIPT as `python -m` does (also -m).")
    no_python: bool = Field(False, description="Execute SCRIPT directly, without Python.")
    run_path: bool = False
    standalone: bool = False
    node_rank: int = Field(0, ge=0)
    master_addr: str = "127.0.0.1"
    master_port: values.Port | None = None
    local_addr: str | None = None
    rdzv_backend: str = "static"
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_conf: str | None = None
    monitor_interval: float | None = None
    exit_barrier_timeout: float | None = None
    start_method: Literal["spawn", "fork", "forkserver"] | None = None
    event_log_handler: str | None = None
    role: str | None = None
    log_dir: values.UserPath | None = None
    redirects: values.StreamChoice = "0"
    tee: values.StreamChoice = "0"
    log_line_prefix_template: str | None = None
    local_ranks_filter: values.Ranks = ()
    duplicate_stdout_filters: str | None = None
    duplicate_stderr_filters: str | None = None
    logs_specs: str | None = None
    numa_binding: str | None = None
    signals_to_handle: values.SignalNames = ()
    virtual_local_rank: bool = False


class Options(TorchrunOptions):
    gpus: values.GpuCount | None = Field(
        None, description="GPUs on each node, with one rank each: a number, or all."
    )
    nodes: values.NodeCount = Field(1, description="Number of nodes (also --nnodes).")
    python: str | None = Field(
        None, description="The job's Python. Default: that of the active environment."
    )
    pass_local_rank: bool = Field(
        False, description="Give the script its local rank, as torch.distributed.launch does."
    )
    run_dir: values.UserPath | None = Field(
        None, description="Parent of the run directory. Default: ./.launchpad."
    )
    detach: bool = Field(False, description="Run in the background, and print the run's id.")
    hang_timeout: values.Duration | None = Field(
        None, description="Restart after this long without progress. Default: analyze each stall."
    )
    idle_timeout: values.Duration = Field(
        120, description="Minimum idle time before a stall is a suspected hang. Default: 2m."
    )
    ram_per_rank: values.Size | None = Field(
        None, description="Host RAM that one rank needs, checked before the start."
    )
    skip_checks: values.Names = Field(
        (), description="Comma-separated ids of the checks to skip, or all."
    )
    resume_with: values.ResumeArguments = Field(
        (), description="Arguments that make the script resume: '--resume {checkpoint}'."
    )
    checkpoint_dir: values.UserPath | None = Field(
        None, description="The script's checkpoint directory. Default: detect from its saves."
    )
    restart_from_scratch: bool = Field(
        False, description="Restart a script that cannot resume, though it overwrites its saves."
    )
    save_signal: values.SignalName | None = Field(
        None, description="The signal on which the script saves a checkpoint."
    )
    extra_causes: values.UserPath | None = Field(
        None, description="A file of additional failure causes."
    )
    notify: values.SecretUrls = Field(
        (),
        title="URL",
        repr=False,
        description="An apprise URL to notify of failures, hangs and the end, or none. Repeatable.",
    )
    metrics_port: values.Port | None = Field(
        None, title="PORT", description="Port for Prometheus metrics; 0 selects a free port."
    )
    metrics_host: str = Field(
        "127.0.0.1", title="ADDRESS", description="Metrics bind address. Default: 127.0.0.1."
    )
    standby: bool = Field(True, description="Do not prestart standby ranks for the next restart.")
    code_snapshot: bool = Field(
        True, description="Let restarts run the working tree's current code."
    )
    atomic_saves: bool = Field(True, description="Let saves write in place.")
    auto_resume: bool = Field(True, description="Pass no checkpoint to the script automatically.")
    observe_only: bool = Field(
        False, description="Monitor and diagnose, but never kill, patch or restart."
    )
    wrap: bool = Field(
        False, description="SCRIPT is a command that starts its own ranks (only before SCRIPT)."
    )
    rerun: bool = Field(
        False, description="Run a wrapped command again even if it launched several jobs."
    )


class JobSpec(Options):
    script: str
    args: tuple[str, ...] = ()
    profile: str | None = None  # `resume` reads unrecorded values from this profile
    cwd: Path = Field(default_factory=Path.cwd)
