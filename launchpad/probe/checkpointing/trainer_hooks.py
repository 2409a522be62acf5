"""Hooks that resume, and save on request, in the Lightning, transformers and mmengine trainers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from typing import Any, Callable

from .call_site import get_call_site
from .patching import Call, Interceptor, get_local_path, wrap_function
from .save_reporter import WARM_UP_STEPS, SaveReporter
from .step_agreement import StepAgreement
from .writer_hooks import make_trainer_contents

_NO_WEIGHTS_ONLY_VARIABLE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class TrainerHooks:
    def __init__(self, reporter: SaveReporter) -> None:
        self._reporter = reporter
        self._agreement = StepAgreement(reporter)
        self._call_indices = itertools.count()
        self._save_request_frameworks: set[str] = set()
        # The leader's reply for the running call: `path`, `own` (this run wrote the file, so it is
        # safe to unpickle) and `done` (the call finished at the checkpoint's step).
        self._resume_reply: dict[str, Any] = {}

    def install(self) -> None:
        after_import = self._reporter.probe.after_import
        for package in ("lightning.pytorch", "pytorch_lightning"):
            trainer_module = f"{package}.trainer.trainer"
            after_import(trainer_module, self._patch_lightning, "lightning-resume")
            after_import(trainer_module, self._patch_lightning_saves, "lightning-saves")
            call_module, capability = f"{package}.trainer.call", "lightning-save-requests"
            after_import(call_module, self._patch_lightning_hooks, capability, since="2.0")
        trainer_module = "transformers.trainer"
        after_import(trainer_module, self._patch_transformers, "transformers-resume")
        after_import(trainer_module, self._patch_transformers_hooks, "transformers-save-requests")
        after_import(
            trainer_module, self._patch_transformers_epoch, "transformers-resume", optional=True
        )
        after_import("mmengine.runner.runner", self._patch_mmengine, "mmengine-resume")

    def _intercept_training_call(
        self,
        framework: str,
        directory: Any,
        set_checkpoint: Callable[[str], None],
        get_step: Callable[[], int],
        ranks_per_node: int = 1,
    ) -> Interceptor:
        reporter = self._reporter
        if reporter.is_in_training_call:  # nested, such as a classifier that a callback trains
            return
        if (
            not reporter.probe.join_job(ranks_per_node=ranks_per_node)
            or reporter.probe.is_child_process
        ):
            return
        call_index = next(self._call_indices)
        path = get_local_path(directory)
        self._agreement.begin_call()
        self._resume_reply = reporter.call_agent(
            "call",
            ordinal=call_index,
            ranks_per_node=ranks_per_node,
            framework=framework,
            folder=os.path.realpath(path) if path else str(directory),
            askable=framework in self._save_request_frameworks,
            **get_call_site(),
        )
        if self._resume_reply.get("path"):
            set_checkpoint(self._resume_reply["path"])
        reporter.schedule_progress_report(WARM_UP_STEPS)
        reporter.call_index, reporter.is_in_training_call = call_index, True
        try:
            error = yield
        finally:
            reporter.is_in_training_call, self._resume_reply = False, {}
        reporter.send("call-end", ordinal=call_index, finished=error is None, step=get_step())

    def _patch_lightning(self, module: Any) -> None:
        wrap_function(module.Trainer, "fit", self._intercept_lightning_fit)

    def _patch_lightning_saves(self, module: Any) -> None:
        parameters = ("filepath", "weights_only")
        wrap_function(module.Trainer, "save_checkpoint", self._intercept_lightning_save, parameters)

    def _intercept_lightning_fit(self, call: Call) -> Interceptor:
        trainer = call["self"]

        def set_checkpoint(path: str) -> None:
            if "ckpt_path" in call.parameters:
                call["ckpt_path"] = path
            is_trusted = self._resume_reply["own"] and "weights_only" in call.parameters
            if is_trusted and call["weights_only"] is None:
                call["weights_only"] = False

        directory = (
            getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        )
        device_count = getattr(trainer, "num_devices", 1)
        return self._intercept_training_call(
            "lightning", directory, set_checkpoint, lambda: trainer.global_step, device_count
        )

    def _intercept_lightning_save(self, call: Call) -> Interceptor:
        trainer = call["self"]
        strategy = trainer.strategy
        is_sharded = (
            "DeepSpeed" in type(strategy).__name__
            or getattr(strategy, "_state_dict_type", None) == "sharded"
            or getattr(strategy, "_save_distributed_checkpoint", False)
        )
        contents = make_trainer_contents(
            trainer.global_step, has_optimizer=not call["weights_only"]
        )
        directory = call["filepath"] if is_sharded else None
        return self._reporter.intercept_directory_save(directory, contents, "lightning")

    def _patch_lightning_hooks(self, module: Any) -> None:
        original = module._call_lightning_module_hook

        @functools.wraps(original)
        def call_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
            result = original(trainer, hook_name, *args, **kwargs)
            if hook_name == "on_fit_start" and self._resume_reply.get("done"):
                trainer.should_stop = True  # or early stopping would train for more epochs
            elif hook_name == "on_train_batch_end" and self._agreement.is_save_due(
                trainer.global_step
            ):
                # ModelCheckpoint also saves at this point, so Lightning can resume from it.
                directory = getattr(trainer.checkpoint_callback, "dirpath", None)
                name = f"requested-step={trainer.global_step}.ckpt"
                trainer.save_checkpoint(os.path.join(directory or trainer.default_root_dir, name))
            return result

        module._call_lightning_module_hook = call_hook
        self._save_request_frameworks.add("lightning")

    def _patch_transformers(self, module: Any) -> None:
        wrap_function(
            module.Trainer,
            "train",
            self._intercept_transformers_train,
            ("resume_from_checkpoint", "trial"),
        )

    def _patch_transformers_hooks(self, module: Any) -> None:
        parameters = ("state", "control")
        wrap_function(module.CallbackHandler, "on_step_end", self._intercept_step_end, parameters)
        self._save_request_frameworks.add("transformers")

    def _patch_transformers_epoch(self, module: Any) -> None:
        run_epoch = module.Trainer._run_epoch

        @functools.wraps(run_epoch)
        def run_epoch_unless_done(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            # Resumed at max_steps in the middle of an epoch, Trainer takes one step too many.
            is_at_max_steps = (
                self._resume_reply.get("path")
                and trainer.state.global_step >= trainer.state.max_steps
            )
            if is_at_max_steps or self._resume_reply.get("done"):
                trainer.control.should_training_stop = True
                return None
            return run_epoch(trainer, *args, **kwargs)

        module.Trainer._run_epoch = run_epoch_unless_done

    def _intercept_transformers_train(self, call: Call) -> Interceptor:
        trainer = call["self"]
        set_checkpoint = functools.partial(call.__setitem__, "resume_from_checkpoint")
        directory = trainer._get_output_dir(trial=call["trial"])
        return self._intercept_training_call(
            "transformers", directory, set_checkpoint, lambda: trainer.state.global_step
        )

    def _intercept_step_end(self, call: Call) -> Interceptor:
        yield
        if self._agreement.is_save_due(call["state"].global_step):
            call["control"].should_save = True

    def _patch_mmengine(self, module: Any) -> None:
        wrap_function(module.Runner, "train", self._intercept_mmengine_train)
        wrap_function(module.Runner, "resume", self._intercept_mmengine_resume, ("filename",))

    def _intercept_mmengine_train(self, call: Call) -> Interceptor:
        runner = call["self"]

        def set_checkpoint(path: str) -> None:
            runner._resume, runner._load_from, runner._has_loaded = True, path, False

        return self._intercept_training_call(
            "mmengine", runner.work_dir, set_checkpoint, lambda: runner.iter
        )

    def _intercept_mmengine_resume(self, call: Call) -> Interceptor:
        """Allow unpickling mmengine's own objects, which torch 2.6 and later reject by default."""
        is_trusted = (
            self._resume_reply.get("own") and call["filename"] == self._resume_reply["path"]
        )
        if not is_trusted or {_NO_WEIGHTS_ONLY_VARIABLE, "TORCH_FORCE_WEIGHTS_ONLY_LOAD"} & set(
            os.environ
        ):
            return
        os.environ[_NO_WEIGHTS_ONLY_VARIABLE] = "1"
        try:
            yield
        finally:
            with contextlib.suppress(KeyError):
                del os.environ[_NO_WEIGHTS_ONLY_VARIABLE]
