"""Pretrained models from Hugging Face with real inputs, for the benchmarks and the tests."""

import torch
import transformers

import gradlab as gl

# The opening of Lewis Carroll's "Alice's Adventures in Wonderland" (public domain).
TEXT = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, "
    "and of having nothing to do: "
    "once or twice she had peeped into the book her sister was reading, "
    "but it had no pictures or conversations "
    "in it, 'and what is the use of a book,' thought Alice 'without pictures or conversations?'"
)
NAMES = {
    "resnet-50": "microsoft/resnet-50",
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


def photographs(batch=1):
    images = torch.as_tensor(gl.examples.photographs(size=224, batch=batch)[0])
    return {"pixel_values": (images - 0.45) / 0.225}


def load(name):
    """A model and its inputs."""
    if name == "resnet-50":
        return transformers.AutoModelForImageClassification.from_pretrained(NAMES[name]), photographs()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAMES[name])
    if name == "minilm":
        batch = tokenizer([TEXT, "A short sentence."], padding=True, return_tensors="pt")
        return transformers.AutoModel.from_pretrained(NAMES[name]), batch
    batch = tokenizer(TEXT, max_length=64, truncation=True, return_tensors="pt")
    return transformers.AutoModelForCausalLM.from_pretrained(NAMES[name]), {
        **batch,
        "labels": batch["input_ids"],
    }


def from_config(name, batch=2, tokens=64):
    """The same architecture with random weights and inputs. Needs no network."""
    torch.manual_seed(0)
    if name == "resnet-50":
        return transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        ), photographs(batch)
    words = torch.randint(1000, 30_000, (batch, tokens))
    if name == "minilm":
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        keep = torch.arange(tokens) < torch.linspace(tokens, tokens // 4, batch)[:, None]
        return transformers.BertModel(config), {"input_ids": words, "attention_mask": keep.long()}
    config = transformers.GPT2Config(n_layer=6 if name == "distilgpt2" else 12)
    return transformers.GPT2LMHeadModel(config), {"input_ids": words, "labels": words}
