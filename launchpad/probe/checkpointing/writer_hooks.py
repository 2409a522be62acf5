"""Hooks on the library functions that write checkpoints, such as `torch.save`."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Callable

from .contents import Contents, classify_contents
from .file_event_handler import FileEventHandler
from .patching import Call, Interceptor, get_local_path, hide_from_compiler, wrap_function
from .save_protector import SaveProtector
from .save_reporter import SaveReporter

# The function, and the version since which it must exist. Only old releases have the last two.
_LIGHTNING_WRITERS = {
    "lightning.fabric.utilities.cloud_io": ("_atomic_save", "1.9"),
    "lightning_fabric.utilities.cloud_io": ("_atomic_save", "1.9"),
    "lightning_lite.utilities.cloud_io": ("_atomic_save", ""),
    "pytorch_lightning.utilities.cloud_io": ("atomic_save", ""),
}


def make_trainer_contents(step: int | None, *, has_optimizer: bool = True) -> Contents:
    holds = ["optimizer", "progress", "weights"] if has_optimizer else ["weights"]
    return {"holds": holds, "position": [None, None, step], "shape": 0}


class WriterHooks:
    def __init__(
        self, reporter: SaveReporter, event_handler: FileEventHandler, protector: SaveProtector
    ) -> None:
        self._protector = protector
        self._reporter = reporter
        self._event_handler = event_handler

    def install(self) -> None:
        after_import = self._reporter.probe.after_import
        after_import("torch.serialization", self._patch_serialization, "torch-saves")
        after_import("torch._dynamo", hide_from_compiler, "torch-saves", since="2.0")
        after_import("safetensors.torch", self._patch_safetensors, "safetensors-saves")
        for module, (function, since) in _LIGHTNING_WRITERS.items():
            target = f"{module}:{function}(checkpoint, filepath)"
            self._register_hook(
                target, self._intercept_lightning_save, "lightning-saves" if since else "", since
            )
        dcp = "torch.distributed.checkpoint"
        target = f"{dcp}.state_dict_saver:_save_state_dict(state_dict, storage_writer)"
        self._register_hook(target, self._intercept_dcp_save, "dcp-saves", since="2.2")
        self._register_hook(
            f"{dcp}.state_dict:_init_optim_state()", self._exclude_init_steps, "dcp-saves", "2.2"
        )
        target = "torch.optim.optimizer:Optimizer.__init__()"
        self._register_hook(target, self._count_optimizer, "step-counting")
        target = "mmengine.runner.checkpoint:save_checkpoint(checkpoint, filename)"
        self._register_hook(target, self._intercept_mmengine_save, "mmengine-saves")
        target = "transformers.trainer:Trainer._save_checkpoint(trial)"
        self._register_hook(target, self._intercept_transformers_save, "transformers-saves")
        target = "accelerate.accelerator:Accelerator.save_state(output_dir)"
        self._register_hook(target, self._intercept_accelerate_save, "accelerate-saves")
        target = "deepspeed.runtime.engine:DeepSpeedEngine.save_checkpoint(save_dir, tag)"
        self._register_hook(target, self._intercept_deepspeed_save, "deepspeed-saves")

    def _register_hook(
        self,
        target: str,
        intercept: Callable[[Call], Interceptor],
        capability: str,
        since: str = "0",
    ) -> None:
        """`target` is `module:function(parameters)`, with the parameters that `intercept` reads."""
        module_name, qualified_name, *parameters = re.findall(r"[\w.]+", target)
        *owners, name = qualified_name.split(".")

        def patch(module: Any) -> None:
            owner = functools.reduce(getattr, owners, module)
            wrap_function(owner, name, intercept, tuple(parameters), uncompiled=True)

        self._reporter.probe.after_import(module_name, patch, capability, since=since)

    def _patch_serialization(self, serialization: Any) -> None:
        # `torch` imports `save` from this module afterwards, so both names get the wrapper.
        wrap_function(
            serialization, "save", self._intercept_torch_save, ("obj", "f"), uncompiled=True
        )

    def _intercept_torch_save(self, call: Call) -> Interceptor:
        if isinstance(call["f"], (str, os.PathLike)):
            return self._protector.intercept_file_save(call, call["obj"], "f")
        return self._protector.intercept_stream_save(call["obj"], call["f"])

    def _patch_safetensors(self, module: Any) -> None:
        def intercept_save(call: Call) -> Interceptor:
            return self._protector.intercept_file_save(
                call, call["tensors"], "filename", replaces=True
            )

        def intercept_load(call: Call) -> Interceptor:
            # safetensors opens the file from Rust, which raises no audit event.
            self._event_handler.handle_event("open", (call["filename"], "r", os.O_RDONLY))
            yield

        wrap_function(module, "save_file", intercept_save, ("tensors", "filename"), uncompiled=True)
        wrap_function(module, "load_file", intercept_load, ("filename",), uncompiled=True)

    def _intercept_lightning_save(self, call: Call) -> Interceptor:
        checkpoint = call["checkpoint"]
        framework = (
            "lightning"
            if isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint
            else ""
        )
        return self._protector.intercept_file_save(
            call, checkpoint, "filepath", framework=framework, replaces=True
        )

    def _intercept_mmengine_save(self, call: Call) -> Interceptor:
        path = get_local_path(call["filename"])
        if path and not self._reporter.probe.observe_only:
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)  # as mmengine does
        return self._protector.intercept_file_save(
            call, call["checkpoint"], "filename", framework="mmengine"
        )

    def _intercept_dcp_save(self, call: Call) -> Interceptor:
        directory = get_local_path(getattr(call["storage_writer"], "path", None))
        contents = classify_contents(call["state_dict"], "checkpoint")
        return self._reporter.intercept_directory_save(directory, contents, "dcp")

    def _intercept_transformers_save(self, call: Call) -> Interceptor:
        trainer = call["self"]
        step = trainer.state.global_step
        directory = os.path.join(trainer._get_output_dir(trial=call["trial"]), f"checkpoint-{step}")
        has_optimizer = not getattr(trainer.args, "save_only_model", False)
        contents = make_trainer_contents(step, has_optimizer=has_optimizer)
        return self._reporter.intercept_directory_save(directory, contents, "transformers")

    def _intercept_accelerate_save(self, call: Call) -> Interceptor:
        accelerator, directory = call["self"], call["output_dir"]
        if accelerator.project_configuration.automatic_checkpoint_naming:
            name = f"checkpoint_{accelerator.save_iteration}"
            directory = os.path.join(accelerator.project_dir, "checkpoints", name)
        return self._reporter.intercept_directory_save(
            directory, make_trainer_contents(None), "accelerate"
        )

    def _intercept_deepspeed_save(self, call: Call) -> Interceptor:
        step = call["self"].global_steps
        tag = f"global_step{step}" if call["tag"] is None else str(call["tag"])
        directory = os.path.join(call["save_dir"], tag)
        return self._reporter.intercept_directory_save(
            directory, make_trainer_contents(step), "deepspeed"
        )

    def _count_optimizer(self, call: Call) -> Interceptor:
        self._reporter.optimizer_count += 1
        yield

    def _exclude_init_steps(self, call: Call) -> Interceptor:
        reporter = self._reporter
        trained_steps = reporter.trained_steps
        # Before the step, whose callbacks must not count it as training.
        reporter.init_step_count += 1
        yield
        reporter.init_step_count = reporter.probe.step_count - trained_steps
