import os

import torch
import training_utils
from mmengine.hooks import Hook
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import Runner


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.network = training_utils.create_network()

    def forward(self, x, labels, mode):
        return {"loss": (self.network(x) - labels).square().mean()}


@MODEL_WRAPPERS.register_module()
class CpuParallel(MMDistributedDataParallel):
    def __init__(self, module, **_):
        super().__init__(module)


class StepCallback(Hook):
    def after_train_iter(self, runner, **_):
        training_utils.on_step(runner.iter + 1)


def train():
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        torch.distributed.init_process_group("gloo")  # mmengine's own start-up needs a GPU
    runner = Runner(
        model=Model(),
        work_dir="out",
        train_dataloader={
            "dataset": training_utils.create_dataset(),
            "batch_size": 8 // ranks,
            "sampler": {"type": "DefaultSampler", "shuffle": True},
            "collate_fn": {"type": "default_collate"},
        },
        optim_wrapper={"optimizer": {"type": "Adam"}},
        train_cfg={"by_epoch": True, "max_epochs": 4},
        default_hooks={
            "checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 1}
        },
        custom_hooks=[StepCallback()],
        randomness={"seed": 0},
        launcher="pytorch" if ranks > 1 else "none",
        cfg={"model_wrapper_cfg": {"type": "CpuParallel"}},
        log_level="WARNING",
    )
    training_utils.print_weights(runner.train())
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train()
