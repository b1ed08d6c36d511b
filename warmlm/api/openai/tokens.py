"""POST /tokenize and /detokenize. Clients of vLLM and of llama.cpp name the fields differently; both work."""

from typing import Any

from warmlm.api.openai.chat import read_conversation
from warmlm.api.parse.fields import Fields
from warmlm.api.parse.images import ImageReader
from warmlm.inference.served import ServedModel

MAX_CHARACTERS = 4_000_000
MAX_TOKENS = 2_000_000


def tokenize(fields: Fields, served: ServedModel) -> dict[str, Any]:
    if "messages" in fields:
        tokens = served.prompter.chat(read_conversation(fields, ImageReader(served))).tokens
    else:
        name = next((name for name in ("content", "text") if name in fields), "prompt")
        if len(text := fields.required_string(name)) > MAX_CHARACTERS:
            fields.refuse(name, f"may have {MAX_CHARACTERS} characters at most, got {len(text)}")
        add_special = fields.flag("add_special_tokens") or fields.flag("add_special")
        tokens = served.prompter.vocabulary.encode(text, add_special=add_special)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": served.prompter.maximum + 1}


def detokenize(fields: Fields, served: ServedModel) -> dict[str, Any]:
    tokens = fields.token_ids("tokens", fields.get("tokens"), served.token_count)
    if len(tokens) > MAX_TOKENS:
        fields.refuse("tokens", f"may have {MAX_TOKENS} members at most, got {len(tokens)}")
    return dict.fromkeys(("text", "prompt", "content"), served.prompter.vocabulary.decode(tokens))
