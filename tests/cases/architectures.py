"""Architectures from transformers, narrow and with random weights, so that nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers
from oracle import module
from torch.export import Dim
from torch.utils import _pytree as pytree

WIDTH = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = {**WIDTH, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


@dataclass(frozen=True)
class Architecture:
    kind: str
    config: dict
    inputs: Callable[[int], dict]  # By keyword. A larger number gives larger sizes along `dims`.
    dims: tuple[int, ...] = (0, 1)
    head: str = "AutoModel"

    def model(self):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.kind, **{"use_cache": False, **self.config})
        inner, names = getattr(transformers, self.head).from_config(config).eval(), list(self.inputs(0))

        def forward(self, inputs):
            return tuple(filter(torch.is_tensor, pytree.tree_leaves(self.inner(**dict(zip(names, inputs))))))

        return module(forward, inner=inner)

    def args(self, size=0):
        return (tuple(self.inputs(size).values()),)

    def export(self, model, dynamic):
        args = self.args()
        shapes = (tuple(dict.fromkeys(self.dims, Dim.AUTO) for _ in args[0]),) if dynamic else None
        with torch.no_grad():
            return torch.export.export(model, args, dynamic_shapes=shapes)

    def having(self, **config):
        return replace(self, config=self.config | config)


def tokens(size, length=6):
    return torch.randint(3, 64, (2 + size, length + 3 * size))


def padded(name, values):
    mask = torch.ones(values.shape, dtype=torch.int64)
    mask[0, -values.shape[1] // 4 :] = 0
    return {name: values, "attention_mask": mask}


def pixels(size):
    return {"pixel_values": torch.randn(2 + size, 3, 32, 32)}


def language(kind, config):
    return Architecture(kind, config, lambda size: {"input_ids": tokens(size)}, head="AutoModelForCausalLM")


SHALLOW = {
    "llama": language("llama", DECODER),
    "gpt2": language("gpt2", {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 4}),
    "mamba": Architecture(
        "mamba",
        {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
        lambda size: {"input_ids": torch.randint(3, 64, (2 + size, 6))},
        (0,),
        "AutoModelForCausalLM",
    ),
    "bert": Architecture("bert", TEXT, lambda size: padded("input_ids", tokens(size))),
    "t5": Architecture(
        "t5",
        {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4},
        lambda size: {"input_ids": tokens(size), "decoder_input_ids": tokens(size, 4)},
    ),
    "wav2vec2": Architecture(
        "wav2vec2",
        WIDTH
        | {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 2)}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        lambda size: padded("input_values", torch.randn(2 + size, 64 + 16 * size)),
    ),
    "vit": Architecture("vit", {**WIDTH, "image_size": 32, "patch_size": 8}, pixels, (0,)),
    "resnet": Architecture("resnet", STAGES, pixels, (0,)),
    "detr": Architecture(
        "detr",
        {"d_model": 32, "num_queries": 4, "backbone_config": transformers.ResNetConfig(**STAGES)}
        | {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in [("layers", 1), ("ffn_dim", 48)]},
        pixels,
        (0,),
        "AutoModelForObjectDetection",
    ),
}
DEEP = {
    "llama, 32 layers": SHALLOW["llama"].having(num_hidden_layers=32),
    "bert, 12 layers": SHALLOW["bert"].having(num_hidden_layers=12),
    "resnet, 50 layers": SHALLOW["resnet"].having(hidden_sizes=[8, 16, 32, 64], depths=[3, 4, 6, 3]),
}
