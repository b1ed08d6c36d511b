"""Lists every field of the vendors' SDKs and of the peer servers as honoured, refused, or harmless for a reason.

field_rules.py explains the paths. A test fails when an SDK has a field that is not here.
"""

from collections.abc import Iterable

from warmlm.api.parse.field_rules import enforce, harmless, honoured, honoured_whole, merged, refused, under
from warmlm.api.parse.fields import Fields

_LACKING = "would change the answer, and warmlm does not support it; leave it out"
_HOSTED = "is a feature of the vendor's own service; leave it out"
_NO_DEFINITION = "is a tool whose definition only the vendor's models know; offer its actions as functions"
_NEEDS_PROMPT = "needs a prompt; send it to /v1/completions"
_NEEDS_MESSAGES = "needs messages; send it to /v1/chat/completions"
_ACCOUNTS = "concerns accounts, billing or routing, which a local server does not have"
_CACHING = "the prefix cache keeps every prompt without being asked"
_SPEED = "can change only the speed"
_HOSTED_TOOL = "the vendor's servers run this tool, and agents offer it to every server; the model is not shown it"
_LABEL = "labels a past message, and is not part of what it says"
_DIRECT_CALLS = "every call is made directly by the model, which then waits for its result"
_ENFORCED = "the schema is always enforced, and is not shown to the model"

# The options of every route that generates text, with those of llama.cpp, vLLM and mlx-lm.
_GENERATION = merged(
    honoured("model stream n n_cmpl seed temperature top_p top_k min_p logit_bias ignore_eos truncate truncation"),
    honoured("presence_penalty frequency_penalty repetition_penalty repetition_context_size cache_salt"),
    honoured("repeat_penalty repeat_last_n steps block_length threshold block_cache remasking cfg_scale"),
    refused("truncate_prompt_tokens", "can only be -1 here, which cuts a prompt to the model's context", -1),
    refused("min_tokens top_a mirostat dry_multiplier xtc_probability dynatemp_range", _LACKING, 0),
    refused("n_probs smoothing_factor no_repeat_ngram_size n_indent", _LACKING, 0),
    refused("top_n_sigma adaptive_target", _LACKING, 0, -1),
    refused("min_keep", _LACKING, 0, 1),
    refused("typical_p tfs_z length_penalty", _LACKING, 1),
    refused("stop_token_ids bad_words allowed_token_ids logits_processors samplers lora", _LACKING, []),
    refused("use_beam_search include_stop_str_in_output post_sampling_probs", _LACKING, False),
    refused("grammar chat_template adapters", _LACKING, ""),
    refused("prompt_logprobs prompt_embeds role_mapping presence_context_size frequency_context_size", _LACKING),
    refused("guided_regex guided_choice guided_grammar", _LACKING),
    refused("json_schema guided_json structured_outputs", "is not supported; send the schema as the output format"),
    harmless("mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold adaptive_decay", "tunes a refused sampler"),
    harmless("dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers", "tunes a refused sampler"),
    harmless("skip_special_tokens", "clients turn it off so that stop strings can match control tokens, as they do"),
    harmless("cache_prompt n_cache_reuse id_slot", _CACHING),
    harmless("n_keep n_discard", "tunes context shifting, and a reply here ends when the context is full"),
    harmless("t_max_prompt_ms t_max_predict_ms", "limits the time taken, which --request-timeout does here"),
    harmless("timings_per_token return_progress return_tokens response_fields", "only selects what is reported"),
    harmless("draft_model num_draft_tokens priority", _SPEED),
)
_TEMPLATE_VARIABLES = honoured("enable_thinking chat_template_kwargs")
_TOKEN_CAP = honoured("max_tokens max_completion_tokens n_predict")

