"""Writes the prompts of Ollama's models that have no chat template, only the name of a renderer built into Ollama.

Each format follows its family's published template, on which the model was trained. Only the sentences around a list
of tools differ.
"""

from warmlm.chat.templates.builtin import gemma, glm, lfm, qwen
from warmlm.chat.templates.builtin.chat import PromptFormat
from warmlm.chat.templates.template import Template
from warmlm.json_types import JsonObject

FORMATS: dict[str, PromptFormat] = {
    "gemma4-small": gemma.SMALL,
    "gemma4-large": gemma.LARGE,
    "glm-4.7": glm.GLM_4_7,
    "lfm2": lfm.LFM_2,
    "lfm2-thinking": lfm.LFM_2,
    "ornith": qwen.ORNITH,
    "qwen3-coder": qwen.CODER,
    "qwen3-vl-instruct": qwen.VL_INSTRUCT,
    "qwen3-vl-thinking": qwen.VL_THINKING,
    "qwen3.5": qwen.QWEN_3_5,
}


def builtin_template(name: str, special_tokens: JsonObject | None = None) -> Template | None:
    """Returns the template for a renderer's name, if there is one."""
    form = FORMATS.get(name)
    if form is None:
        return None
    return Template(form.render, f"The built-in template {name}, which knows: {form.words}", special_tokens)
