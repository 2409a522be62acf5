"""Uses each private interface whose change would not fail a hook's installation.

Prints a JSON object with the traceback of each check, or null. Arguments select checks by prefix.
"""

import argparse
import gc
import importlib
import inspect
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from importlib.machinery import ModuleSpec
from unittest import mock


def check_python_import_of_a_new_module_calls_find_and_load():
    machinery = importlib._bootstrap
    with mock.patch.object(machinery, "_find_and_load", wraps=machinery._find_and_load) as spy:
        import colorsys  # noqa: F401
    assert spy.call_args[0][0] == "colorsys"


def check_python_import_of_a_loaded_module_reads_initializing():
    reads = []
    spec = sys.modules["json"].__spec__
    spec.__class__ = type("Spec", (ModuleSpec,), {"_initializing": property(reads.append)})
    __import__("json")
    spec.__class__ = ModuleSpec
    assert reads


def check_python_fork_exec_takes_the_environment_sixth():
    import _posixsubprocess
    from multiprocessing import util

    with mock.patch.object(_posixsubprocess, "fork_exec") as spy:
        util.spawnv_passfds("/bin/true", ["true"], [])
    command, paths, _, _, cwd, environment = spy.call_args[0][:6]
    assert (command, os.fsdecode(paths[0]), cwd, environment) == (["true"], "/bin/true", None, None)


def check_python_subprocess_sets_returncode_in_handle_exitstatus():
    child = subprocess.Popen(["false"])
    with mock.patch.object(child, "_handle_exitstatus", wraps=child._handle_exitstatus) as spy:
        assert child.wait() == 1
    assert spy.call_count == 1


def exit_with_parent_check(parent_pid):
    sys.exit(7 if multiprocessing.current_process()._parent_pid == parent_pid else 1)


def check_python_every_start_method_shares_terminate_and_poll():
    from multiprocessing import popen_fork, popen_forkserver

    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        child = context.Process(target=exit_with_parent_check, args=(os.getpid(),))
        child.start()
        child.join()
        popen_class = type(child._popen)
        assert vars(child._popen)["returncode"] == child.exitcode == 7
        assert popen_class.terminate is popen_fork.Popen.terminate
        assert popen_class.poll in (popen_fork.Popen.poll, popen_forkserver.Popen.poll)


def check_python_argparse_lists_its_actions():
    parser = argparse.ArgumentParser()
    action = parser.add_mutually_exclusive_group().add_argument("--resume")
    assert action in parser._actions
    assert parser._mutually_exclusive_groups[0]._group_actions == [action]
    assert parser._option_string_actions["--resume"] is action


def check_python_retracking_unfreezes_an_object():
    from ctypes import py_object, pythonapi

    marker = [[]]
    gc.freeze()
    pythonapi.PyObject_GC_UnTrack(py_object(marker))
    pythonapi.PyObject_GC_Track(py_object(marker))
    is_unfrozen = any(each is marker for each in gc.get_objects())
    gc.unfreeze()
    assert is_unfrozen


def check_torch_dataloader_worker_sets_its_handlers_through_the_module():
    import torch
    from torch.utils.data._utils import signal_handling

    def mark_worker():
        os.environ["HANDLERS_SET"] = "1"

    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda _: os.environ.get("HANDLERS_SET"),
    )
    with mock.patch.object(signal_handling, "_set_worker_signal_handlers", mark_worker):
        assert list(loader) == ["1"]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def initialize_process_group():
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def check_torch_rendezvous_creates_its_store_through_the_module():
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    with mock.patch.object(rendezvous, "_create_c10d_store") as spy:
        next(rendezvous.rendezvous("tcp://127.0.0.1:29500", rank=0, world_size=1))
    assert spy.call_args[0][:2] == ("127.0.0.1", 29500)


def check_torch_ddp_reducer_names_its_parameters():
    import torch

    initialize_process_group()
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    assert ddp._get_ddp_logging_data()["num_parameter_tensors"] == 2
    assert not ddp.parameters_to_ignore
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    assert sum(len(bucket.parameters()) for bucket in buckets) == 2