_OPENAI = merged(
    _GENERATION,
    honoured("stop stream_options stream_options.include_usage"),
    harmless("stream_options.include_obfuscation", "pads a stream against eavesdroppers on the internet"),
    harmless("user safety_identifier service_tier", _ACCOUNTS),
    harmless("prompt_cache_key prompt_cache_retention *.prompt_cache_breakpoint", _CACHING),
    refused("moderation web_search_options", _HOSTED),
    refused("audio", _LACKING),
    refused("modalities", _LACKING, ["text"]),
    refused("suffix", _NEEDS_PROMPT, ""),
    refused("functions", "is the old form of tools; send tools", []),
    refused("function_call", "is the old form of tool_choice; send tool_choice", "none", "auto"),
)

_CHAT = merged(
    _OPENAI,
    _TEMPLATE_VARIABLES,
    _TOKEN_CAP,
    honoured("messages tools tool_choice parallel_tool_calls response_format reasoning_effort verbosity"),
    honoured("logprobs top_logprobs continue_final_message add_generation_prompt reasoning_budget_tokens"),
    harmless("metadata store", "concerns the vendor's logs"),
    harmless("prompt_cache_options", _CACHING),
    honoured_whole("prediction"),
    refused("echo", _NEEDS_PROMPT, False),
    refused("documents", "is not read here; put it in chat_template_kwargs", []),
    under(
        "messages",
        honoured("role content name refusal tool_calls tool_call_id"),
        honoured_whole("function_call audio"),
        under(
            "content",
            honoured("=text =image_url =file =refusal text refusal image_url image_url.url image_url.detail"),
            honoured("file file.file_data file.file_id file.filename"),
            honoured_whole("=input_audio"),
        ),
        under(
            "tool_calls",
            honoured("=function =custom id function function.name function.arguments custom custom.name custom.input"),
        ),
    ),
    honoured("tools=function tools.function"),
    under("tools.function", honoured("name description parameters strict")),
    refused("tools=custom tool_choice=custom", "is served only by /v1/responses"),
    under("tool_choice", honoured("=function =allowed_tools function function.name"), honoured_whole("allowed_tools")),
    under(
        "response_format",
        honoured("=text =json_object =json_schema json_schema json_schema.schema"),
        under("json_schema", harmless("name description strict", _ENFORCED)),
    ),
)

_COMPLETIONS = merged(
    _OPENAI,
    _TOKEN_CAP,
    honoured("prompt suffix echo logprobs best_of system"),
    refused("tools", _NEEDS_MESSAGES, []),
    refused("response_format", _NEEDS_MESSAGES, {"type": "text"}),
)

_INFILL = merged(
    _GENERATION,
    _TOKEN_CAP,
    honoured("input_prefix input_suffix input_extra prompt stop n_indent"),
    refused("samplers", _LACKING, [], ["top_k", "top_p", "infill"]),  # llama.cpp's editor plug-ins send this list.
)

