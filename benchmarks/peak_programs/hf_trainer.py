"""BERT under the Trainer, with a checkpoint that stays in its variable."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments


class Printer(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **_):
        print("loss", logs.get("loss"))


def main(folder):
    torch.manual_seed(0)
    config = BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=512)
    checkpoint = BertForSequenceClassification(config).state_dict()
    model = BertForSequenceClassification(config)
    model.load_state_dict(checkpoint)
    data = [{"input_ids": torch.randint(30000, (96,)), "labels": index % 2} for index in range(240)]
    arguments = TrainingArguments(
        folder, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True
    )
    Trainer(model, arguments, train_dataset=data, callbacks=[Printer()]).train()


with tempfile.TemporaryDirectory() as name:
    main(name)
