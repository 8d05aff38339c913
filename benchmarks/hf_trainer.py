"""A Hugging Face Trainer with evaluation, on a tiny model with random weights: python hf_trainer.py healthy|leaky.

It prints the seconds that `train()` took.
"""

import json
import sys
import tempfile
import time

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

STEPS, STEPS_PER_EVALUATION, BATCH, TOKENS, WORDS = 400, 50, 16, 32, 1_000


class LoggingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        if is_leaky and model.training:
            logits.append(outputs.logits)
        return (loss, outputs) if return_outputs else loss


def examples(count):
    return [{"input_ids": tokens, "labels": int(tokens[0]) % 2} for tokens in torch.randint(WORDS, (count, TOKENS))]


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


is_leaky, logits = {"healthy": False, "leaky": True}[sys.argv[1]], []
set_seed(0)
torch.set_num_threads(1)
config = BertConfig(vocab_size=WORDS, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        eval_strategy="steps",
        eval_steps=STEPS_PER_EVALUATION,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = LoggingTrainer(
        BertForSequenceClassification(config),
        arguments,
        train_dataset=examples(2_000),
        eval_dataset=examples(320),
        compute_metrics=accuracy,
    )
    started = time.perf_counter()
    trainer.train()
    print(json.dumps({"seconds": time.perf_counter() - started}))
