import torch
import training_utils
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = training_utils.create_network()

    def forward(self, x, labels):
        return {
            "loss": (self.network(torch.dropout(x, 0.1, self.training)) - labels).square().mean()
        }


class StepCallback(TrainerCallback):
    def on_optimizer_step(self, args, state, control, **_):
        training_utils.on_step(state.global_step + 1)


def train(output_directory="out", steps=20, **options):
    arguments = TrainingArguments(
        output_directory,
        max_steps=steps,
        per_device_train_batch_size=3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **{"save_steps": 5, "save_total_limit": 1, **options},
    )
    model = Model()
    Trainer(
        model, arguments, train_dataset=training_utils.create_dataset(), callbacks=[StepCallback()]
    ).train()
    training_utils.print_weights(model)


if __name__ == "__main__":
    train()
    torch.distributed.destroy_process_group()
