"""The config and tokenizer files that travel with a model's weights."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from retouch.base.errors import RetouchValueError
from retouch.base.names import glob

# By name, so that stale weights, training state and private notes stay behind.
_TRAVELS = glob(
    "{config.json,tokenizer.json,tokenizer_config.json,generation_config.json,adapter_config.json,"
    "preprocessor_config.json,processor_config.json,video_preprocessor_config.json,merges.txt,"
    "quantize_config.json,special_tokens_map.json,added_tokens.json,normalizer.json,vocab.json,"
    "vocab.txt,chat_template.json,chat_template.jinja,tekken.json,bpe.codes,tokenizer.model,"
    "spiece.model,spm.model,sentencepiece.model,sentencepiece.bpe.model,source.spm,target.spm}"
)


def in_folder(folder: Path) -> dict[str, bytes]:
    """The companions in a model's folder; with them the code that its config names."""
    files = [entry for entry in folder.glob("*") if entry.is_file()]
    found = {f.name: f.read_bytes() for f in files if _TRAVELS(f.name) or f.suffix == ".tiktoken"}
    if any(b'"auto_map"' in data for name, data in found.items() if name.endswith("config.json")):
        found |= {f.name: f.read_bytes() for f in files if f.suffix == ".py"}
    return found


def of_model(model: Any) -> Callable[[], dict[str, bytes]]:
    """Writes out the configs of a live transformers model, without holding the model."""
    configs = {name: vars(model).get(name) for name in ("config", "generation_config")}
    architecture, dtype = type(model).__name__, getattr(model, "dtype", None)

    def files() -> dict[str, bytes]:
        found = {k: copy.deepcopy(c) for k, c in configs.items() if hasattr(c, "to_json_string")}
        if config := found.get("config"):
            config.architectures, config.dtype = [architecture], dtype
        return {f"{name}.json": c.to_json_string().encode() for name, c in found.items() if c}

    return files


def with_dtype(companions: dict[str, bytes], dtype: str) -> dict[str, bytes]:
    """`from_pretrained` loads in the dtype that the config names, so that must follow."""
    if "config.json" not in companions:
        return companions
    try:
        config = json.loads(companions["config.json"])
        parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    except (ValueError, AttributeError) as error:
        raise RetouchValueError(f"the source's config.json is not valid: {error}") from None
    for part in parts:
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    return companions | {"config.json": (json.dumps(config, indent=2) + "\n").encode()}
