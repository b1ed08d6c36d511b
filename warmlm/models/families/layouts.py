"""Renames and reshapes tensors that transformers saves in a layout which mlx-lm's `sanitize` does not know."""

import re

import mlx.core as mx

Tensors = dict[str, mx.array]

_FIRST_EXPERT = re.compile(r"(.+\.experts)\.0\.down_proj\.weight")
_GEMMA_3_NAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^model\.(?=vision_tower|multi_modal_projector)": "",
    r"^lm_head\.": "language_model.lm_head.",
}


def to_known_layout(model_type: str, tensors: Tensors) -> Tensors:
    """Return the tensors in a layout that mlx-lm reads. Those that are in one already stay as they are."""
    if model_type == "ernie4_5_moe":
        return _with_selection_bias(tensors)
    if model_type == "gemma3":
        return renamed(tensors, _GEMMA_3_NAMES)
    if model_type == "gpt_oss":
        return _with_experts_as_layers(tensors)
    if model_type == "qwen3_5_moe":
        return _with_stacked_experts(tensors)
    if model_type == "qwen3_vl_moe":
        return _with_inputs_first(tensors)
    return tensors


def renamed(tensors: Tensors, replacements: dict[str, str]) -> Tensors:
    """Return the tensors with each pattern in their names replaced, in order."""
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def _with_selection_bias(tensors: Tensors) -> Tensors:
    """ERNIE's routing bias gets a name that mlx-lm does not drop. A checkpoint that mlx-lm converted has lost it."""
    tensors = renamed(tensors, {r"(gate\.)?moe_statics\.e_score_correction_bias$": "selection_bias"})
    for router in [name for name in tensors if name.endswith(".mlp.gate.weight")]:
        bias = router.replace("gate.weight", "selection_bias")
        tensors[bias] = tensors[bias].flatten() if bias in tensors else mx.zeros(len(tensors[router]))
    return tensors


def _with_experts_as_layers(tensors: Tensors) -> Tensors:
    """A fine-tuned gpt-oss has 16-bit experts as [expert, input, output], where the original has MXFP4 blocks."""
    result = {}
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            result[f"{name}.weight"] = mx.contiguous(tensor.swapaxes(1, 2))
        else:
            result[name] = tensor
    return result


def _with_inputs_first(tensors: Tensors) -> Tensors:
    """Qwen3-VL's experts were published as [expert, input, output], and are saved as [expert, output, input]."""
    tensors = dict(tensors)
    for gate_up in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        down = gate_up.replace("gate_up_proj", "down_proj")
        if tensors[gate_up].shape[2] == tensors[down].shape[1]:
            tensors[gate_up] = tensors[gate_up].swapaxes(1, 2)
            tensors[down] = tensors[down].swapaxes(1, 2)
    return tensors


def _with_stacked_experts(tensors: Tensors) -> Tensors:
    """Qwen3.5 was published with one tensor for all experts, and is saved with one for each."""
    tensors = dict(tensors)
    for match in filter(None, map(_FIRST_EXPERT.fullmatch, list(tensors))):
        experts = match[1]
        count = 0
        while f"{experts}.{count}.down_proj.weight" in tensors:
            count += 1
        for part in ("gate_proj", "up_proj", "down_proj"):
            stacked = mx.stack([tensors.pop(f"{experts}.{index}.{part}.weight") for index in range(count)])
            tensors[f"{experts.removesuffix('experts')}switch_mlp.{part}.weight"] = stacked
    return tensors
