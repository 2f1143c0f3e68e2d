"""The config and tokenizer files that travel with a model's weights."""

import copy
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from retouch.base.errors import RetouchValueError
from retouch.base.names import glob
from retouch.stores.files.locations import OTHER_STEMS

# By name, so that stale weights, training state and private notes stay behind.
_TRAVELS = glob(
    "{config.json,tokenizer.json,tokenizer_config.json,generation_config.json,adapter_config.json,"
    "preprocessor_config.json,processor_config.json,video_preprocessor_config.json,merges.txt,"
    "hf_quant_config.json,target_vocab.json,spm_char.model,sentence_bert_config.json,"
    "quantize_config.json,special_tokens_map.json,added_tokens.json,normalizer.json,vocab.json,"
    "vocab.txt,chat_template.json,chat_template.jinja,tekken.json,bpe.codes,tokenizer.model,"
    "spiece.model,spm.model,sentencepiece.model,sentencepiece.bpe.model,source.spm,target.spm}"
)
_NESTED = ("additional_chat_templates/*.jinja", "modules.json", "[0-9]_Pooling/config.json")


def in_folder(folder: Path) -> dict[str, bytes]:
    """The companions in a model's folder; with them the code that its config names."""
    files = [entry for entry in folder.glob("*") if entry.is_file()]
    found = {f.name: f.read_bytes() for f in files if _TRAVELS(f.name) or f.suffix == ".tiktoken"}
    nested = (file for pattern in _NESTED for file in folder.glob(pattern) if file.is_file())
    found |= {file.relative_to(folder).as_posix(): file.read_bytes() for file in nested}
    if any(b'"auto_map"' in data for name, data in found.items() if name.endswith("config.json")):
        found |= {f.name: f.read_bytes() for f in files if f.suffix == ".py"}
    return found


def of_model(model: Any, architecture: str) -> Callable[[], dict[str, bytes]]:
    """Writes out the configs of a live transformers model, without holding the model."""
    configs = {name: vars(model).get(name) for name in ("config", "generation_config")}
    dtype = getattr(model, "dtype", None)

    def files() -> dict[str, bytes]:
        found = {k: copy.deepcopy(c) for k, c in configs.items() if hasattr(c, "to_json_string")}
        if config := found.get("config"):
            config.architectures, config.dtype = [architecture], dtype
        return {f"{name}.json": c.to_json_string().encode() for name, c in found.items() if c}

    return files


def config_in(companions: Mapping[str, bytes]) -> dict[str, Any]:
    """The model's config, or nothing."""
    try:
        return dict(json.loads(companions.get("config.json", b"{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise RetouchValueError(f"a config.json is not valid: {error}") from None


def with_dtype(companions: dict[str, bytes], dtype: str) -> dict[str, bytes]:
    """`from_pretrained` loads in the dtype that the config names, so that must follow."""
    config = config_in(companions)
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    wrong = [
        (p, key) for p in parts for key in ("dtype", "torch_dtype") if p.get(key, dtype) != dtype
    ]
    for part, key in wrong:
        part[key] = dtype
    return companions | (
        {"config.json": (json.dumps(config, indent=2) + "\n").encode()} if wrong else {}
    )


def leftovers_in(folder: Path, new: Mapping[str, bytes], stem: str) -> list[str]:
    """Files of another model that would stay in `folder`, and change what loads from it."""
    old = in_folder(folder)
    kinds = [config_in(companions).get("model_type") for companions in (old, new)]
    differ = None not in kinds and kinds[0] != kinds[1]
    found = [name for name in old if name not in new] if differ else []
    others = {*OTHER_STEMS, "model", "pytorch_model"} - {
        stem,
        "pytorch_model" if stem == "model" else "",
    }
    found += [
        f.name
        for other in others
        for f in folder.glob(f"{other}[.-]*")
        if f.suffix in (".safetensors", ".bin")
    ]
    return sorted({*found, *({"adapter_config.json"} & old.keys() - new.keys())})
