"""Stock architectures at their real widths, with few layers and random weights. None needs the network.

Each builder returns a model and its inputs. timm, torchvision, torchaudio and torch_geometric are needed only
for their own entries.
"""

from functools import partial

import torch
import transformers

WORDS = 2048


def words(length):
    return torch.randint(5, WORDS, (2, length))


def configured(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **changes)
    if vars(config).get("layer_types") and "num_hidden_layers" in changes:
        config.layer_types = config.layer_types[: changes["num_hidden_layers"]]
    return config


def language(auto, kind, size, **changes):
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    depth = {} if any("layer" in key for key in changes) else {"num_hidden_layers": 2}
    model = auto.from_config(configured(kind, vocab_size=WORDS, **special | depth | changes))
    ids = words(size)
    keep = torch.arange(size) < torch.tensor([[size], [size * 3 // 4]])
    return model, {"input_ids": ids, "attention_mask": keep.long(), "labels": ids.masked_fill(~keep, -100)}


causal = partial(language, transformers.AutoModelForCausalLM)
masked = partial(language, transformers.AutoModelForMaskedLM)
seq2seq = partial(language, transformers.AutoModelForSeq2SeqLM)


def images(side, channels=3):
    return torch.randn(2, channels, side, side)


def vision(kind, size, **changes):
    config = configured(kind, **{"image_size": 224 if size > 32 else 64} | changes)
    return transformers.AutoModel.from_config(config), {"pixel_values": images(config.image_size)}


def speech(kind, size, **changes):
    model = transformers.AutoModel.from_config(configured(kind, num_hidden_layers=2, **changes))
    return model, {"input_values": torch.randn(2, 125 * size)}


def from_timm(name, size, **changes):
    import timm

    side = changes.get("img_size", 224 if size > 32 else 64)
    return timm.create_model(name, num_classes=100, **changes), images(side)


def from_torchvision(name, size, **changes):
    import torchvision

    return torchvision.models.get_model(name, weights=None, **changes), images(224 if size > 32 else 64)


def raft(size):
    import torchvision

    model = torchvision.models.optical_flow.raft_small()
    return model, {"image1": images(128), "image2": images(128), "num_flow_updates": 2}


def from_torchaudio(name, size):
    from torchaudio import models

    if name == "conformer":
        return models.Conformer(256, 4, 1024, 2, 31), (
            torch.randn(2, size, 256),
            torch.tensor([size, size - 3]),
        )
    if name == "deepspeech":
        return models.DeepSpeech(80, 2048), torch.randn(2, 1, size // 4, 80)
    if name == "tasnet":
        return models.ConvTasNet(msk_num_layers=2, msk_num_stacks=1), torch.randn(2, 1, 32 * size)
    return models.Wav2Letter(input_type="mfcc", num_features=13), torch.randn(2, 13, size)


def graph(name, size, **changes):
    from torch_geometric.nn import models

    nodes = 8 * size
    model = getattr(models, name)(128, 256, num_layers=3, out_channels=40, **changes)
    return model, (torch.randn(nodes, 128), torch.randint(nodes, (2, 8 * nodes)))


LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
ENDS = {"encoder_layers": 1, "decoder_layers": 1}
# A builder takes `size`: tokens or frames. Up to 32, images are small too.
ARCHITECTURES = {
    "gpt2": partial(causal, "gpt2"),
    "llama": partial(causal, "llama", **LLAMA_1B),
    "mistral": partial(causal, "mistral", num_hidden_layers=1),
    "qwen2": partial(causal, "qwen2", **LLAMA_1B),
    "qwen3": partial(causal, "qwen3", **LLAMA_1B),
    "gemma2": partial(causal, "gemma2", num_hidden_layers=1),
    "phi": partial(causal, "phi"),
    "opt": partial(causal, "opt"),
    "gpt_neox": partial(causal, "gpt_neox", hidden_size=2048, intermediate_size=8192, num_attention_heads=16),
    "bloom": partial(causal, "bloom", hidden_size=1024, n_head=16),
    "mamba": lambda size: causal("mamba", min(size, 32)),  # its scan is a loop in Python
    "olmo2": partial(causal, "olmo2", **LLAMA_1B),
    "olmoe": partial(causal, "olmoe", num_hidden_layers=1, num_experts=8, num_experts_per_tok=2),
    "gpt_bigcode": partial(causal, "gpt_bigcode"),
    "stablelm": partial(causal, "stablelm", num_hidden_layers=1),
    "bert": partial(masked, "bert"),
    "deberta-v2": partial(masked, "deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "roberta": partial(masked, "roberta"),
    "albert": partial(masked, "albert", hidden_size=768, intermediate_size=3072, num_attention_heads=12),
    "modernbert": partial(masked, "modernbert", cls_token_id=3, sep_token_id=4),
    "mpnet": partial(masked, "mpnet"),
    "t5": partial(seq2seq, "t5", num_layers=2, decoder_start_token_id=0),
    "bart": partial(seq2seq, "bart", **ENDS),
    "pegasus": partial(seq2seq, "pegasus", **ENDS),
    "vit": partial(vision, "vit", num_hidden_layers=2),
    "swinv2": partial(vision, "swinv2", depths=[2, 1, 1, 1], image_size=224),
    "dinov2": partial(vision, "dinov2", num_hidden_layers=2),
    "segformer": partial(vision, "segformer", depths=[1, 1, 1, 1]),
    "wav2vec2": partial(speech, "wav2vec2"),
    "wavlm": partial(speech, "wavlm"),
    "xcit": partial(from_timm, "xcit_small_12_p16_224", depth=2),
    "convnext": partial(from_timm, "convnext_tiny", depths=(1, 1, 2, 1)),
    "convnextv2": partial(from_timm, "convnextv2_tiny", depths=(1, 1, 2, 1)),
    "mixer": partial(from_timm, "mixer_s32_224", img_size=224),
    "eva02": partial(from_timm, "eva02_small_patch14_224", depth=2, img_size=224),
    "beit": partial(from_timm, "beit_base_patch16_224", depth=2, img_size=224),
    "cait": partial(from_timm, "cait_xxs24_224", depth=2, img_size=224),
    "nfnet": partial(from_timm, "nf_resnet26"),
    "poolformer": partial(from_timm, "poolformer_s12"),
    "seresnext": partial(from_timm, "seresnext26d_32x4d"),
    "repvgg": partial(from_timm, "repvgg_a0"),
    "mobilevit": partial(from_timm, "mobilevit_xxs"),
    "resnet18": partial(from_torchvision, "resnet18"),
    "mobilenet_v3": partial(from_torchvision, "mobilenet_v3_small"),
    "efficientnet": partial(from_torchvision, "efficientnet_b0"),
    "shufflenet": partial(from_torchvision, "shufflenet_v2_x1_0"),
    "squeezenet": partial(from_torchvision, "squeezenet1_1"),
    "regnet": partial(from_torchvision, "regnet_y_400mf"),
    "alexnet": partial(from_torchvision, "alexnet"),
    "lraspp": partial(from_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None),
    "mnasnet": partial(from_torchvision, "mnasnet0_5"),
    "raft": raft,
    "conformer": partial(from_torchaudio, "conformer"),
    "deepspeech": partial(from_torchaudio, "deepspeech"),
    "tasnet": partial(from_torchaudio, "tasnet"),
    "wav2letter": partial(from_torchaudio, "wav2letter"),
    "gcn": partial(graph, "GCN"),
    "gat": partial(graph, "GAT", heads=4),
    "sage": partial(graph, "GraphSAGE"),
    "gin": partial(graph, "GIN"),
}
# No check is tuned on these. One that has shaped a check leaves the list, which must keep a third.
HELD_OUT = [name for name in list(ARCHITECTURES)[2::3] if name not in ("beit", "pegasus")]
_REPLACEMENTS = {
    "gptj": partial(causal, "gptj", n_embd=2048, n_layer=1),
    "electra": partial(masked, "electra"),
    "pvt_v2": partial(from_timm, "pvt_v2_b0"),
    "edgenext": partial(from_timm, "edgenext_xx_small"),
    "edgecnn": partial(graph, "EdgeCNN"),
}
ARCHITECTURES |= _REPLACEMENTS
HELD_OUT += _REPLACEMENTS
ARCHITECTURES["marian"] = partial(
    seq2seq, "marian", decoder_vocab_size=WORDS, decoder_start_token_id=0, **ENDS
)
