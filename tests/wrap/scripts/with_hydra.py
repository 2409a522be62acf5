"""A Lightning job with Hydra options. Lightning starts the ranks, and it has no resume logic."""

import os
import time

import hydra
import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self, faults):
        super().__init__()
        self.network = torch.nn.Linear(4, 1)
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self.fault = faults[attempt] if attempt < len(faults) else None
        self.fault_epoch = attempt + 1

    def training_step(self, batch, index):
        if (self.global_rank, self.current_epoch, index) == (1, self.fault_epoch, 1):
            if self.fault == "raise":
                raise ValueError("a bad batch")  # the bug
            if self.fault == "stall":
                time.sleep(3600)  # the stall
        return (self.network(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)

    def on_train_end(self):
        self.print(f"finished at step {self.global_step} with {self.network.bias.item()!r}")


@hydra.main(version_base=None)
def main(config):
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        max_epochs=4,
        accelerator="cpu",
        devices=2,
        num_nodes=config.get("nodes", 1),
        strategy=config.get("strategy", "ddp"),
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    data = torch.utils.data.DataLoader(torch.arange(64.0).view(16, 4) / 64, batch_size=2)
    trainer.fit(Module(list(config.get("faults", []))), data)


if __name__ == "__main__":
    main()
