import os

import lightning
import torch
import training_utils


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = training_utils.create_network()

    def training_step(self, batch, index):
        return (self.network(batch["x"]) - batch["labels"]).square().mean()

    def on_train_batch_end(self, *_):
        training_utils.on_step(self.global_step)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(epochs=4, **options):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    module = Module()
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=ranks, enable_progress_bar=False, **options
    )
    trainer.fit(
        module, torch.utils.data.DataLoader(training_utils.create_dataset(), batch_size=8 // ranks)
    )
    training_utils.print_weights(module)


if __name__ == "__main__":
    fit(default_root_dir="out")
    torch.distributed.destroy_process_group()
