"""Writes what the frameworks' own scripts would download into a folder: texts, a tokenizer and a tiny Llama."""

import json
import sys
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer

folder, readme = Path(sys.argv[1]), Path(__file__).parents[2] / "README.md"
lines = [line for line in readme.read_text().splitlines() if len(line) > 30]
for name in ("texts", "model"):
    (folder / name).mkdir()
(folder / "texts/train.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
tokenizer = ByteLevelBPETokenizer()
tokenizer.train_from_iterator(lines, vocab_size=300, special_tokens=["<bos>", "<pad>", "<eos>"], show_progress=False)
tokenizer.save(str(folder / "model/tokenizer.json"))
tokens = {"bos_token": "<bos>", "pad_token": "<pad>", "eos_token": "<eos>"}
(folder / "model/tokenizer_config.json").write_text(
    json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **tokens})
)

if "--with-weights" in sys.argv:
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=300, pad_token_id=1, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
