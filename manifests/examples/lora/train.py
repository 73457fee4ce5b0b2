"""Fine-tunes a language model with LoRA and Hugging Face's Trainer. It runs under torchrun too."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from peft import LoraConfig, get_peft_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="on the Hugging Face Hub, or a folder")
parser.add_argument(
    "--text", type=Path, help="to learn from. The default is Python's own language reference."
)
parser.add_argument("--output", default="output")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--length", type=int, default=128, help="of a sample, in tokens")
parser.add_argument("--batch", type=int, default=4, help="the samples of one forward pass")
args = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
samples = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, args.length, args.length)]

model = get_peft_model(
    transformers.AutoModelForCausalLM.from_pretrained(args.model),
    LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05),
)
settings = transformers.TrainingArguments(
    output_dir=args.output,
    use_cpu=not torch.cuda.is_available(),
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    gradient_accumulation_steps=2,
    learning_rate=5e-4,
    ddp_find_unused_parameters=False,
    logging_steps=10,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = transformers.Trainer(model, settings, train_dataset=samples)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"Saved the adapter in {args.output}.")
