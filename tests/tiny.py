"""Tiny checkpoints for every drafting method, with real acceptance and no training.

Each target is nearly a bigram model: its layers only nudge the embedding, so the next token mostly
follows from the last. Each drafter is wired to carry that embedding to the same output head, and so
is right unless the nudge decides.
"""

import itertools
import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, HIDDEN, HEADS, HEAD = 512, 128, 2, 64
END, MASK = VOCAB - 2, VOCAB - 1
EYE, ZERO, ONES = np.eye(HIDDEN), np.zeros((HIDDEN, HIDDEN)), np.ones(HIDDEN)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": HEAD,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "dtype": "float32",
    "bos_token_id": END,
    "eos_token_id": END,
}
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
# The tokens with which the model "agent" answers every chat. No two may be alike.
SCRIPT = (
    *("<think>", "Two", " towns", ", two", " calls.", "</think>", "I shall", " look", " now."),
    *("<tool_call>", '\n{"name', '": "weather', '", "arguments', '": {"town', '": "Oslo', '"}}\n'),
    *("</tool_call>", "\n<tool", "_call>\n", '{"name": ', '"weather", ', '"arguments": '),
    *('{"town": ', '"Ro', 'me"', "}}\n</", "tool_call>"),
)


def write_tokenizer(folder, letters=string.ascii_lowercase, script=()):
    """Printable ASCII and pairs of letters, so that any output is text."""
    singles = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    merges = list(itertools.product(letters, repeat=2))[: END - len(singles) - len(script)]
    vocab = {token: n for n, token in enumerate(singles + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(script))
    tokenizer.add_special_tokens(["<end>", "<mask>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


class Workshop:
    def __init__(self, root):
        self.root = Path(root)
        self.rng = np.random.default_rng(7)
        # Dimension 0 marks real tokens and dimension 1 the mask; DFlash attends by them.
        self.embedding = self.rng.standard_normal((VOCAB, HIDDEN))
        self.embedding[:, :2] = 2, 0
        self.embedding[MASK] = 0.1 * EYE[1]
        self.head = self.matrix(3, VOCAB)
        self.head[:, :2] = 0
        self.head[END:] = 0

    def matrix(self, gain=1.0, rows=HIDDEN, columns=HIDDEN):
        return gain * self.rng.standard_normal((rows, columns)) / columns**0.5

    def save(self, name, architecture, config, weights):
        folder = self.root / name
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **config}))
        tensors = {key: np.ascontiguousarray(value, np.float32) for key, value in weights.items()}
        save_file(tensors, folder / "model.safetensors")
        write_tokenizer(folder)

    def mlp(self, gain):
        gains = {"gate": 1, "up": 1, "down": gain}
        return {f"mlp.{name}_proj.weight": self.matrix(g) for name, g in gains.items()}

    def layer(self, family="qwen3", nudge=0.2, **attention):
        projections = {name: self.matrix(nudge if name == "o" else 1) for name in "qkvo"}
        weights = {f"self_attn.{n}_proj.weight": w for n, w in (projections | attention).items()}
        weights |= {f"{n}_layernorm.weight": ONES for n in ("input", "post_attention")}
        if family == "qwen3":
            weights |= {f"self_attn.{name}_norm.weight": np.ones(HEAD) for name in "qk"}
        if family == "qwen2":
            weights |= {f"self_attn.{name}_proj.bias": 0 * ONES for name in "qkv"}
        return weights | self.mlp(nudge / 4)

    def stack(self, layers):
        weights = {
            "model.embed_tokens.weight": self.embedding,
            "model.norm.weight": ONES,
            "lm_head.weight": self.head,
        }
        for index, layer in enumerate(layers):
            weights |= under(f"model.layers.{index}.", layer)
        return weights

    def config(self, model_type, layers, **more):
        return SHAPE | {"model_type": model_type, "num_hidden_layers": layers, **more}

    def qwen3(self, name, layers, **changed):
        weights = self.stack(self.layer() for _ in range(layers)) | changed
        self.save(name, "Qwen3ForCausalLM", self.config("qwen3", layers), weights)

    def one_head(self):
        """A draft model whose heads no tensor parallel size divides."""
        heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HIDDEN}
        config = self.config("llama", 1, **heads)
        self.save("one-head", "LlamaForCausalLM", config, self.stack([self.layer("llama")]))

    def eagle3(self):
        """The layer sees [embedding, hidden], attends to itself and swaps the one for the other."""
        own = np.hstack([1.5 * EYE, ZERO])
        layer = self.layer("llama", q=own, k=own, v=np.hstack([EYE, -EYE]), o=EYE)
        weights = under("midlayer.", layer | {"hidden_norm.weight": ONES})
        weights |= {"fc.weight": self.matrix(columns=3 * HIDDEN), "norm.weight": ONES}
        config = self.config(
            "llama", 1, norm_before_residual=True, eagle_aux_hidden_state_layer_ids=[1, 2, 3]
        )
        weights["lm_head.weight"] = self.head
        self.save("eagle3", "Eagle3LlamaForCausalLM", config, weights)

    def block_drafter(self, layer, norm=1.0):
        fc = self.matrix(columns=2 * HIDDEN)
        fc[0] = 0  # the context never looks like a real token
        shared = {"fc.weight": fc, "hidden_norm.weight": ONES, "norm.weight": norm * ONES}
        return under("layers.0.", layer) | shared

    def dflash(self):
        """Mask slots find the block's one real token and copy it, so the first draft is good."""
        slowest = [HEAD // 2 - 1, HEAD + HEAD // 2 - 1]  # the dimensions that rotate least
        query, key = ZERO.copy(), self.matrix(0.05)
        query[slowest, 1], key[slowest, 0] = 1, 2
        layer = self.layer(q=query, k=key, v=EYE, o=EYE)
        layer["self_attn.q_norm.weight"] = np.full(HEAD, 2)
        taps = {"mask_token_id": MASK, "target_layer_ids": [0, 2]}
        config = self.config("qwen3", 1, dflash_config=taps, block_size=8)
        self.save("dflash", "DFlashDraftModel", config, self.block_drafter(layer))

    def dspark(self):
        """The Markov head holds the bigram table, and the backbone is turned down."""
        table = {"markov_w1.weight": self.embedding, "markov_w2.weight": self.head}
        weights = self.block_drafter(self.layer(), norm=0.05) | under("markov_head.", table)
        config = self.config(
            "qwen3",
            1,
            mask_token_id=MASK,
            target_layer_ids=[0, 2],
            markov_rank=HIDDEN,
            block_size=7,
        )
        self.save("dspark", "Qwen3DSparkModel", config, weights)

    def mimo(self):
        """Native MTP, whose input projection takes the embedding and little of the hidden state."""
        mtp = self.layer("qwen2")
        mtp |= {f"{name}_layernorm.weight": ONES for name in ("token", "hidden", "final")}
        mtp["input_proj.weight"] = np.hstack([self.matrix(0.05), EYE])
        weights = self.stack(self.layer("qwen2") for _ in range(4))
        config = self.config("qwen2", 4, num_nextn_predict_layers=1)
        self.save("mimo", "MiMoForCausalLM", config, weights | under("model.mtp_layers.0.", mtp))

    def gemma_layer(self, head, own_cache):
        width = HEADS * head
        gains = {"input": 1, "pre_feedforward": 1, "post_attention": 0.07, "post_feedforward": 0.03}
        weights = {f"{name}_layernorm.weight": gain * ONES for name, gain in gains.items()}
        attention = {
            "q_proj.weight": self.matrix(rows=width),
            "q_norm.weight": np.full(head, 0.2),
            "o_proj.weight": self.matrix(columns=width),
        }
        if own_cache:
            attention |= {f"{name}_proj.weight": self.matrix(rows=width) for name in "kv"}
            attention["k_norm.weight"] = np.ones(head)
        return weights | under("self_attn.", attention) | self.mlp(1) | {"layer_scalar": np.ones(1)}

    def gemma4(self):
        """A target, and the assistant that shares its cache."""

        def text_config(layers):
            return self.config(
                "gemma4_text",
                layers,
                layer_types=["sliding_attention", "full_attention"] * (layers // 2),
                global_head_dim=2 * HEAD,
                sliding_window=32,
                hidden_size_per_layer_input=0,
                vocab_size_per_layer_input=0,
            )

        target = self.stack(self.gemma_layer(head, True) for head in [HEAD, 2 * HEAD] * 2)
        target["model.embed_tokens.weight"] = self.embedding / HIDDEN**0.5  # Gemma scales it up
        self.save("gemma4", "Gemma4ForCausalLM", text_config(4), target)

        assistant = self.stack(self.gemma_layer(head, False) for head in [HEAD, 2 * HEAD])
        assistant["model.embed_tokens.weight"] = assistant.pop("lm_head.weight")  # tied
        assistant["pre_projection.weight"] = np.hstack([EYE, self.matrix(0.05)])
        assistant["post_projection.weight"] = EYE
        tied = {"tie_word_embeddings": True}
        config = {"model_type": "gemma4_assistant", "backbone_hidden_size": HIDDEN, **tied}
        config |= {"dtype": "float32", "text_config": text_config(2) | tied}
        self.save("gemma4-assistant", "Gemma4AssistantForCausalLM", config, assistant)

    def hybrid(self):
        """Qwen3.5: gated delta net and attention in turn, with native MTP."""

        def attention():
            return self.layer(q=self.matrix(rows=2 * HIDDEN))  # the query carries a gate

        def delta_net():
            width = 2 * 128
            mixer = {
                "in_proj_qkv.weight": self.matrix(rows=3 * width),
                "in_proj_z.weight": self.matrix(rows=width),
                "in_proj_a.weight": self.matrix(rows=2),
                "in_proj_b.weight": self.matrix(rows=2),
                "conv1d.weight": self.matrix(1, 3 * width, 4)[:, None],
                "A_log": np.full(2, -2),
                "dt_bias": np.zeros(2),
                "norm.weight": np.ones(128),
                "out_proj.weight": self.matrix(0.15, columns=width),
            }
            rest = {name: w for name, w in self.layer().items() if "self_attn" not in name}
            return rest | under("linear_attn.", mixer)

        norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        mtp = under("layers.0.", attention()) | {f"{name}.weight": ONES for name in norms}
        mtp["fc.weight"] = np.hstack([EYE, self.matrix(0.05)])
        weights = self.stack([delta_net(), attention()] * 2) | under("mtp.", mtp)
        for name in weights:
            if "norm" in name and "linear_attn" not in name:
                weights[name] = weights[name] - 1  # these norms multiply by 1 + weight
        config = self.config(
            "qwen3_5_text",
            4,
            layer_types=["linear_attention", "full_attention"] * 2,
            mtp_num_hidden_layers=1,
            linear_conv_kernel_dim=4,
            **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
            **{f"linear_{part}_head_dim": 128 for part in ("key", "value")},
        )
        self.save("hybrid", "Qwen3_5ForCausalLM", config, weights)

    def agent(self):
        """After the colon that ends a chat's prompt, each token of `SCRIPT` leads to the next."""
        head, script = self.head.copy(), list(range(END - len(SCRIPT), END))
        head[[*script, END]] = self.embedding[[ord(":") - 33, *script]] / 4
        self.qwen3("agent", layers=4, **{"lm_head.weight": head})
        write_tokenizer(self.root / "agent", script=SCRIPT)

    def adapter(self, name, *embeddings):
        """LoRA for any target of four layers. It changes the text, and leaves most drafts right."""
        rank, weights = 4, {}
        for layer in range(4):
            module = f"model.layers.{layer}.mlp.down_proj"
            weights[f"{module}.lora_A.weight"] = self.matrix(rows=rank)
            weights[f"{module}.lora_B.weight"] = self.matrix(0.2, columns=rank)
        if embeddings:
            weights["lm_head.lora_A.weight"] = self.matrix(rows=rank)
            weights["lm_head.lora_B.weight"] = self.matrix(0.5, VOCAB, rank)
        folder = self.root / name
        folder.mkdir()
        config = {"r": rank, "lora_alpha": rank, "target_modules": ["down_proj", *embeddings]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        tensors = {key: value.astype(np.float32) for key, value in weights.items()}
        save_file(under("base_model.model.", tensors), folder / "adapter_model.safetensors")


def build(root):
    shop = Workshop(root)
    shop.qwen3("target", layers=4)
    shop.qwen3("small", layers=1)
    shop.qwen3("useless", layers=2, **{"lm_head.weight": shop.matrix(3, VOCAB)})
    for make in (shop.eagle3, shop.dflash, shop.dspark, shop.mimo, shop.gemma4, shop.hybrid):
        make()
    shop.one_head()
    shop.adapter("adapter")
    shop.adapter("head-adapter", "lm_head")
    shop.agent()


# For each way of drafting: the target's folder, the method and the drafter's folder.
PAIRS = {
    "draft_model": ("target", "draft_model", "small"),
    "itself": ("target", "draft_model", "target"),
    "agent": ("agent", "draft_model", "agent"),
    "separate": ("target", "draft_model", "small"),
    "ngram": ("target", "ngram", None),
    "lookup": ("target", "lookup", None),
    "native_mtp": ("mimo", "mtp", None),
    "gemma4_mtp": ("gemma4", "mtp", "gemma4-assistant"),
    "eagle3": ("target", "eagle3", "eagle3"),
    "dflash": ("target", "dflash", "dflash"),
    "dspark": ("target", "dspark", "dspark"),
    "windowed_target": ("gemma4", "draft_model", "small"),
    "windowed_drafter": ("gemma4", "draft_model", "gemma4"),
    "useless": ("target", "draft_model", "useless"),
    "hybrid": ("hybrid", "mtp", None),
}


def args_for(root, pair, speculate=True, max_k=4, **engine_args):
    """An application's `args` for one of `PAIRS`."""
    target, method, drafter = PAIRS[pair]
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 2048,
        "kv_cache_memory_bytes": 256 << 20,
        "served_model_name": "tiny",
    }
    args = {"target": {"model": str(root / target), "accelerator": "cpu"}}
    args["target"]["engine_args"] = defaults | engine_args
    if speculate:
        args["drafter"] = {"method": method, "num_speculative_tokens": max_k}
        if drafter:
            args["drafter"]["model"] = str(root / drafter)
        if pair == "separate":
            own = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 64 << 20}
            args["drafter"] |= {"placement": "separate", "engine_args": own}
        if method == "ngram":
            args["drafter"]["speculative_args"] = {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return args
