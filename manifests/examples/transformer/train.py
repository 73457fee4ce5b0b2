"""Fine-tune a pretrained language model from Hugging Face on a text, in bfloat16 where the GPU has it."""

import argparse
import sysconfig
from pathlib import Path

import horovod.torch as hvd
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
parser.add_argument("--text", type=Path, nargs="+", help="UTF-8 files; by default part of Python's library")
parser.add_argument("--save", type=Path, help="a folder for the result")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
parser.add_argument("--tokens", type=int, default=256, help="in each sample")
args = parser.parse_args()

hvd.init()
if torch.cuda.is_available():
    torch.cuda.set_device(hvd.local_rank())
device = "cuda" if torch.cuda.is_available() else "cpu"
in_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported()

files = args.text or sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
text = "\n".join(file.read_text(encoding="utf-8-sig") for file in files)
windows = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, args.tokens, args.tokens)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model).to(device).train()

optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=1e-4), model.named_parameters())
schedule = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
torch.manual_seed(hvd.rank())

for step in range(1, args.steps + 1):
    batch = windows[torch.randint(len(windows), [args.batch_size])].to(device)
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled=in_bfloat16):
        loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step in (1, args.steps) or step % 20 == 0:
        mean = hvd.allreduce(loss.detach(), name="loss")
        if hvd.rank() == 0:
            print(f"step {step}: loss {mean:.3f}")

if hvd.rank() == 0 and args.save:
    model.save_pretrained(args.save)
    tokenizer.save_pretrained(args.save)