_RESPONSES_PARTS = merged(
    honoured("=input_text =output_text =refusal =input_image =input_file"),
    honoured("text refusal image_url detail file_id file_data file_url filename"),
    honoured_whole("=input_audio =input_video_reference"),
    harmless("annotations logprobs", _LABEL),
)
_RESPONSES = merged(
    _OPENAI,
    _TEMPLATE_VARIABLES,
    honoured("input instructions previous_response_id include store metadata max_output_tokens top_logprobs"),
    honoured("tools tool_choice parallel_tool_calls text reasoning prompt_cache_options generate"),
    refused("background", _HOSTED, False),
    refused("conversation prompt context_management personality", _HOSTED, "", [], {}),
    harmless("access_programs storage_routing", _ACCOUNTS),
    harmless("background_options", "tunes background, which is refused"),
    harmless("max_tool_calls", "limits hosted tools, of which none is called"),
    harmless("image", "lets the vendor compress past images, which is never done here"),
    under("prompt_cache_options", honoured("prewarm"), harmless("mode ttl comparison_response_id", _CACHING)),
    under(
        "reasoning",
        honoured("effort context"),
        harmless("summary generate_summary", "the whole of the reasoning is returned"),
        refused("mode", _HOSTED, "standard"),
        refused("experimental", _HOSTED, {}),
    ),
    under(
        "text",
        honoured("verbosity format format=text format=json_object format=json_schema format.schema"),
        under("format", harmless("name description strict", _ENFORCED)),
    ),
    under(
        "tools",
        honoured("=function =custom =namespace =tool_search =apply_patch =shell =local_shell"),
        honoured("name description parameters strict defer_loading execution environment"),
        honoured_whole("tools format environment=local"),
        harmless("async allowed_callers", _DIRECT_CALLS),
        harmless("output_schema", "describes the result for code that the vendor's servers run"),
        harmless("=web_search =web_search_preview =file_search =code_interpreter =image_generation", _HOSTED_TOOL),
        harmless("=mcp =clock =programmatic_tool_calling", _HOSTED_TOOL),
        harmless("environment=container_auto environment=container_reference", _HOSTED_TOOL),
        refused("=computer =computer_use_preview =video_read", _NO_DEFINITION),
    ),
    under(
        "tool_choice",
        honoured("=function =custom =allowed_tools =apply_patch =shell name mode tools"),
        refused("=web_search_preview =file_search =code_interpreter =image_generation", _HOSTED),
        refused("=mcp =programmatic_tool_calling", _HOSTED),
        refused("=computer =computer_use =computer_use_preview", _NO_DEFINITION),
    ),
    under(
        "input",
        honoured("=message =agent_message =reasoning =item_reference =configuration_update"),
        honoured("=function_call =function_call_output =custom_tool_call =custom_tool_call_output"),
        honoured("id role content output call_id name namespace arguments input encrypted_content"),
        honoured("reasoning reasoning.effort tools"),
        honoured_whole("=shell_call =shell_call_output =local_shell_call =local_shell_call_output"),
        honoured_whole("=apply_patch_call =apply_patch_call_output =tool_search_call =tool_search_output"),
        honoured_whole("=additional_tools =compaction =current_time_reminder"),
        honoured_whole("summary text content=reasoning_text tools.add tools.remove"),
        under("content", _RESPONSES_PARTS),
        under("output", _RESPONSES_PARTS),
        harmless("status phase", _LABEL),
        harmless("async caller", _DIRECT_CALLS),
        harmless(
            "=web_search_call =file_search_call =code_interpreter_call =image_generation_call =computer_call "
            "=computer_call_output =clock_call =clock_call_output =video_metadata_call =video_metadata_call_output "
            "=video_read_call =video_read_call_output =program =program_output =mcp_call =mcp_list_tools "
            "=mcp_approval_request =mcp_approval_response =reasoning_deadline",
            "records what a hosted tool did for another provider; any text of its result goes to the model",
        ),
        refused("=compaction_trigger", _HOSTED),
        refused("reasoning.experimental", _HOSTED, {}),
        refused("tools.replace", "is not supported; add and remove the tools that change"),
    ),
)