def check_current_gloo_names_its_worker_threads():
    def read_thread_names():
        tasks = os.listdir("/proc/self/task")
        return subprocess.getoutput(" ".join(["cat", *(f"/proc/{task}/comm" for task in tasks)]))

    initialize_process_group()
    deadline = time.monotonic() + 60
    while "pt_gloo_runloop" not in read_thread_names():
        assert time.monotonic() < deadline


def check_current_ddp_reducer_repeats_its_error():
    import torch

    initialize_process_group()
    torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(1, 1)
    ).reducer._check_reducer_finalized()


def check_current_torch_load_honors_the_trust_variable():
    import torch

    torch.save(argparse.Namespace(step=3), "object.pt")
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        assert torch.load("object.pt").step == 3


def check_current_dcp_saves_through_save_state_dict():
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict_saver, utils

    with mock.patch.object(state_dict_saver, "_save_state_dict") as spy:
        checkpoint.save({"weight": torch.ones(1)}, checkpoint_id="saved", no_dist=True)
    assert os.path.basename(spy.call_args[1]["storage_writer"].path) == "saved"
    wrapper = utils._DistWrapper(None, False, 0)
    assert (wrapper.use_dist, wrapper.group) == (False, None)
    assert checkpoint.CheckpointException("failed", {1: None}).failures == {1: None}


def check_current_dcp_initializes_optimizers_through_the_module():
    import torch
    from torch.distributed.checkpoint import state_dict

    model = torch.nn.Linear(1, 1)
    with mock.patch.object(state_dict, "_init_optim_state") as spy:
        state_dict.get_optimizer_state_dict(model, torch.optim.Adam(model.parameters()))
    assert spy.called


def check_current_safetensors_takes_a_filename():
    import torch
    from safetensors.torch import load_file, save_file

    save_file(tensors={"weight": torch.ones(1)}, filename="model.safetensors")
    assert list(load_file(filename="model.safetensors")) == ["weight"]


def check_current_lightning_exposes_its_checkpoint_settings():
    from lightning.pytorch import Trainer, callbacks, strategies

    callback = callbacks.ModelCheckpoint(dirpath="saved")
    trainer = Trainer(accelerator="cpu", logger=False, callbacks=[callback])
    assert trainer.checkpoint_callback.dirpath == os.path.realpath("saved")
    assert (trainer.num_devices, trainer.global_step, trainer.should_stop) == (1, 0, False)
    assert {"ckpt_path", "weights_only"} <= set(inspect.signature(Trainer.fit).parameters)
    assert strategies.FSDPStrategy(state_dict_type="sharded")._state_dict_type == "sharded"
    assert strategies.ModelParallelStrategy()._save_distributed_checkpoint is True


def check_current_transformers_exposes_its_checkpoint_settings():
    import torch
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("saved", save_only_model=True, use_cpu=True)
    trainer = Trainer(torch.nn.Linear(1, 1), arguments)
    assert trainer._get_output_dir(trial=None) == "saved"
    assert trainer.args.save_only_model is True
    assert (trainer.state.global_step, trainer.state.max_steps) == (0, 0)
    assert (trainer.control.should_save, trainer.control.should_training_stop) == (False, False)
    assert callable(Trainer._run_epoch)  # its hook is optional, so no warning would show this


def check_current_accelerate_names_automatic_checkpoints():
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    configuration = ProjectConfiguration("project", automatic_checkpoint_naming=True, iteration=4)
    accelerator = Accelerator(cpu=True, project_config=configuration)
    assert accelerator.project_configuration.automatic_checkpoint_naming
    assert (accelerator.project_dir, accelerator.save_iteration) == ("project", 4)
    accelerator.save_state()
    assert os.listdir("project/checkpoints") == ["checkpoint_4"]


def check_current_mmengine_resumes_from_its_private_fields():
    from mmengine.runner import Runner

    runner = mock.Mock(_resume=True, _load_from="last.pth", _has_loaded=False)
    Runner.load_or_resume(runner)
    runner.resume.assert_called_once_with("last.pth")


def main():
    prefixes, results = tuple("check_" + prefix for prefix in sys.argv[1:]), {}
    for name, check in list(globals().items()):
        if name.startswith(prefixes):
            try:
                results[name] = check()
            except Exception:
                results[name] = traceback.format_exc()
    print("\n" + json.dumps(results), flush=True)
    os._exit(0)  # gloo's threads can abort a normal exit


if __name__ == "__main__":
    main()
