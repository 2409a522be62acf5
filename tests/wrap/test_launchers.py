"""For each launcher, a crash and a hang are diagnosed, and the result equals a fault-free run's."""

from pathlib import Path

import pytest
from harness import blame, free_port, old_python

FINISHED = "out finished with 17.50792694091797"


def find_location(script, marker):
    lines = (Path(__file__).parent / "scripts" / script).read_text().splitlines()
    line_number = next(index for index, line in enumerate(lines, 1) if line.endswith(marker))
    return f"{script}:{line_number}"


def get_locations(report):
    return [attempt["diagnosis"]["place"] for attempt in report["attempts"][:-1]]


ACCELERATE = """
    unset PET_STANDALONE
    cat > accelerate.yaml <<END
    compute_environment: LOCAL_MACHINE
    distributed_type: MULTI_GPU
    num_processes: 2
    main_process_port: {port}
    END
    accelerate launch --config_file accelerate.yaml job.py {args}
"""


@pytest.mark.parametrize(
    "script",
    [
        "torchrun job.py {args}; echo the script continues",
        ACCELERATE,
        "python job.py --spawn spawn {args}",
    ],
    ids=["torchrun", "accelerate", "mp.spawn"],
)
def test_crash_and_hang_are_diagnosed_and_recovered(wrap, workspace, script):
    run = wrap(script.format(args="--faults raise,mismatch", port=free_port()))
    report = run.finish()
    assert [cause for cause, _ in blame(report)] == ["user-error", "collective-mismatch", None]
    assert blame(report)[0][1] == [1]
    assert get_locations(report)[0] == find_location("job.py", "# the bug")
    assert (
        find_location("job.py", "# the mismatch") in report["attempts"][1]["diagnosis"]["summary"]
    )
    assert [attempt["resumed_step"] for attempt in report["attempts"]] == [None, 5, 10]
    assert f"[rank 0] {FINISHED}" in run.output
    assert run.output.count("the script continues") == script.count("the script continues")
    log = workspace.cli("logs", "--rank", 1, "--attempt", 2, check=True).stdout
    assert log.endswith(f"out starts after step 10\n{FINISHED}\n")


def test_lightning_and_hydra_resume_after_a_crash_and_a_stall(wrap):
    run = wrap("python with_hydra.py +faults=[raise,stall]", "--idle-timeout", 6)
    report = run.finish()
    assert blame(report) == [("user-error", [1]), ("rank-stalled", [1]), (None, [])]
    assert get_locations(report) == [
        find_location("with_hydra.py", marker) for marker in ("# the bug", "# the stall")
    ]
    assert [attempt["resumed_step"] for attempt in report["attempts"]] == [None, 4, 8]
    assert "finished at step 16" in run.output


def test_lightning_resumes_when_it_calls_fit_before_it_spawns(wrap):
    run = wrap("python with_hydra.py +faults=[raise] +strategy=ddp_spawn")
    report = run.finish()
    assert blame(report) == [("user-error", [1]), (None, [])]
    assert report["attempts"][1]["resumed_step"] == 4


def test_forked_processes_are_detected_as_ranks(wrap):
    run = wrap("python job.py --spawn fork --faults kill,exit")
    report = run.finish()
    assert blame(report) == [("killed", [1]), ("user-error", [1]), (None, [])]
    assert "exited with code 7" in run.output
    assert FINISHED in run.output


def test_spawned_rank_that_never_joins_the_rendezvous_is_blamed(wrap):
    run = wrap("python job.py --spawn fork --faults late", "--hang-timeout", 3)
    assert blame(run.finish()) == [("rank-stalled", [1]), (None, [])]


def test_ranks_that_a_shell_starts_and_reaps(wrap):
    run = wrap(f"""
        export MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} WORLD_SIZE=2
        for rank in 0 1; do
            RANK=$rank python job.py --faults segfault,exit > log-$rank 2>&1 &
        done
        wait
    """)
    report = run.finish()
    assert blame(report) == [("native-crash", [1]), ("user-error", [1]), (None, [])]
    assert FINISHED in (run.workspace.path / "log-1").read_text()


def test_old_python_with_torch_distributed_launch(wrap):
    launch = f"-m torch.distributed.launch --nproc_per_node 2 --master_port {free_port()}"
    run = wrap(f"unset PET_STANDALONE; {old_python()} {launch} job.py --faults kill")
    assert blame(run.finish()) == [("killed", [1]), (None, [])]
    assert "out starts after step 5" in run.output
    assert FINISHED in run.output


def test_two_nodes_restart_together(wrap, workspace):
    del workspace.env["PET_STANDALONE"]
    workspace.env |= {"LAUNCHPAD_SECRET": "a" * 32}
    rendezvous_options = ("--nodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    workspace.write("launch.sh", "torchrun --nproc_per_node 1 job.py --faults kill")
    workspace.write("launchpad.yaml", "local_ranks_filter: [0]")  # which hides neither rank
    leader, second_node = (
        workspace.start(
            "wrap", *rendezvous_options, "--node-rank", node_rank, "--", "bash", "launch.sh"
        )
        for node_rank in (0, 1)
    )
    assert blame(leader.finish()) == [("killed", [1]), (None, [])]
    assert second_node.process.wait(60) == 0
    assert f"[rank 1] {FINISHED}" in second_node.output