_MESSAGES_BLOCKS = merged(
    honoured("=text =image =document =search_result text title context source"),
    honoured_whole("content source=base64 source=url source=file source=text source=content"),
    harmless("citations", _LABEL),
    refused("citations.enabled", "asks for citations, which only the vendor's models give; leave it out", False),
    harmless("transformations", "an image is always scaled to what the model takes"),
)
_MESSAGES = merged(
    _GENERATION,
    _TEMPLATE_VARIABLES,
    honoured("max_tokens messages system stop_sequences thinking tools tool_choice output_config output_format"),
    honoured("context_management"),
    honoured_whole("thread"),
    refused("compaction container mcp_servers", _HOSTED, [], {}),
    refused("resumption", _HOSTED, {"type": "disabled"}),
    harmless("billing_policy inference_geo metadata service_tier user_profile_id workspace_id", _ACCOUNTS),
    harmless("cache_control *.cache_control diagnostics", _CACHING),
    harmless("fallbacks fallback_credit_token", "applies after a refusal by the vendor's filters, which never comes"),
    harmless("betas", "is sent as a header, and no feature here needs one"),
    harmless("speed", _SPEED),
    harmless("server_timeout_minutes", "limits the time taken, which --request-timeout does here"),
    under("system", honoured("=text text"), harmless("citations", _LABEL)),
    under(
        "thinking",
        honoured("=enabled =adaptive =disabled =between_tools budget_tokens display"),
        harmless("block_binding", "says what to do with a block that fails a check, and none is made"),
    ),
    under(
        "output_config",
        honoured("effort format format=json_schema format.schema"),
        refused("task_budget", "is understood only by the vendor's models; leave it out"),
    ),
    under("tool_choice", honoured("=auto =any =tool =none name disable_parallel_tool_use")),
    under(
        "context_management",
        honoured("edits edits=clear_thinking edits=clear_tool_uses"),
        under("edits", honoured_whole("keep trigger clear_at_least clear_tool_inputs exclude_tools")),
        refused("edits=compact", _HOSTED),
    ),
    under(
        "tools",
        honoured("=custom =bash =text_editor =memory =computer =wait"),
        honoured("name description strict defer_loading input_examples max_characters max_wait_seconds"),
        honoured("display_width_px display_height_px enable_zoom"),
        honoured_whole("input_schema"),
        harmless("display_number", "tells the client which screen to use"),
        harmless("allowed_callers", _DIRECT_CALLS),
        harmless("eager_input_streaming", "a call is sent once it is whole, which changes only when it arrives"),
        harmless("=web_search =web_fetch =code_execution =advisor", _HOSTED_TOOL),
        harmless("=tool_search_tool_bm25 =tool_search_tool_regex", "with it, the model is shown every tool at once"),
        refused("=mcp_toolset", _HOSTED),
        refused("=browser_toolset =computer_toolset", _NO_DEFINITION),
    ),
    under("messages", honoured("role content clear_at output_config output_config.effort")),
    under(
        "messages.content",
        _MESSAGES_BLOCKS,
        honoured("=thinking =tool_use =tool_result thinking signature id name input"),
        honoured("tool_use_id content is_error status"),
        honoured_whole("=tool_addition =tool_removal =compaction =container_upload =server_tool_use =mcp_tool_use"),
        honoured_whole("=web_search_tool_result =web_fetch_tool_result =advisor_tool_result =mcp_tool_result"),
        honoured_whole("=code_execution_tool_result =bash_code_execution_tool_result =tool_search_tool_result"),
        honoured_whole("=text_editor_code_execution_tool_result"),
        under("content", _MESSAGES_BLOCKS, honoured_whole("=tool_reference =browser_state")),
        harmless("=redacted_thinking", "holds another model's reasoning, which only the vendor can decrypt"),
        harmless("=fallback =mcp_tool_listing caller toolset_name", _LABEL),
    ),
)

_TRUNCATION = merged(
    honoured("model truncate truncation"),
    refused("truncate_prompt_tokens", "can only be -1 here, which cuts an input to the model's context", -1),
)
_EMBEDDINGS = merged(_TRUNCATION, honoured("input dimensions encoding_format"), harmless("user", _ACCOUNTS))
_RERANK = merged(
    _TRUNCATION,
    honoured("query documents top_n return_documents max_tokens_per_doc max_chunks_per_doc"),
    refused("rank_fields", _LACKING, [], ["text"]),
    harmless("priority", _SPEED),
)

TABLE = {
    "chat": _CHAT,
    "completions": _COMPLETIONS,
    "infill": _INFILL,
    "responses": _RESPONSES,
    "messages": _MESSAGES,
    "embeddings": _EMBEDDINGS,
    "rerank": _RERANK,
    "bridge": _GENERATION,
}


def refuse_unsupported(route: str, fields: Fields) -> None:
    """Raise `RequestError` if a request to a route has a field that the table refuses."""
    enforce(TABLE[route], fields.values)


def unknown_fields(route: str, names: Iterable[str]) -> list[str]:
    """Return the names that are no field of a route. The HTTP API ignores those, and the Python API warns."""
    return [name for name in names if name not in TABLE[route]]
